"""Fits a table's texts to a model's inputs, as tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from onert_train.data.buckets import bucket
from onert_train.data.files import innermost
from onert_train.data.kinds import Inputs, Request, Split, Splits
from onert_train.data.preprocessing import Preprocessing, setting, several, text, whole
from onert_train.data.rows import RaggedRows, Spool
from onert_train.data.tables.folders import by_split, find_tables
from onert_train.data.tables.formats import holds_table, open_table
from onert_train.data.tables.text import EncodingError
from onert_train.data.text import tokenizer as tokenizers
from onert_train.data.text.inputs import input_roles, position_count, table_rows, takes_tokens, vocabulary_of
from onert_train.data.text.table import Columns, Texts, TextTable
from onert_train.data.text.tokenizer import Tokenizer, Tokens
from onert_train.data.view import SampleView
from onert_train.ir import INT32, Array
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.progress import tracked
from onert_train.ir.text import count
from onert_train.ir.types import UNKNOWN
from onert_train.model.model import Model

PAIR = "pair"  # The target that the two texts of a pair share.
SHARED_OPTIONS = (
    "label_column",
    "ignore_columns",
    "group_column",
    "header",
    "delimiter",
    "encoding",
    "sheet",
)
_USUAL_LIMITS = (512, 256, 128, 64, 32, 16)
_PIECE = 256


class TextOptions(TypedDict, total=False):
    tokenizer: str | PathLike[str] | None
    text_column: str | int | Sequence[str | int] | None
    max_length: int | None


def _column(value: Any) -> str | int:
    return value if isinstance(value, int) else text(value)


@dataclass(frozen=True)
class TextPreprocessing(Preprocessing):
    text_column: tuple[str | int, ...] | None = setting(
        partial(several, _column), "a name or position, or two"
    )
    max_length: int | None = setting(partial(whole, 1, 1 << 20), "a number of tokens")
    tokenizer_json: str | None = setting(text, "a tokenizer.json, deflated and in base 64")


class TokenRows(RaggedRows):
    """Tokens that know their texts."""

    texts: Texts


def text_of(x: SampleView, row: int) -> str:
    """Returns a sample's text, or nothing for data of another kind."""
    if not isinstance(x.stored, TokenRows):
        return ""
    return x.stored.texts[row if x.rows is None else x.rows[row]]


def has_tokenizer(model: Model) -> bool:
    return "tokenizer_json" in model.preprocessing or vocabulary_of(model) is not None


def open_texts(request: Request) -> Splits | None:
    """Opens a table of texts, or a folder with one for training and one for testing."""
    data, model, reading = request.data, request.model, request.reading
    is_meant = any(reading.get(name) is not None for name in ("tokenizer", "text_column"))
    # A table of numbers can feed only one input.
    may_be = model and (has_tokenizer(model) or (len(model.graph.inputs) > 1 and takes_tokens(model)))
    if not (is_meant or may_be):
        return None
    is_folder = isinstance(data, Path) and data.is_dir()
    if not (paths := find_tables(innermost(data)) if is_folder else [data] * holds_table(data)):
        return None
    parts = by_split(innermost(data), paths)[:2] if is_folder else [paths]
    if request.labels is not None or any(len(part) > 1 for part in parts):
        if not is_meant:
            return None
        raise DataError(f"{data!s:.200}: texts and their labels must be in one table. Join the files.")
    main = _columns(request, parts[0][0])
    if not main.text and not is_meant:
        return None
    tokenizer = partial(
        _tokenizer, reading.get("tokenizer")
    )  # Not cached: it would stay through the training.
    splits = [_split(request, main, tokenizer)]
    for [path] in parts[1:] if request.has_labels else ():
        splits.append(_split(request, _columns(request, path), tokenizer))
    return splits[0], splits[1] if splits[1:] else None


def _columns(request: Request, source: Any) -> Columns:
    given, saved = {**request.reading, **request.given.as_json()}, request.asked.as_json()

    def opened(encoding: str | None) -> Columns:
        file = open_table(source, encoding, given.get("sheet"))
        return Columns(file, given, saved, request.has_labels)

    if "encoding" in saved and not given.get("encoding"):  # The training table's is only a second guess.
        with suppress(EncodingError):
            return opened(None)
    return opened(saved.get("encoding"))


def _split(request: Request, columns: Columns, tokenizer: Any) -> Split:
    if not columns.text:
        raise DataError(f"cannot tell which column of {columns.file.path} has the texts. Give `text_column`.")
    classes = request.model.classes if request.model else ()
    table = TextTable(columns, bool(request.reading.get("skip_bad")), classes)

    def inputs(model: Model, settings: Preprocessing) -> Inputs:
        asked = TextPreprocessing.of(settings)
        return _inputs(table, model, asked, tokenizer(model, asked.tokenizer_json))

    return Split("line", inputs, cache(table.labels))


def _tokenizer(path: str | PathLike[str] | None, model: Model, recorded: str | None) -> Tokenizer:
    if path is not None:
        return tokenizers.from_file(Path(path))
    if recorded:
        return tokenizers.from_record(recorded)
    if vocabulary := vocabulary_of(model):
        return tokenizers.from_vocabulary(vocabulary)
    raise OptionError(
        "the data holds texts, and the model does not say how they become tokens. "
        "Give `tokenizer` the tokenizer.json that came with it."
    )


def _inputs(table: TextTable, model: Model, asked: TextPreprocessing, tokenizer: Tokenizer) -> Inputs:
    types, columns = model.input_types, table.columns
    if {type.shape for type in types} != {types[0].shape} or types[0].rank != 2:
        raise DataError(f"texts need inputs of shape [batch, tokens], and {model!r} has others.")
    roles, fixed = input_roles(model), types[0].shape[1]
    if fixed != UNKNOWN and (asked.max_length or 0) > fixed:
        raise OptionError(f"`max_length` is {asked.max_length}, but the model takes {fixed} tokens.")
    limit = asked.max_length or (_limit(model, tokenizer) if fixed == UNKNOWN else fixed)
    ids = model.graph.inputs[roles.index("ids")]
    stored, cut = _encoded(table, tokenizer, roles, limit, max(fixed, limit), table_rows(model, [ids]))
    lengths, cautions = stored[0].lengths, []
    # Only a mask makes the result the same with less padding.
    has_buckets = fixed == UNKNOWN and "mask" in roles and not tokenizer.pads_left
    width = min(bucket(lengths.max()), limit) if has_buckets else stored[0].shape[1]
    x = [
        SampleView(rows, columns.file.name, type.dtype, (width,), lengths=lengths if has_buckets else None)
        for rows, type in zip(stored, types, strict=True)
    ]
    if len(cut):
        advice = " `max_length` changes that." if limit != fixed else ""
        cautions.append(
            f"Cut {count(len(cut), 'text')} to {limit} tokens, the first on line {table.lines[cut[0]]}.{advice}"
        )
    if fixed == UNKNOWN and "mask" not in roles:
        cautions.append(f"The model has no mask, so your application too must pad texts to {limit} tokens.")
    if tokenizer.recorded and vocabulary_of(model):
        cautions.append("Applications that follow the model's metadata use its vocabulary, not `tokenizer`.")
    names = {"label_column": columns.label, "group_column": columns.group} if columns.names else {}
    used = replace(
        asked,
        text_column=tuple(map(columns.shown, columns.text)) if columns.names else None,
        max_length=limit,
        tokenizer_json=tokenizer.recorded,
        others={name: columns.shown(at) for name, at in names.items() if at is not None}
        | {name: value for name, value in asked.others.items() if name == "encoding"},
    )
    found = " and ".join(repr(columns.shown(at)) for at in columns.text)
    labels = "" if columns.label is None else f", labelled by {columns.shown(columns.label)!r}"
    sizes = f"{np.median(lengths):.0f} tokens as a rule, {lengths.max()} at most"
    description = f"{count(len(lengths), 'text')} in {found}{labels}; {sizes}"
    inputs = Inputs(
        x, used, lambda row: str(table.lines[row]), description, cautions, table.skipped, table.groups
    )
    if not table.is_paired:
        return inputs
    keys = table.pair_keys()
    pairs = SampleView(np.unique(keys, return_inverse=True)[1], columns.file.name, INT32, ())
    return inputs._replace(targets={PAIR: pairs}, groups=keys if table.groups is None else table.groups)


def _limit(model: Model, tokenizer: Tokenizer) -> int:
    """Returns the tokenizer's limit or a usual one, as far as the model has positions for it."""
    first = tokenizer.max_length or _USUAL_LIMITS[0]
    for limit in (first, *(each for each in _USUAL_LIMITS if each < first)):
        with suppress(DataError):
            return position_count(model.graph_at([(shape[0], limit) for shape in model.traced_shapes]), limit)
    raise OptionError("cannot tell how many tokens the model takes. Give `max_length`.")


def _encoded(
    table: TextTable, tokenizer: Tokenizer, roles: Sequence[str], limit: int, width: int, known: int
) -> tuple[list[TokenRows], Array]:
    """Returns each input's rows, and the numbers of the texts that were cut. The model has `known` tokens."""
    spools = {role: Spool(INT32) for role in roles}
    lengths, cut, size = Spool(INT32), Spool(np.int64), len(table.texts)
    for start in tracked(range(0, size, _PIECE), "tokenizing", size, lambda at: min(_PIECE, size - at)):
        rows = range(start, min(start + _PIECE, size))
        piece = tokenizer.encode([table.texts[row] for row in rows], limit)
        for row, tokens in zip(rows, piece, strict=True):
            if not tokens.ids:
                raise DataError(f"{table.place(row)}: the text gives no tokens. Correct or remove it.")
            if 0 < known <= max(tokens.ids):
                raise DataError(
                    f"{table.place(row)} gives the token {max(tokens.ids):,}, but the model has only {known:,}. "
                    "Give `tokenizer` the one that came with the model."
                )
        for role, spool in spools.items():
            spool.append([value for tokens in piece for value in _VALUES[role](tokens)])
        lengths.append([len(tokens.ids) for tokens in piece])
        cut.append([row for row, tokens in zip(rows, piece, strict=True) if tokens.is_cut])
    sizes = lengths.array()
    stored = [
        TokenRows(spool.array(), sizes, width, tokenizer.pad_id if role == "ids" else 0, tokenizer.pads_left)
        for role, spool in spools.items()
    ]
    stored[0].texts = table.texts
    return stored, cut.array()


_VALUES: dict[str, Callable[[Tokens], Sequence[int]]] = {
    "ids": lambda tokens: tokens.ids,
    "mask": lambda tokens: [1] * len(tokens.ids),
    "types": lambda tokens: tokens.types,
    "positions": lambda tokens: range(len(tokens.ids)),
}
