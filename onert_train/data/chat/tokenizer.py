"""A GGUF file's vocabulary, which gives the tokens that llama.cpp does."""

from __future__ import annotations

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple, Protocol, TypeVar

from onert_train.ir.errors import FileError, OptionError, UnsupportedError

Item = TypeVar("Item", covariant=True)

LISTS = ("tokens", "types", "scores", "merges")  # The long fields of a `Vocabulary`.
UNKNOWN, CONTROL, USER_DEFINED, BYTE = 2, 3, 4, 6  # GGUF's types of token.
# These end an answer, whatever type the file gives them.
_ENDINGS = frozenset({
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
    "</s>", "<eos>",
})  # fmt: skip
_CACHED_WORDS = 4096
_SPACE = "\u2581"
_BREAK = "\ufdd0"  # No character. It keeps a control token's spelling from being recognised.

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTIONS = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_WORD, _REST = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


class _Words(NamedTuple):
    """How text is cut into words, which no token spans."""

    patterns: Sequence[str]
    is_llama3: bool = False  # A word that is a token needs no merges, and text starts with BOS by default.


_PRE_TOKENIZERS = {
    name: words
    for names, words in {
        "gpt-2 phi-2 mpt olmo": _Words([_GPT2]),
        "smollm starcoder refact command-r exaone": _Words([r"\p{N}", _GPT2]),
        "qwen2 deepseek-r1-qwen stablelm2": _Words([rf"{_CONTRACTIONS}|{_WORD}\p{{L}}+|\p{{N}}|{_REST}"]),
        "smaug-bpe dbrx": _Words([rf"{_CONTRACTIONS}|{_WORD}\p{{L}}+|\p{{N}}{{1,3}}|{_REST}"]),
        "llama-bpe llama3 llama-v3 falcon3": _Words(
            [rf"{_CONTRACTIONS}|{_WORD}\p{{L}}+|\p{{N}}{{1,3}}|{_REST}"], is_llama3=True
        ),
        "default": _Words([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
    }.items()
    for name in names.split()
}


class Listed(Protocol[Item]):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Item]: ...


class Vocabulary(NamedTuple):
    """What a file says of its tokens. The strings may be decoded only as they are read."""

    kind: str  # "gpt2" for byte-level BPE, "llama" for SentencePiece.
    pre_tokenizer: str
    bos: int | None
    ends: Sequence[int]  # EOS first.
    adds_bos: bool | None
    adds_space: bool
    tokens: Listed[str]
    types: Listed[int]
    scores: Listed[float]
    merges: Listed[str]

    def check(self) -> None:
        if self.kind not in ("gpt2", "llama"):
            raise UnsupportedError(
                f"the model's tokenizer is {self.kind!r:.40}, and only gpt2 (BPE) and llama (SentencePiece) are read."
            )
        if self.kind == "gpt2" and self.pre_tokenizer not in _PRE_TOKENIZERS:
            raise UnsupportedError(
                f"the model's pre-tokenizer {self.pre_tokenizer!r:.40} is none of {', '.join(_PRE_TOKENIZERS)}."
            )
        size = len(self.tokens)
        is_inside = all(0 <= token < size for token in (self.bos or 0, *self.ends))
        if not (self.ends and is_inside and {len(self.types), len(self.scores)} <= {0, size}):
            raise FileError(
                "the model's vocabulary is damaged, or has no end token. Download the file again."
            )

    def endings(self) -> set[int]:
        return {*self.ends, *(at for at, token in enumerate(self.tokens) if token in _ENDINGS)}

    def decode(self, texts: Sequence[Sequence[int]]) -> list[str]:
        """Spells several texts in one pass over the vocabulary, which is never held. Control tokens are left out."""
        pieces = dict.fromkeys((token for text in texts for token in text), b"")
        types = self.types if len(self.types) else [1] * len(self.tokens)
        for at, (token, type) in enumerate(zip(self.tokens, types, strict=True)):
            if at not in pieces or type in (CONTROL, UNKNOWN):
                continue
            if type == BYTE and re.fullmatch("<0x[0-9A-F]{2}>", token):
                pieces[at] = bytes.fromhex(token[3:5])
            elif self.kind == "gpt2" and type != USER_DEFINED:
                pieces[at] = b"".join(_bytes().get(x) or x.encode(errors="replace") for x in token)
            else:
                pieces[at] = token.replace(_SPACE, " ").encode(errors="replace")
        return [b"".join(pieces[token] for token in text).decode(errors="replace") for text in texts]


@cache
def _bytes() -> dict[str, bytes]:
    """Maps byte-level BPE's characters to bytes: visible ones stand for themselves, and the rest follow U+00FF."""
    hidden = [byte for byte in range(256) if chr(byte) == " " or not chr(byte).isprintable()]
    return {chr(256 + hidden.index(x) if x in hidden else x): bytes([x]) for x in range(256)}


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        tokens, is_bpe = list(vocabulary.tokens), vocabulary.kind == "gpt2"
        types = {
            at: type for at, type in enumerate(vocabulary.types) if type in (UNKNOWN, CONTROL, USER_DEFINED)
        }
        self.eos, self.endings = vocabulary.ends[0], vocabulary.endings()
        self.bos_token = "" if vocabulary.bos is None else tokens[vocabulary.bos]
        self.eos_token, self._ending_tokens = tokens[self.eos], [tokens[at] for at in self.endings]
        adds_bos = vocabulary.adds_bos
        if adds_bos is None:
            adds_bos = not is_bpe or _PRE_TOKENIZERS[vocabulary.pre_tokenizer].is_llama3
        self.start = [vocabulary.bos] if adds_bos and vocabulary.bos is not None else []
        control = {at for at, type in types.items() if type != USER_DEFINED} | self.endings
        self._special = {tokens[at]: at for at in (*control, *types) if tokens[at]}
        self._specials, self._controls = _any_of(self._special), _any_of(tokens[at] for at in control)
        self._space = " " if vocabulary.adds_space and not is_bpe else ""
        self._plain = (_byte_pairs if is_bpe else _sentence_pieces)(
            vocabulary, {token: at for at, token in enumerate(tokens)}
        )

    def encode(self, text: str, continues: bool = False) -> list[int]:
        """Encodes text with special tokens in it: from its start, or as the model `continues` other text."""
        found = [] if continues else list(self.start)
        if found:
            text = text.removeprefix(self.bos_token)
        for at, part in enumerate(self._specials.split(text)):
            if at % 2:
                found.append(self._special[part])
            elif part:
                found += self._plain((self._space if at or not continues else "") + part.replace(_BREAK, ""))
        return found

    def as_text(self, text: str) -> str:
        """Makes `encode` spell out any control tokens in this text."""
        return self._controls.sub(lambda found: _BREAK.join(found[0]), text)

    def without_ending(self, text: str) -> str:
        ending = next((x for x in self._ending_tokens if x and text.rstrip().endswith(x)), None)
        return text.rstrip().removesuffix(ending) if ending else text


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, tokens), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _byte_pairs(vocabulary: Vocabulary, ids: dict[str, int]) -> Callable[[str], list[int]]:
    try:
        from tokenizers import Regex, pre_tokenizers
    except ImportError:
        raise OptionError("language models need tokenizers: pip install 'onert-train[chat]'") from None

    words = _PRE_TOKENIZERS[vocabulary.pre_tokenizer]
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in words.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cut = pre_tokenizers.Sequence([*splits, to_bytes]).pre_tokenize_str
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(vocabulary.merges):
        ranks.setdefault(merge, rank)

    @lru_cache(_CACHED_WORDS)
    def encode(word: str) -> list[int]:
        is_token = words.is_llama3 and word in ids
        pieces = [word] if is_token else _merged(word, lambda a, b: ranks.get(f"{a} {b}"))
        return [ids[x] for piece in pieces for x in ([piece] if piece in ids else piece) if x in ids]

    return lambda text: [token for word, _ in cut(text) for token in encode(word)]


def _sentence_pieces(vocabulary: Vocabulary, ids: dict[str, int]) -> Callable[[str], list[int]]:
    scores = list(vocabulary.scores) or [0.0] * len(vocabulary.tokens)

    def encode(text: str) -> list[int]:
        pieces = _merged(
            text.replace(" ", _SPACE), lambda a, b: -scores[ids[a + b]] if a + b in ids else None
        )
        spelt = ([x] if x in ids else [f"<0x{byte:02X}>" for byte in x.encode()] for x in pieces)
        return [ids[token] for tokens in spelt for token in tokens if token in ids]

    return encode


def _merged(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Starts from characters, and joins the neighbours of lowest rank, leftmost first, until none have one.

    The library's BPE cannot give pairs the same rank, as SentencePiece's scores do, and takes twice the memory.
    """
    # Where the piece that starts at each character ends (0 for none), and where the one before it starts.
    ends, before = [*range(1, len(text) + 1), 0], list(range(-1, len(text)))
    queue: list[tuple[float, int, int]] = []

    def offer(start: int) -> None:
        if start >= 0 and (end := ends[middle := ends[start]]):
            found = rank(text[start:middle], text[middle:end])
            if found is not None:
                heapq.heappush(queue, (found, start, end))

    for start in range(len(text)):
        offer(start)
    while queue:
        _, start, end = heapq.heappop(queue)
        if (middle := ends[start]) and ends[middle] == end:
            ends[start], ends[middle], before[end] = end, 0, start
            offer(before[start])
            offer(start)
    return [text[start:end] for start, end in enumerate(ends) if end]
