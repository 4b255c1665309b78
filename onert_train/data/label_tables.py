"""Turns a table's column into labels, and reads labels that are a table of their own."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.naming import listed
from onert_train.data.tables import labels as columns
from onert_train.data.tables.cells import BOOLEANS, LABEL_NAMES, folded, is_number, plain_number
from onert_train.data.tables.dialect import chosen_decimal
from onert_train.data.tables.reader import Dialect, Table, cells_of
from onert_train.data.tables.text import Row, TextFile
from onert_train.ir.errors import DataError

_LABEL_NAMES = (*LABEL_NAMES, "y")
_MARKS = {"0": 0, "0.0": 0, "1": 1, "1.0": 1, **BOOLEANS}
_KEY_NAMES = ("", "id", "index", "unnamed: 0")


def column_labels(origin: str, found: columns.Labels, place: Callable[[int], str]) -> Labels:
    """Takes numbers for names where their spelling counts, as in 007, or where fractions recur, as 1.1 and 1.10."""
    codes, names, numbers, merges = found
    cautions = [f"{note[0].upper()}{note[1:]}." for note in merges]
    if numbers is None:
        assert codes is not None
        return Labels(origin, codes, place, names, cautions=cautions)
    is_padded = all(map(str.isdecimal, names)) and any(
        name != str(int(name)) for name in names if len(name) < 20
    )
    fractions_recur = 2 * len(names) <= len(numbers) and (numbers != np.floor(numbers)).any()
    if codes is not None and (is_padded or fractions_recur):
        return Labels(origin, codes, place, names, numbers)
    return Labels(origin, numbers, place)


def read_labels(
    file: TextFile, given: Dialect, column: str | int | None, samples: int | tuple[TextFile, Table]
) -> Labels:
    """Reads a row for each of so many samples, or for each row of a table, matched by any `id` that both have."""
    rows = cells_of(file, given)
    if not all(is_number(cell) for row in rows[1:] for cell in row.cells) and given.delimiter is None:
        rows = _with_spaces(file, given, rows)
    lines = [] if isinstance(samples, int) else sorted([*samples[1].lines.tolist(), *samples[1].bad_lines])
    count = samples if isinstance(samples, int) else len(lines)
    if not file.has_records and given.header is not False and _names_labels(rows[-count - 1 :]):
        rows = rows[-count - 1 :]  # Whatever is above the header is a title.
    has_header = file.has_records or (_has_header(rows, count) if given.header is None else given.header)
    header = rows.pop(0).cells if rows and has_header else []
    names = list(map(folded, header))
    if len(rows) != count:
        raise DataError(
            f"there are {count:,} samples, but {file.path} has {len(rows):,} rows of labels. They must pair up one "
            "to one: fill in empty rows, remove titles, or say with --header or --no-header whether it has one."
        )
    width = max(len(row.cells) for row in rows)
    if names == ["id"] and column is None:
        raise DataError(
            f"{file.path} has only ids. Add a column of labels; if these are the labels, add --label-column id."
        )
    key = next((at for at, name in enumerate(names) if name in _KEY_NAMES and width > 1), None)
    if not isinstance(samples, int):
        if key is not None:
            rows = _joined(file, rows, key, names[key], cells_of(samples[0], given), lines)
        bad = set(samples[1].bad_lines)
        rows = [row for row, line in zip(rows, lines, strict=True) if line not in bad]
    chosen = _chosen(file, names, width, column) or [at for at in range(width) if at != key]
    place = partial(_place, file, [row.line for row in rows])
    classes = tuple(header[at] for at in chosen if at < len(header) and not is_number(header[at]))
    if len(classes) == len(chosen) > 1:
        # One-hot columns are matched by name, since pandas.get_dummies sorts them.
        marks = np.array([[_MARKS.get(row.cell(at).lower(), np.nan) for at in chosen] for row in rows])
        if (marks.sum(axis=1) == 1).all():
            return Labels(file.name, marks.argmax(axis=1), place, classes)
    has_comma = any(plain_number(x, ",") and not plain_number(x, ".") for row in rows for x in row.cells)
    decimal = chosen_decimal(given.decimal or ("," if has_comma else "."))
    found = []
    for at in chosen:
        labels = columns.LabelColumn(file, f"column {at}", decimal)
        labels.add([row.cell(at) for row in rows], [row.line for row in rows])
        found.append(labels.finish(None))
    if len(found) == 1:
        return column_labels(file.name, found[0], place)
    if len(numbers := [each.numbers for each in found if each.numbers is not None]) < len(found):
        raise DataError(f"cannot tell which column of {file.path} holds the labels. Add --label-column.")
    return Labels(file.name, np.stack(numbers, axis=1), place)


def _place(file: TextFile, lines: Sequence[int], row: int) -> str:
    return file.place(lines[row])


def _with_spaces(file: TextFile, given: Dialect, rows: list[Row]) -> list[Row]:
    """Keeps a label such as `walk fast` in one piece."""
    lines = [line.strip() for line in file.head()]
    return (
        rows
        if any(sign in line for line in lines for sign in ",;|\t")
        else cells_of(file, given._replace(delimiter=","))
    )


def _new_words(rows: Sequence[Row]) -> set[str]:
    """Return the first row's texts that no other row has."""
    below = {cell for row in rows[1:] for cell in row.cells}
    return {
        folded(cell) for row in rows[:1] for cell in row.cells if not is_number(cell) and cell not in below
    }


def _names_labels(rows: Sequence[Row]) -> bool:
    return not _new_words(rows).isdisjoint(_LABEL_NAMES)


def _has_header(rows: Sequence[Row], count: int) -> bool:
    # pandas numbers the columns that have no names.
    numbers = [cell for row in rows[:1] for cell in row.cells if cell]
    is_numbered = numbers == list(map(str, range(len(numbers))))
    return _names_labels(rows) or (len(rows) == count + 1 and (bool(_new_words(rows)) or is_numbered))


def _chosen(file: TextFile, names: list[str], width: int, column: str | int | None) -> list[int]:
    if column is None:
        named = [at for at, name in enumerate(names) if name in LABEL_NAMES]
        return named if len(named) == 1 else []
    if isinstance(column, int) and -width <= column < width:
        return [column % width]
    if folded(str(column)) not in names:
        raise DataError(
            f"{file.path} has no column {column!r}, which --label-column asks for: {listed(names)}."
        )
    return [names.index(folded(str(column)))]


def _joined(
    file: TextFile, rows: list[Row], key: int, name: str, others: list[Row], lines: list[int]
) -> list[Row]:
    """Puts the labels in the order of the inputs' rows, if those have the same key."""
    headers = [[folded(cell) for cell in row.cells] for row in others if row.line < lines[0]]
    if (at := next((names.index(name) for names in reversed(headers) if name in names), None)) is None:
        return rows
    cells = {row.line: _id(row.cell(at)) for row in others}
    wanted, by_key = [cells[line] for line in lines], {_id(row.cell(key)): row for row in rows}
    if wanted == [_id(row.cell(key)) for row in rows]:
        return rows
    if set(wanted) != by_key.keys() or len(by_key) < len(rows):
        raise DataError(
            f"the rows of {file.path} have other ids than the inputs', or some twice. Give each sample one label."
        )
    return [by_key[each] for each in wanted]


def _id(cell: str) -> str:
    """Drop the point that pandas adds to the whole numbers of a column of floats."""
    return re.sub(r"^([0-9]+)[.,]0$", r"\1", cell)
