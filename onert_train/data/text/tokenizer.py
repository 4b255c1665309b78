"""Turns texts into tokens: by a tokenizer.json, or by the vocabulary in a model's metadata."""

from __future__ import annotations

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.files.failures import reading
from onert_train.ir.errors import FileError, OptionError
from onert_train.model.metadata import Vocabulary

_MAX_JSON_BYTES = 1 << 27


class Tokens(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int]
    is_cut: bool


class Tokenizer(NamedTuple):
    encode: Callable[[Sequence[str], int], list[Tokens]]  # To at most so many tokens, without padding.
    pad_id: int = 0
    pads_left: bool = False
    max_length: int | None = None
    recorded: str | None = None  # What `from_record` takes. None if the model's metadata says it all.


def from_file(path: Path) -> Tokenizer:
    """Opens a tokenizer.json, or a folder that holds one."""
    path, library = path / "tokenizer.json" if path.is_dir() else path, _library()
    with reading(path):
        content = path.read_bytes()
    try:
        inner = library.Tokenizer.from_str(content.decode("utf-8-sig"))
    except Exception as error:  # The library raises nothing more specific.
        raise FileError(
            f"{path} is no tokenizer.json ({error!s:.100}). Give `tokenizer` the one that came with the model; "
            "transformers writes it with `AutoTokenizer.from_pretrained(...).save_pretrained(...)`."
        ) from None
    recorded = b64encode(zlib.compress(inner.to_str().encode())).decode()
    return _wrapped(inner)._replace(recorded=recorded)


def from_record(recorded: str) -> Tokenizer:
    library = _library()
    try:
        content = zlib.decompressobj().decompress(b64decode(recorded), _MAX_JSON_BYTES)
        inner = library.Tokenizer.from_str(content.decode())
    except Exception:
        raise FileError("the tokenizer saved with the model is damaged. Give `tokenizer`.") from None
    return _wrapped(inner)._replace(recorded=recorded)


def from_vocabulary(vocabulary: Vocabulary) -> Tokenizer:
    """Tokenizes as MediaPipe and the Task Library do."""
    lines = [line.removesuffix("\r") for line in vocabulary.content.decode(errors="replace").split("\n")]
    try:
        if vocabulary.kind == "regex":
            return _regex(lines, vocabulary.pattern)
        if vocabulary.kind == "wordpiece":
            return _wordpiece(lines)
    except (KeyError, ValueError, re.error) as error:
        raise FileError(f"the model's vocabulary is damaged ({error!r:.80}). Give `tokenizer`.") from None
    raise OptionError(f"the model's {vocabulary.kind} vocabulary cannot be read. Give `tokenizer`.")


def _regex(lines: Sequence[str], pattern: str) -> Tokenizer:
    known = {word: int(number) for word, number, *_ in map(str.split, filter(str.strip, lines))}
    if not known:
        raise ValueError("it is empty")
    start, unknown = [known["<START>"]] if "<START>" in known else [], known.get("<UNKNOWN>", 0)
    delimiter = re.compile(pattern, re.ASCII)  # As \w and \s are in RE2.

    def encode(texts: Sequence[str], most: int) -> list[Tokens]:
        split = (filter(None, delimiter.split(text)[:: delimiter.groups + 1]) for text in texts)
        found = (start + [known.get(word, unknown) for word in words] for words in split)
        return [Tokens(ids[:most], [0] * len(ids[:most]), len(ids) > most) for ids in found]

    return Tokenizer(encode, known.get("<PAD>", 0))


def _wordpiece(lines: Sequence[str]) -> Tokenizer:
    library, known = _library(), {word: at for at, word in enumerate(filter(None, lines))}
    first, last, _ = ((word, known[word]) for word in ("[CLS]", "[SEP]", "[UNK]"))
    inner = library.Tokenizer(library.models.WordPiece(known, unk_token="[UNK]"))
    inner.normalizer = library.normalizers.BertNormalizer(False, True, strip_accents=False, lowercase=False)
    inner.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    inner.post_processor = library.processors.BertProcessing(last, first)
    encode = _wrapped(inner).encode
    # Applications lower the case of ASCII letters only, and keep accents.
    return Tokenizer(lambda texts, most: encode([text.encode().lower().decode() for text in texts], most))


def _wrapped(inner: Any) -> Tokenizer:
    """Takes the file's own padding and truncation as settings, since batches are padded later."""
    padding, truncation = inner.padding or {}, inner.truncation or {}
    named = (at for word in ("[PAD]", "<pad>") if (at := inner.token_to_id(word)) is not None)
    inner.no_padding()

    def encode(texts: Sequence[str], most: int) -> list[Tokens]:
        if most <= (special := inner.num_special_tokens_to_add(False)):
            raise OptionError(f"`max_length` must be more than the tokenizer's {special} special tokens.")
        inner.enable_truncation(most, direction=truncation.get("direction", "right"))
        # One at a time, as its pool of threads would take memory and warn after a fork.
        return [Tokens(x.ids, x.type_ids, bool(x.overflowing)) for x in map(inner.encode, texts)]

    pad_id = padding.get("pad_id", next(named, 0))
    return Tokenizer(encode, pad_id, padding.get("direction") == "left", truncation.get("max_length"))


def _library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise OptionError("tokenizing text needs an extra: pip install 'onert-train[text]'") from None
    return tokenizers
