"""Decides which column holds the labels, and which hold features."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.data.kinds import NoLabelError
from onert_train.data.naming import ClassIndex, column_key, words_in
from onert_train.data.tables.cells import (
    BOOLEANS,
    LABEL_NAMES,
    casefolded,
    is_missing,
    is_value,
    plain_number,
)
from onert_train.data.tables.layout import TableLayout
from onert_train.data.tables.text import quoted
from onert_train.ir import Shape
from onert_train.ir.errors import DataError

_LISTED_NAMES = 12
# Dates, times, and amounts with a unit or a currency.
_MEASURE = re.compile(r"[-+(]?[$€£¥]?\s?\d[\d\s.,:/T+-]*(\W|[a-zA-Zµ°]{0,3})\)?")
_TIME = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{2,4}|\d\d?:\d\d")
_AMOUNT = re.compile(r"^\W*\d|\d[.,]\d|\w \d+$")
_REMARK_NAMES = ("note", "notes", "remark", "remarks", "comment", "comments")
_DATE_NAMES = ("date", "datetime", "time", "timestamp")
# With so many rows and no text twice, a column names its rows rather than their classes.
_ROWS_TO_REPEAT = 20
# Words in a column's name that say what it holds.
_CLASS_WORDS = {*LABEL_NAMES, "action", "activity", "gesture", "kind", "pose", "species"}
_ID_WORDS = {"id", "idx", "index", "no", "nr", "row", "sample", "frame", "seq"}
_TIME_WORDS = {
    "t",
    "ts",
    "time",
    "timestamp",
    "epoch",
    "millis",
    "micros",
    "ms",
    "seconds",
    "elapsed",
    "date",
}
_ROWS_TO_JUDGE = 5
_FEW_VALUES = 10


class NoColumnError(DataError):
    """A column that was asked for is absent."""


class Choice(NamedTuple):
    """Which columns are not inputs."""

    label_column: str | int | None = None
    ignore_columns: Sequence[str | int] = ()
    group_column: str | int | None = None
    has_labels: bool = True
    finds_label: bool = False  # Though it is only to be left out.
    drops_counters: bool = False
    lists_classes: bool = False  # A label is a list of names, which may be empty.


class Known(NamedTuple):
    """What the model remembers."""

    inputs: Sequence[str] = ()
    classes: Sequence[str] = ()


@dataclass(frozen=True)
class Columns:
    features: list[int]
    label: int | None
    group: int | None
    ignored: set[int]
    blank: set[int]  # Nameless, and empty so far.
    counters: list[int]  # Features that seem to count the rows or the time.
    notes: list[str]
    more_labels: Sequence[int] = ()

    @property
    def labels(self) -> list[int]:
        return [] if self.label is None else [self.label, *self.more_labels]


def choose_columns(path: Path | str, layout: TableLayout, choice: Choice, known: Known) -> Columns:
    ignored = {_position(path, layout, each, "`ignore_columns`") for each in choice.ignore_columns}
    labels = _label_positions(path, layout, choice.label_column)
    label, more = next(iter(labels), None), labels[1:]
    group = None
    if choice.group_column is not None:
        group = _position(path, layout, choice.group_column, "`group_column`")
    for taken in {*ignored, group}.intersection(labels) if choice.has_labels else ():
        flag = "`group_column`" if taken == group else "`ignore_columns`"
        raise DataError(f"{path}: {layout.shown(taken or 0)} holds the labels, so take it out of {flag}.")
    notes = [] if group is None else [f"groups in {layout.shown(group)}"]
    free = set(range(layout.width)) - {*labels, group}
    blank = {at for at in free - ignored if not layout.name(at) and not layout.values(at)}
    free -= blank
    keys = set(map(column_key, known.inputs)) - {""}
    inputs = {at for at in free if column_key(layout.name(at)) in keys}

    def leave_out(columns: Iterable[int], reason: str) -> None:
        for column in sorted(columns):
            free.discard(column)
            ignored.add(column)
            notes.append(f"{layout.shown(column)} ignored{reason}")

    leave_out(ignored, "")
    leave_out((at for at in free - inputs if _is_index(layout, at)), " as a row index")
    reason = ""
    unfilled = [at for at in free if choice.finds_label and all(map(is_missing, layout.values(at)))]
    if len(unfilled) == 1:
        label = unfilled[0]
    elif label is None and (choice.has_labels or choice.finds_label):
        label, reason = _find_label(path, layout, sorted(free), known)
        free.remove(label)
    if label is not None and choice.has_labels:
        notes.insert(0, f"labels in {', '.join(map(layout.shown, [label, *more]))}{reason}")
    elif label is not None:
        leave_out([label, *more], "")
    has_inputs = bool(keys) and len(inputs & free) >= len(keys)
    if has_inputs:
        # With labels, columns of numbers stay, to show whether a remembered position has taken the right one.
        others = [
            at for at in free - inputs if not (choice.has_labels and isinstance(choice.label_column, int))
        ]
        leave_out(others, " as the model does not take it")
    words = [at for at in sorted(free) if _is_prose(layout, at)]
    for column in words:
        is_label = not choice.has_labels and _CLASS_WORDS & {*words_in(layout.name(column))}
        if _is_categorical(layout, column) and not is_label and (column in inputs or not has_inputs):
            raise DataError(
                f"{path}: {layout.shown(column)} holds words such as {quoted(layout.values(column)[0])}, and a model "
                f"takes numbers. Encode it as the model expects, or add `ignore_columns=[{column}]`; "
                "or name it with `label_column` or `group_column`."
            )
    leave_out(words, " as it holds no numbers")
    if choice.drops_counters:
        leave_out((at for at in free - inputs if _is_counter(layout, at)), " as it counts rows or time")
    if not free:
        raise NoColumnError(
            f"{path} has no column left for features. Check `delimiter` and `ignore_columns`."
        )
    counters = [at for at in sorted(free - inputs) if _is_counter(layout, at)]
    ignored |= set() if group is None else {group}
    label = label if choice.has_labels else None
    return Columns(sorted(free), label, group, ignored, blank, counters, notes, more)


def listed_columns(wanted: str) -> list[str]:
    """Splits a list of columns at its commas. A name that holds one is in double quotes."""
    return next(csv.reader([" ".join(wanted.splitlines())], skipinitialspace=True)) or [wanted]


def as_one_text(columns: Iterable[object]) -> str:
    """Undoes `listed_columns`."""
    return ",".join('"' + x.replace('"', '""') + '"' if {*x} & {*',"'} else x for x in map(str, columns))


def _label_positions(path: Path | str, layout: TableLayout, wanted: str | int | None) -> list[int]:
    if wanted is None:
        return []
    names = [casefolded(layout.name(at)) for at in range(layout.width)]
    several = (
        listed_columns(wanted) if isinstance(wanted, str) and casefolded(wanted) not in names else [wanted]
    )
    found = [_position(path, layout, each, "`label_column`") for each in several]
    if len(set(found)) < len(found):
        raise DataError(f"`label_column` names a column of {path} twice. Name each once.")
    return found


def _position(path: Path | str, layout: TableLayout, wanted: str | int, flag: str) -> int:
    if isinstance(wanted, str):
        columns = range(layout.width if layout.header else 0)
        found = [at for at in columns if layout.name(at) == wanted.strip()]
        found = found or [at for at in columns if casefolded(layout.name(at)) == casefolded(wanted)]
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


def _choices(layout: TableLayout) -> str:
    positions = f"a position from 0 to {layout.width - 1}, or -1 for the last"
    if not layout.header:
        return f"The file has no header, so give {positions}."
    names = [quoted(name) for name in layout.header.cells if name]
    if len(names) > _LISTED_NAMES:
        names[_LISTED_NAMES - 3 : -2] = ["..."]
    return f"Give one of {', '.join(names)}, or {positions}."


def _is_index(layout: TableLayout, column: int) -> bool:
    """Recognises a row index, such as pandas writes without a name and reads back as `Unnamed: 0`."""
    name = layout.name(column)
    if _is_named(layout, column, _ID_WORDS) and set(_steps(layout, column)) == {1}:
        return True
    if not layout.header or not (
        re.fullmatch(r"Unnamed: 0(\.\d+)?", name) or (column == 0 and name in ("", "#"))
    ):
        return False
    values = layout.values(column)
    return all(map(str.isdigit, values)) or (len(set(values)) == len(values) and column not in layout.numeric)


def _is_named(layout: TableLayout, column: int, words: set[str]) -> bool:
    return not words.isdisjoint(words_in(layout.name(column)))


def _steps(layout: TableLayout, column: int) -> list[float]:
    """Gives the differences from row to row, if there are enough and all are numbers."""
    plain = [plain_number(cell, ".") or plain_number(cell, ",") for cell in layout.values(column)]
    numbers = [float(text) for text in plain if text]
    is_clear = len(numbers) == len(plain) >= _ROWS_TO_JUDGE
    return [round(after - before, 6) for before, after in pairwise(numbers)] if is_clear else []


def _is_counter(layout: TableLayout, column: int) -> bool:
    values = layout.values(column)
    if _is_named(layout, column, _ID_WORDS) and len(set(values)) == len(values) >= _ROWS_TO_JUDGE:
        return all(map(str.isdecimal, values))
    is_time = _is_named(layout, column, _TIME_WORDS)
    # Counters stand at an edge, which spares a wide table the test.
    steps = _steps(layout, column) if is_time or column in (0, 1, layout.width - 1) else []
    return bool(steps) and min(steps) >= 0 < max(steps) and (is_time or len(set(steps)) == 1)


def _find_label(path: Path | str, layout: TableLayout, free: list[int], known: Known) -> tuple[int, str]:
    names = {column: casefolded(layout.name(column)) for column in free}
    named = [column for column in free if names[column] in LABEL_NAMES]
    if len(named) == 1:
        return named[0], ", by its name"
    texts = [at for at in free if at not in layout.numeric and _holds_classes(layout, at)]
    # Every row has a label, so a column with gaps is the less likely.
    texts = [at for at in texts if len(layout.values(at)) == len(layout.sample)] or texts
    texts = texts or [at for at in free if {cell.lower() for cell in layout.values(at)} == set(BOOLEANS)]
    index = ClassIndex(known.classes)
    familiar = [at for at in texts if all(cell in index for cell in layout.values(at))]
    if len(familiar) == 1 and not named:
        return familiar[0], ", which has the model's classes"
    texts = [at for at in texts if _is_named(layout, at, _CLASS_WORDS)] or texts
    ys = [column for column in free if names[column] == "y" and "y" not in map(column_key, known.inputs)]
    # Beside x or z, y is a coordinate.
    if len(free) > 2 and {"x", "z"} & set(names.values()):
        ys = []
    candidates = named or sorted({*texts, *ys})
    if len(candidates) == 1 and not ys and not _is_named(layout, candidates[0], _CLASS_WORDS):
        candidates += _rivals(layout, candidates[0], free, known)
    if len(candidates) == 1:
        return candidates[0], ", by its name" if ys else ", the one column of text"
    doubt = f": it could be {' or '.join(map(layout.shown, candidates[:4]))}" if candidates else ""
    raise (DataError if candidates else NoLabelError)(
        f"cannot tell which column of {path} holds the labels{doubt}. Add `label_column`. {_choices(layout)}"
    )


def _rivals(layout: TableLayout, text: int, free: list[int], known: Known) -> list[int]:
    """Finds numbers that could as well be the labels, as in `age,sex,price`, where the text is an input."""
    inputs = set(map(column_key, known.inputs))
    numbers = [at for at in free if at in layout.numeric and at != text and not _is_counter(layout, at)]
    ends = [
        at for at in dict.fromkeys(numbers[-1:] + numbers[:1]) if column_key(layout.name(at)) not in inputs
    ]
    if ends and numbers[0] < text < numbers[-1]:
        return ends
    # The last of x0, y0, x1, y1 is one more input.
    stems = {re.sub(r"[\dxyz]", "", casefolded(layout.name(at))) for at in numbers[-2:]}
    if ends and text < ends[0] == numbers[-1] and len(stems) > 1:
        return ends[:1]
    few = [at for at in numbers if _has_few_values(layout, at)]
    return [at for at in ends if at in few] if 2 * len(few) <= len(numbers) else []


def _has_few_values(layout: TableLayout, column: int) -> bool:
    values = layout.values(column)
    return all(map(str.isdecimal, values)) and 1 < len(set(values)) <= min(_FEW_VALUES, len(values) // 3)


def _holds_classes(layout: TableLayout, column: int) -> bool:
    values = layout.values(column)
    if (
        casefolded(layout.name(column)) in (*_REMARK_NAMES, *_DATE_NAMES)
        or len(set(values)) == len(values) >= _ROWS_TO_REPEAT
    ):
        return False
    return not all(is_missing(cell) or is_value(cell) or _MEASURE.fullmatch(cell) for cell in values)


def _is_categorical(layout: TableLayout, column: int) -> bool:
    """Tells words that recur, which may be an input, from names, times, remarks and a constant."""
    values = layout.values(column)
    recurs = 1 < len(set(values)) < len(values) and 2 * len(values) > len(layout.sample)
    return recurs and _holds_classes(layout, column) and not all(map(_TIME.match, values))


def _is_prose(layout: TableLayout, column: int) -> bool:
    """Tells whether a column holds remarks, names or times, and nothing that was meant as a number."""
    values = [cell for cell in layout.values(column) if not is_missing(cell)]
    if not values:
        return casefolded(layout.name(column)) in _REMARK_NAMES
    if casefolded(layout.name(column)) in _DATE_NAMES:
        return not any(map(is_value, values))
    return not any(is_value(cell) or (_AMOUNT.search(cell) and not _TIME.match(cell)) for cell in values)


def grid_of(names: Sequence[str]) -> tuple[int, int] | None:
    """Gives the sizes of the slow and the fast axis, if the names pair every channel with every step."""
    pieces = [re.split(r"([0-9]+)", name) for name in names]
    for field in range(1, min(map(len, pieces), default=0), 2):
        steps = [each[field] for each in pieces]
        channels = ["#".join(each[:field] + each[field + 1 :]) for each in pieces]
        for slow, fast in ((steps, channels), (channels, steps)):
            outer, inner = dict.fromkeys(slow), dict.fromkeys(fast)
            is_full = min(len(outer), len(inner)) > 1 and len(outer) * len(inner) == len(names)
            if is_full and list(zip(slow, fast, strict=True)) == [(a, b) for a in outer for b in inner]:
                return len(outer), len(inner)
    return None


def window_order(names: Sequence[str], shape: Shape) -> tuple[list[int] | None, list[str]]:
    """Returns the columns in the order of a sample of this shape, or None if they have it; and what to say."""
    leading = set(accumulate([size for size in shape if size != 1][:-1], mul))
    if not leading or not (grid := grid_of(names)):
        return None, []
    if grid[0] == grid[1] and grid[0] in leading:
        return None, [
            f"The model's input is square, so it is assumed to start with {names[0]!r}, {names[1]!r}."
        ]
    if grid[0] in leading or grid[1] not in leading:
        return None, []
    order: list[int] = np.arange(len(names)).reshape(grid).T.ravel().tolist()
    start = f"{names[order[0]]!r}, {names[order[1]]!r}"
    return order, [
        f"The columns are transposed to the model's order of axes, {list(shape)}: {start} and so on."
    ]
