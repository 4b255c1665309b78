"""Reads labels and class names that have a file of their own."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.naming import folded, listed
from onert_train.data.tables.cells import BOOLEANS, LABEL_NAMES, casefolded, decimal_of, is_number
from onert_train.data.tables.dialect import chosen_decimal
from onert_train.data.tables.labels import LabelColumn, column_labels
from onert_train.data.tables.reader import Dialect, Table, cells_of
from onert_train.data.tables.text import Row, TextFile
from onert_train.files.failures import reading
from onert_train.ir import Array
from onert_train.ir.errors import DataError, FileError, OptionError

_LABEL_NAMES = (*LABEL_NAMES, "y")
MARKS = {"0": 0, "0.0": 0, "1": 1, "1.0": 1, **BOOLEANS}
_KEY_NAMES = ("", "id", "index", "unnamed: 0")


# As in Teachable Machine's `0 cat`, and in `0: cat` and `0,cat`.
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;]\s*|\s+)(.+)")
_HEADINGS = ("display_name", "class_name", "name", *LABEL_NAMES, "category")


class LabelFile:
    """A table's cells as text. Callers pair its rows with samples: by position, id, file name or class number."""

    def __init__(self, file: TextFile, given: Dialect) -> None:
        self.file, self._decimal = file, given.decimal
        self.rows = cells_of(file, given)
        self.header: list[str] = []

    @property
    def width(self) -> int:
        return max([len(self.header), *(len(row.cells) for row in self.rows)])

    def name(self, column: int) -> str:
        return "".join(self.header[column : column + 1])

    def shown(self, columns: Iterable[int]) -> str:
        return listed([self.name(at) or str(at) for at in columns])

    def column(self, which: str | int | None) -> int | None:
        """Finds a column by its name, or else by its position."""
        if isinstance(which, str) and folded(which) in (names := list(map(folded, self.header))):
            return names.index(folded(which))
        with suppress(ValueError, IndexError):
            return None if which is None else range(self.width)[int(which)]
        raise OptionError(
            f"{self.file.path} has no column {which!r}. It has {self.shown(range(self.width))}."
        )

    def marks(self, columns: Sequence[int]) -> Array:
        """Reads the columns of one-hot labels, with NaN for what is neither 0 nor 1."""
        return np.array([[MARKS.get(row.cell(at).lower(), np.nan) for at in columns] for row in self.rows])

    def labels(
        self, rows: Sequence[Row], columns: Sequence[int], texts: Sequence[str] | None = None
    ) -> Labels:
        """Converts one column of any labels, or several of numbers. `texts` stand in for the cells."""
        cells = [texts] if texts else [[row.cell(at) for row in rows] for at in columns]
        marks = map(decimal_of, chain(*cells, *(row.cells for row in rows)))
        decimal = chosen_decimal(self._decimal or next(filter(None, marks), "."))
        lines, found = [row.line for row in rows], []
        for at, each in zip(columns, cells, strict=False):
            column = LabelColumn(self.file, f"column {self.shown([at])}", decimal)
            column.add(each, lines)
            found.append(column.finish(None))
        place = partial(_place, self.file, lines)
        if len(found) == 1:
            return column_labels(self.file.name, found[0], place)
        if len(numbers := [each.numbers for each in found if each.numbers is not None]) < len(found):
            raise DataError(
                f"cannot tell which column of {self.file.path} holds the labels. Add `label_column`."
            )
        return Labels(self.file.name, np.stack(numbers, axis=1), place)


def _place(file: TextFile, lines: Sequence[int], row: int) -> str:
    return file.place(lines[row])


def read_labels(
    file: TextFile, given: Dialect, column: str | int | None, samples: int | tuple[TextFile, Table]
) -> Labels:
    """Reads a row for each of so many samples, or for each row of a table, matched by any `id` that both have."""
    table = LabelFile(file, given)
    has_words = not all(is_number(cell) for row in table.rows[1:] for cell in row.cells)
    if (
        has_words
        and given.delimiter is None
        and not re.search(r"[,;|\t]", "".join(map(str.strip, file.head())))
    ):
        table = LabelFile(
            file, given._replace(delimiter=",")
        )  # Keeps a label such as `walk fast` in one piece.
    lines = [] if isinstance(samples, int) else sorted([*samples[1].lines.tolist(), *samples[1].bad_lines])
    count = samples if isinstance(samples, int) else len(lines)
    if not file.has_records and given.header is not False and _names_labels(table.rows[-count - 1 :]):
        del table.rows[: -count - 1]  # Whatever is above the header is a title.
    has_header = file.has_records or (
        _has_header(table.rows, count) if given.header is None else given.header
    )
    table.header = table.rows.pop(0).cells if table.rows and has_header else []
    if len(table.rows) != count:
        raise DataError(
            f"there are {count:,} samples, but {file.path} has {len(table.rows):,} rows of labels. They must pair up "
            "one to one: fill in empty rows, remove titles, or say with `header=True` or `header=False` if it has one."
        )
    names, width = list(map(casefolded, table.header)), max(len(row.cells) for row in table.rows)
    if names == ["id"] and column is None:
        raise DataError(
            f"{file.path} has only ids. Add a column of labels; if these are the labels, add `label_column='id'`."
        )
    key = next((at for at, name in enumerate(names) if name in _KEY_NAMES and width > 1), None)
    if not isinstance(samples, int):
        if key is not None:
            table.rows = _joined(file, table.rows, key, names[key], cells_of(samples[0], given), lines)
        bad = set(samples[1].bad_lines)
        table.rows = [row for row, line in zip(table.rows, lines, strict=True) if line not in bad]
    asked = table.column(column)
    named = [at for at, name in enumerate(names) if name in LABEL_NAMES] if asked is None else [asked]
    chosen = named if len(named) == 1 else [at for at in range(width) if at != key]
    classes = tuple(table.header[at] for at in chosen if at < len(names) and not is_number(table.header[at]))
    # One-hot columns are matched by name, since pandas.get_dummies sorts them.
    if len(classes) == len(chosen) > 1 and ((marks := table.marks(chosen)).sum(axis=1) == 1).all():
        place = partial(_place, file, [row.line for row in table.rows])
        return Labels(file.name, marks.argmax(axis=1), place, classes)
    return table.labels(table.rows, chosen)


def _new_words(rows: Sequence[Row]) -> set[str]:
    """Returns the first row's texts that no other row has."""
    below = {cell for row in rows[1:] for cell in row.cells}
    return {
        casefolded(cell)
        for row in rows[:1]
        for cell in row.cells
        if not is_number(cell) and cell not in below
    }


def _names_labels(rows: Sequence[Row]) -> bool:
    return not _new_words(rows).isdisjoint(_LABEL_NAMES)


def _has_header(rows: Sequence[Row], count: int) -> bool:
    # pandas numbers the columns that have no names.
    numbers = [cell for row in rows[:1] for cell in row.cells if cell]
    is_numbered = numbers == list(map(str, range(len(numbers))))
    return _names_labels(rows) or (len(rows) == count + 1 and (bool(_new_words(rows)) or is_numbered))


def _joined(
    file: TextFile, rows: list[Row], key: int, name: str, others: list[Row], lines: list[int]
) -> list[Row]:
    """Puts the labels in the order of the inputs' rows, if those have the same key."""
    headers = [[casefolded(cell) for cell in row.cells] for row in others if row.line < lines[0]]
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
    """Drops the point that pandas adds to the whole numbers of a column of floats."""
    return re.sub(r"^([0-9]+)[.,]0$", r"\1", cell)


def read_class_names(path: Path) -> list[str]:
    """Takes a name on each line, numbered or not; one line with commas; a table; or a JSON list or object."""
    with (file := TextFile.at(path, None)).lines() as stream:
        lines = [line.strip() for line in stream if line.strip()]
    if path.suffix.lower() == ".json":
        with reading(path):
            content = json.loads("".join(lines))
        if isinstance(content, dict):
            pairs = [pair[::-1] if isinstance(pair[1], int) else pair for pair in content.items()]
            content = [f"{number} {name}" if isinstance(name, str) else None for number, name in pairs]
        if not isinstance(content, list) or not all(isinstance(name, str) for name in content):
            raise FileError(f"{path} must hold a list of names, or an object that pairs names with numbers.")
        lines = content
    elif len(lines) == 1:
        lines = [name.strip() for name in next(csv.reader(lines, skipinitialspace=True))]
    elif names := _numbered_names(file):
        return names
    if not lines:
        raise FileError(f"{path} is empty. It needs the name of a class on each line.")
    numbered = {int(match[1]): match[2] for line in lines if (match := _NUMBERED.fullmatch(line))}
    if _counts(list(numbered), len(lines)):
        return [numbered[number] for number in sorted(numbered)]
    return lines


def _numbered_names(file: TextFile) -> list[str] | None:
    """Reads a table in which one column numbers the classes, and a heading or the lack of others tells the names."""
    for delimiter in ",;\t":
        try:
            table = LabelFile(file, Dialect(delimiter=delimiter))
        except DataError:  # Lines of plain names may hold any quotes.
            continue
        if len(rows := table.rows) < 2 or (width := table.width) > max(len(rows[0].cells), 2):
            continue
        headings = [re.sub(r"\W", "_", rows[0].cell(at).lower()) for at in range(width)]
        for body, key in product((rows, rows[1:]), range(width)):
            numbered = {int(row.cell(key)): row for row in body if re.fullmatch("[0-9]{1,9}", row.cell(key))}
            others = [at for at in range(width) if at != key]
            named = [at for heading in _HEADINGS for at in others if headings[at] == heading]
            if _counts(list(numbered), len(body)) and (named or len(others) == 1):
                return [numbered[number].cell((named or others)[0]) for number in sorted(numbered)]
    return None


def _counts(numbers: list[int], count: int) -> bool:
    return sorted(numbers) in (list(range(count)), list(range(1, count + 1)))
