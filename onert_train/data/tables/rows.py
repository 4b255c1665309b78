"""Converts the rows of a table: a block at a time where they are plain, and otherwise one by one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from onert_train.data.tables.cells import (
    BOOLEANS,
    casefolded,
    is_missing,
    is_number,
    is_summary,
    is_value,
    plain_number,
)
from onert_train.data.tables.columns import Columns
from onert_train.data.tables.dialect import DECIMALS
from onert_train.data.tables.labels import SKIP_ADVICE, check_label
from onert_train.data.tables.layout import TableLayout, is_comment, is_note
from onert_train.data.tables.text import Block, Row, TextFile, quoted
from onert_train.ir import Array
from onert_train.ir.errors import DataError

_SWAP_MARKS = str.maketrans(".,", ",.")
# The least value that rounds to infinity in float32.
_TOO_LARGE = 2.0**128 - 2.0**103
_LONGEST_FOOTER = 20
_LISTED_LINES = 5


class Chunk(NamedTuple):
    features: Array
    labels: Sequence[Sequence[str]]  # The cells of each label column.
    lines: Sequence[int]
    groups: Sequence[str]


class Converter:
    def __init__(
        self,
        file: TextFile,
        layout: TableLayout,
        columns: Columns,
        delimiter: str,
        decimal: str,
        skip_bad: bool,
        only_numbers: bool,
        lists_classes: bool,
    ) -> None:
        self._file, self._layout, self._columns = file, layout, columns
        self._delimiter, self._decimal = delimiter, decimal
        self._skip_bad, self._only_numbers, self._lists_classes = skip_bad, only_numbers, lists_classes
        self.bad_lines: list[int] = []
        self.faults: list[str] = []  # Of the first few.
        self._sums, self._count = np.zeros(len(columns.features)), 0
        sample = [] if columns.label is None else layout.values(columns.label)
        self._classes = {label for label in sample if not is_summary(label)}
        self._features = frozenset(columns.features)
        self._hashes_are_data = columns.label == 0 or any(map(is_comment, layout.sample))
        self._footer: list[Row] = []  # Rows that are a footer if no data follows.
        self._skipped, self._skipped_count = layout.skipped[:_LISTED_LINES], len(layout.skipped)

    def samples(self) -> Iterator[Chunk]:
        for block in self._file.blocks(self._delimiter, self._layout.first_line):
            samples = self._at_once(block) or self._one_by_one(block)
            self._classes.update(filter(is_summary, set().union(*samples.labels)))
            self._sums += samples.features.sum(axis=0)
            self._count += len(samples.features)
            yield samples
        rows = []
        for row in self._footer:
            if self._fits(row) and not self._sums_up(row):
                rows.append(row)
            else:
                self._skip(row)
        yield self._converted(rows)

    def notes(self) -> list[str]:
        more = self._skipped_count - len(self._skipped)
        lines = ", ".join(map(str, sorted(self._skipped))) + (f" and {more:,} more" if more else "")
        return [f"skipped line{'s' * (self._skipped_count > 1)} {lines}"] if lines else []

    def _skip(self, row: Row) -> None:
        self._skipped_count += 1
        if len(self._skipped) < _LISTED_LINES:
            self._skipped.append(row.line)

    def _at_once(self, block: Block) -> Chunk | None:
        """Parses a whole block, or returns None if anything in it needs a closer look."""
        numbers = [at for at, line in enumerate(block.lines, block.first_line) if line != "\n"]
        lines = [line for line in block.lines if line != "\n"]
        swaps = self._decimal == ","
        if self._footer or not lines or lines[-1].count('"') % 2 or (swaps and self._delimiter == ","):
            return None
        if (
            parsed := self._parse("".join(lines).translate(_SWAP_MARKS).split("\n") if swaps else lines)
        ) is None:
            return None
        features, texts = parsed
        if len(features) != len(lines) or not (abs(features) < _TOO_LARGE).all():
            return None
        labels = {column: list[str]() for column in self._columns.labels}
        for column, cells in texts.items():
            if column in labels:
                labels[column] = [cell.translate(_SWAP_MARKS) for cell in cells] if swaps else cells
                if not self._are_plain(labels[column], column):
                    return None
            elif column not in self._columns.ignored and any(cells):
                return None
            if any(map(self._is_summary, cells[-_LONGEST_FOOTER:])):
                return None
        if not self._hashes_are_data and any(cell.startswith("#") for cell in texts.get(0, ())):
            return None
        groups = [] if self._columns.group is None else texts[self._columns.group]
        return Chunk(features, list(labels.values()), numbers, groups)

    def _parse(self, lines: list[str]) -> tuple[Array, dict[int, list[str]]] | None:
        """Returns the features, and the cells of every other column."""
        width = self._layout.width
        if self._delimiter != " ":
            first = lines[0].rstrip("\n")
            ends = len(first) - len(first.rstrip(self._delimiter))
            width += max(0, min(ends, first.count(self._delimiter) + 1 - width))
        runs = [(kind, list(run)) for kind, run in groupby(range(width), self._features.__contains__)]
        dtype = np.dtype(
            [(str(run[0]), "f8" if is_feature else "O", (len(run),)) for is_feature, run in runs]
        )
        delimiter = None if self._delimiter == " " else self._delimiter
        if not any(map(str.strip, lines)):
            return None
        try:
            table = np.loadtxt(lines, dtype, delimiter=delimiter, comments=None, quotechar='"', ndmin=1)
        except ValueError:
            return None
        texts = {
            column: [cell.strip() for cell in table[str(run[0])][:, at].tolist()]
            for is_feature, run in runs
            if not is_feature
            for at, column in enumerate(run)
        }
        return np.hstack([table[str(run[0])] for is_feature, run in runs if is_feature]), texts

    def _are_plain(self, labels: list[str], column: int) -> bool:
        distinct = set(labels)
        text = "".join(distinct)
        name = self._layout.name(column)
        may_be_header = name in distinct and not is_number(name)
        is_good = not (any(map(is_missing, distinct)) or self._only_numbers)
        return is_good and not may_be_header and '"' not in text and text.isprintable()

    def _one_by_one(self, block: Block) -> Chunk:
        rows = []
        for row in block.rows:
            if self._file.has_records:
                rows.append(row)
            elif self._is_comment(row) or self._is_header(row):
                self._skip(row)
            elif self._may_be_footer(row):
                self._footer.append(row)
            else:
                # With data below them they are data too, so a word such as "average" is a class.
                self._classes.update(cell for each in self._footer for cell in each.cells if is_summary(cell))
                rows += [*self._footer, row]
                self._footer.clear()
        return self._converted(rows)

    def _converted(self, rows: list[Row]) -> Chunk:
        good, numbers = [], []
        for row in rows:
            try:
                numbers.append(self._numbers(row))
                good.append(row)
            except DataError as error:
                if not self._skip_bad:
                    raise DataError(f"{error} {SKIP_ADVICE}") from None
                self.bad_lines.append(row.line)
                self.faults += [str(error)] * (len(self.faults) < _LISTED_LINES)
        *labels, groups = (
            [] if at is None else [row.cell(at) for row in good]
            for at in (*self._columns.labels, self._columns.group)
        )
        features = np.array(numbers).reshape(len(good), len(self._features))
        return Chunk(features, labels, [row.line for row in good], groups)

    def _fits(self, row: Row) -> bool:
        label = self._columns.label
        return all(is_value(row.cell(at)) for at in self._features) and (
            label is None or bool(row.cell(label))
        )

    def _sums_up(self, row: Row) -> bool:
        """Tells whether most of a row's numbers are the sums or the means of those above, as far as it spells them."""
        plain = [plain_number(row.cell(at), self._decimal) or "nan" for at in self._columns.features]
        margins = np.array([0.51 * 10.0 ** -len(text.partition(".")[2]) for text in plain])
        totals = np.array([self._sums, self._sums / max(self._count, 1)])
        is_close = abs(totals - np.array(plain, float)) <= margins + 1e-5 * abs(totals)
        return bool(is_close.mean(axis=1).max() > 0.5)

    def _is_comment(self, row: Row) -> bool:
        if not is_comment(row):
            return False
        numeric = self._features.intersection(self._layout.numeric)
        return not (self._hashes_are_data and all(is_value(row.cell(at)) for at in numeric))

    def _is_header(self, row: Row) -> bool:
        """Recognises the header again, in files joined end to end. One of numbers may just as well be data."""
        header = self._layout.header
        if header is None or casefolded(row.cells[-1]) != casefolded(header.cells[-1]):
            return False
        names = [casefolded(cell) for cell in row.cells]
        return names == [casefolded(cell) for cell in header.cells] and not all(map(is_number, names))

    def _is_summary(self, cell: str) -> bool:
        return is_summary(cell) and cell not in self._classes

    def _may_be_footer(self, row: Row) -> bool:
        if len(self._footer) == _LONGEST_FOOTER:
            return False
        if word := next((cell for cell in row.cells if self._is_summary(cell)), None):
            return not any(word in other.cells for other in self._footer)
        label = "" if self._columns.label is None else row.cell(self._columns.label)
        return label not in self._classes and is_note(row, self._layout.width, self._layout.numeric)

    def _numbers(self, row: Row) -> list[float]:
        width = self._layout.width
        if len(row.cells) > width or len(row.cells) < self._columns.features[-1]:
            advice = (
                ", or quote the cell that holds the delimiter" if len(row.cells) > width else " or remove it"
            )
            raise self._file.error(
                row.line,
                f"the row starts with {quoted(row.cells[0])} and has {len(row.cells)} value(s), "
                f"but the table has {width} columns. Correct the row{advice}.",
            )
        for column in self._columns.blank:
            if row.cell(column):
                raise self._file.error(
                    row.line,
                    f"column {column} holds {quoted(row.cell(column))}, but is empty in the first rows. "
                    f"Fill it in, or add `ignore_columns=[{column}]`.",
                )
        numbers = [self._number(row, column) for column in self._columns.features]
        for label in () if self._lists_classes else self._columns.labels:
            if problem := check_label(row.cell(label), self._decimal, self._only_numbers):
                raise self._file.error(row.line, f"the label in {self._layout.shown(label)} {problem}")
        return numbers

    def _number(self, row: Row, column: int) -> float:
        cell = row.cell(column)
        plain = plain_number(cell, self._decimal)
        value = BOOLEANS.get(cell.lower()) if plain is None else float(plain)
        if value is not None and abs(value) < _TOO_LARGE:
            return value
        leave_out = f"leave the column out with `ignore_columns=[{column}]`"
        if value is not None:
            problem = (
                f"holds {quoted(cell)}, which is too large for float32. Correct it, or rescale the column"
            )
        elif is_missing(cell):
            what = f"holds {quoted(cell)} in place of a number" if cell else "has no value"
            problem = f"{what}. Fill it in, remove the row, or {leave_out}"
        elif is_number(cell):
            problem = (
                f"holds {quoted(cell)}, but the decimal mark is a {DECIMALS[self._decimal]}. "
                "Use one mark throughout, or name it with `decimal`"
            )
        else:
            problem = f"holds {quoted(cell)}, which is not a number. Write a plain number, or {leave_out}"
            if row.line == self._layout.first_line and not self._layout.header:
                problem += ". If this line names the columns, add `header=True`"
        raise self._file.error(row.line, f"{self._layout.shown(column)} {problem}.")
