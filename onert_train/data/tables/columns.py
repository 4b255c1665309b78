"""Decides which column holds the labels, and which hold features."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onert_train.data.tables.cells import BOOLEANS, LABEL_NAMES, folded, is_missing, is_value
from onert_train.data.tables.layout import Layout
from onert_train.data.tables.text import quoted
from onert_train.ir.errors import DataError

_LISTED_NAMES = 12
# Dates, times, and amounts with a unit or a currency.
_MEASURE = re.compile(r"[-+(]?[$€£¥]?\s?\d[\d\s.,:/T+-]*(\W|[a-zA-Zµ°]{0,3})\)?")
_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{2,4}|\d\d?:\d\d")
_AMOUNT = re.compile(r"^\W*\d|\d[.,]\d|\w \d+$")
_REMARK_NAMES = ("note", "notes", "remark", "remarks", "comment", "comments")
# With so many rows and no text twice, a column names its rows rather than their classes.
_ROWS_TO_REPEAT = 20


class NoColumnError(DataError):
    """A column that was asked for is absent."""


@dataclass(frozen=True)
class Columns:
    features: list[int]
    label: int | None
    group: int | None
    ignored: list[int]
    blank: list[int]  # Nameless, and empty so far.
    notes: list[str]


def choose_columns(
    path: Path | str,
    layout: Layout,
    label: str | int | None,
    has_labels: bool,
    ignore: Sequence[str | int],
    group: str | int | None,
) -> Columns:
    ignored = {_position(path, layout, each, "--ignore-columns") for each in ignore}
    grouping = None if group is None else _position(path, layout, group, "--group-column")
    chosen = None if label is None else _position(path, layout, label, "--label-column")
    if chosen is not None and not has_labels:
        ignored, chosen = ignored | {chosen}, None
    if chosen in ignored:
        raise DataError(
            f"{path}: {layout.shown(chosen)} holds the labels, so take it out of --ignore-columns."
        )
    notes = [f"{layout.shown(column)} ignored" for column in sorted(ignored)]
    if grouping is not None:
        notes.append(f"groups in {layout.shown(grouping)}")
        ignored.add(grouping)
    free = [column for column in range(layout.width) if column != chosen and column not in ignored]
    blank = [column for column in free if not layout.name(column) and not layout.values(column)]
    index = [column for column in free if column not in blank and _is_index(layout, column)]
    notes += [f"column {column} ignored as a row index" for column in index]
    free = [column for column in free if column not in blank and column not in index]
    if chosen is not None:
        notes.insert(0, f"labels in {layout.shown(chosen)}")
    elif has_labels:
        chosen, reason = _find_label(path, layout, free)
        notes.insert(0, f"labels in {layout.shown(chosen)}, {reason}")
    prose = [column for column in free if column != chosen and _is_prose(layout, column)]
    notes += [f"{layout.shown(column)} ignored as it holds no numbers" for column in prose]
    features = [column for column in free if column != chosen and column not in prose]
    if not features:
        raise NoColumnError(
            f"{path} has no column left for features. Check --delimiter and --ignore-columns."
        )
    return Columns(features, chosen, grouping, sorted([*ignored, *index, *prose]), blank, notes)


def _position(path: Path | str, layout: Layout, wanted: str | int, flag: str) -> int:
    if isinstance(wanted, str):
        columns = range(layout.width if layout.header else 0)
        found = [at for at in columns if layout.name(at) == wanted.strip()]
        found = found or [at for at in columns if folded(layout.name(at)) == folded(wanted)]
        if len(found) == 1:
            return found[0]
        if found:
            raise DataError(
                f"{path}: columns {found[0]} and {found[1]} are both named {wanted!r}. Give {flag} a position."
            )
        if not re.fullmatch(r"\s*[-+]?\d{1,9}\s*", wanted):
            raise NoColumnError(
                f"{path} has no column named {wanted!r}, which {flag} asks for. {_choices(layout)}"
            )
    if not -layout.width <= int(wanted) < layout.width:
        raise NoColumnError(f"{path} has no column {wanted}, which {flag} asks for. {_choices(layout)}")
    return int(wanted) % layout.width


def _choices(layout: Layout) -> str:
    positions = f"a position from 0 to {layout.width - 1}, or -1 for the last"
    if not layout.header:
        return f"The file has no header, so give {positions}."
    names = [quoted(name) for name in layout.header.cells if name]
    if len(names) > _LISTED_NAMES:
        names[_LISTED_NAMES - 3 : -2] = ["..."]
    return f"Give one of {', '.join(names)}, or {positions}."


def _is_index(layout: Layout, column: int) -> bool:
    """pandas writes its index first and without a name, and calls it `Unnamed: 0` when it reads that back."""
    name = layout.name(column)
    if not layout.header or not (
        re.fullmatch(r"Unnamed: 0(\.\d+)?", name) or (column == 0 and name in ("", "#"))
    ):
        return False
    values = layout.values(column)
    return all(map(str.isdigit, values)) or (len(set(values)) == len(values) and column not in layout.numeric)


def _find_label(path: Path | str, layout: Layout, free: list[int]) -> tuple[int, str]:
    names = {column: folded(layout.name(column)) for column in free}
    named = [column for column in free if names[column] in LABEL_NAMES]
    if len(named) == 1:
        return named[0], "by its name"
    texts = [at for at in free if at not in layout.numeric and _holds_classes(layout, at)]
    # Every row has a label, so a column with gaps is the less likely.
    texts = [at for at in texts if len(layout.values(at)) == len(layout.sample)] or texts
    texts = texts or [at for at in free if {cell.lower() for cell in layout.values(at)} == set(BOOLEANS)]
    ys = [column for column in free if names[column] == "y"]
    # Beside x or z, y is a coordinate.
    if len(free) > 2 and {"x", "z"} & set(names.values()):
        ys = []
    candidates = named or sorted({*texts, *ys})
    if len(candidates) == 1:
        return candidates[0], "by its name" if ys else "the one column of text"
    doubt = f": it could be {' or '.join(map(layout.shown, candidates[:4]))}" if candidates else ""
    raise DataError(
        f"cannot tell which column of {path} holds the labels{doubt}. Add --label-column. {_choices(layout)}"
    )


def _holds_classes(layout: Layout, column: int) -> bool:
    values = layout.values(column)
    if folded(layout.name(column)) in _REMARK_NAMES or len(set(values)) == len(values) >= _ROWS_TO_REPEAT:
        return False
    return not all(is_missing(cell) or is_value(cell) or _MEASURE.fullmatch(cell) for cell in values)


def _is_prose(layout: Layout, column: int) -> bool:
    """Whether a column holds remarks, names or times, and nothing that was meant as a number."""
    values = [cell for cell in layout.values(column) if not is_missing(cell)]
    if not values:
        return folded(layout.name(column)) in _REMARK_NAMES
    return not any(is_value(cell) or (_AMOUNT.search(cell) and not _TIME.match(cell)) for cell in values)
