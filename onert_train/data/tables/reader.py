"""Reads a table from start to end, in memory that does not grow with its length."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.data.naming import folded, require_few_bad
from onert_train.data.rows import Spool
from onert_train.data.tables import dialect
from onert_train.data.tables.columns import Choice, Known, choose_columns, listed_columns
from onert_train.data.tables.formats import open_table
from onert_train.data.tables.labels import ColumnLabels, LabelColumn, StrayWordError
from onert_train.data.tables.layout import TableLayout, find_layout, is_comment
from onert_train.data.tables.rows import Converter
from onert_train.data.tables.text import Row, TextFile
from onert_train.ir import Array
from onert_train.ir.errors import DataError

# The layout is judged from this many rows, or fewer if they are wide.
_HEAD_ROWS = 200
_HEAD_CELLS = 30_000
_FEWEST_HEAD_ROWS = 8


@dataclass(frozen=True, eq=False)
class Table:
    """The arrays are read-only, and large ones are mapped from temporary files that have no name."""

    features: Array = field(repr=False)  # float32[rows, columns]
    feature_names: tuple[str, ...]  # Empty without a header.
    labels: Array | None = field(repr=False)  # Positions in `label_names`; None for many distinct numbers.
    label_names: tuple[str, ...]
    numeric_labels: Array | None = field(repr=False)  # float64, if every label is a number.
    lines: Array = field(repr=False)
    description: str
    groups: Array | None = field(default=None, repr=False)  # int64, equal for rows of one group.
    bad_lines: Sequence[int] = field(default=(), repr=False)  # Left out by `skip_bad`.
    faults: Sequence[str] = ()  # What is wrong with the first few of those.
    merges: Sequence[str] = ()  # The spellings of labels that were read as others.
    counters: Sequence[str] = ()  # The features that seem to count rows or time.
    label_columns: Sequence[ColumnLabels] = field(default=(), repr=False)  # `labels` are the first one's.
    label_headings: Sequence[str] = ()

    def line_of(self, row: int) -> int:
        """Returns the line of the file, counted from 1, on which a row starts."""
        return int(self.lines[row])

    def with_arrays(self, change: Callable[[Any], Any]) -> Table:
        """Applies a function to each of the arrays."""

        def changed(array: Array | None) -> Any:
            return None if array is None else change(array)

        columns = [x._replace(codes=changed(x.codes), numbers=changed(x.numbers)) for x in self.label_columns]
        first = next(iter(columns), ColumnLabels())
        own = {name: changed(getattr(self, name)) for name in ("features", "lines", "groups")}
        return replace(self, labels=first.codes, numeric_labels=first.numbers, label_columns=columns, **own)


class Dialect(NamedTuple):
    """How a table is written. What is None is found from the file."""

    header: bool | None = None
    decimal: str | None = None
    delimiter: str | None = None
    skip_bad: bool | None = None


def read_table(
    path: str | Path,
    *,
    label_column: str | int | None = None,
    has_labels: bool = True,
    ignore_columns: Sequence[str | int] = (),
    group_column: str | int | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    skip_bad: bool = False,
) -> Table:
    """Reads a table. An option that is None is found from the file, and is an error if that is ambiguous.

    A string is a column's name, or failing that its position. Without `has_labels`, `label_column` is ignored
    like one of `ignore_columns`.
    """
    choice = Choice(label_column, ignore_columns, group_column, has_labels)
    file = open_table(path, encoding, sheet, decimal)
    return read(file, Dialect(header, decimal, delimiter, skip_bad), choice, Known())


def read(file: TextFile, given: Dialect, choice: Choice, known: Known, only_numbers: bool = False) -> Table:
    """Reads an open table. With `only_numbers`, a row is bad if its label is a word."""
    decimal = None if given.decimal is None else dialect.chosen_decimal(given.decimal)
    delimiter, first_line = _delimiter(file, given.delimiter, decimal)
    asked = (choice.label_column, choice.group_column, *choice.ignore_columns)
    names = [name for each in asked if isinstance(each, str) for name in (each, *listed_columns(each))]
    layout = find_layout(file, _first_rows(file, delimiter, first_line), given.header, names)
    columns = choose_columns(file.path, layout, choice, known)
    numeric = columns.features + [column for column in layout.numeric if column in columns.labels]
    decimal = decimal or file.decimal or dialect.find_decimal(file, delimiter, layout.first_line, numeric)

    features, lines, groups = Spool("f4"), Spool("i8"), Spool("i8")
    lists, skips = choice.lists_classes, bool(given.skip_bad)
    collectors = [LabelColumn(file, layout.shown(at), decimal, known.classes, lists) for at in columns.labels]
    converter = Converter(file, layout, columns, delimiter, decimal, skips, only_numbers, lists)
    doubtful_line = layout.first_line if given.header is None and not layout.header else None
    try:
        for samples in converter.samples():
            features.append(samples.features)
            lines.append(samples.lines)
            groups.append(_group_numbers(samples.groups))
            for collector, cells in zip(collectors, samples.labels, strict=True):
                collector.add(cells, samples.lines)
        found = [collector.finish(doubtful_line) for collector in collectors]
    except StrayWordError:
        if not given.skip_bad:
            raise
        # Only the whole column shows that its words are no classes.
        return read(file, given, choice, known, only_numbers=True)
    line_numbers, bad, labels = lines.array(), converter.bad_lines, next(iter(found), ColumnLabels())
    if bad:
        require_few_bad(len(bad), len(bad) + len(line_numbers), f"rows of {file.path}", converter.faults[0])
    if not len(line_numbers):
        raise DataError(f"{file.path} has no rows of data. It needs a row for each sample.")
    notes = [_form(file, layout, delimiter, decimal), *columns.notes, *converter.notes(), *labels.notes]
    return Table(
        features.array().reshape(-1, len(columns.features)),
        tuple(map(layout.name, columns.features)) if layout.header else (),
        labels.codes,
        labels.names,
        labels.numbers,
        line_numbers,
        "; ".join(notes),
        None if columns.group is None else groups.array(),
        bad,
        converter.faults,
        labels.notes,
        tuple(map(layout.shown, columns.counters)),
        found,
        [layout.name(at) or str(at) for at in columns.labels],
    )


def cells_of(file: TextFile, given: Dialect) -> list[Row]:
    delimiter, first_line = _delimiter(file, given.delimiter, given.decimal)
    return [row for block in file.blocks(delimiter, first_line) for row in block.rows]


def _delimiter(file: TextFile, given: str | None, decimal: str | None) -> tuple[str, int]:
    """Returns the delimiter, and the first line that is not there to declare it."""
    if file.form:
        return ",", file.first_line
    head = file.head()
    declared = dialect.declared_delimiter(head[0]) if head else None
    chosen = declared if given is None else dialect.chosen_delimiter(given)
    return chosen or dialect.find_delimiter(head, decimal), 2 if declared else 1


def _group_numbers(cells: Sequence[str]) -> list[int]:
    """Hashes each name, so that a group keeps its number, and its side of a split, when rows are added."""
    numbers = {cell: zlib.crc32(folded(cell).encode(errors="replace")) for cell in set(cells)}
    return [numbers[cell] for cell in cells]


def _first_rows(file: TextFile, delimiter: str, first_line: int) -> list[Row]:
    rows: list[Row] = []
    cells = plain = 0
    for row in chain.from_iterable(block.rows for block in file.blocks(delimiter, first_line)):
        rows.append(row)
        cells += len(row.cells)
        plain += not is_comment(row)
        if plain == _HEAD_ROWS or (cells > _HEAD_CELLS and len(rows) >= _FEWEST_HEAD_ROWS):
            break
    return rows


def _form(file: TextFile, layout: TableLayout, delimiter: str, decimal: str) -> str:
    header = f"header on line {layout.header.line}" if layout.header else "no header"
    if file.form:
        return file.form if file.has_records else f"{file.form}, {header}"
    separator = dialect.DELIMITERS.get(delimiter, repr(delimiter))
    parts = [f"{separator}-separated", f"decimal {dialect.DECIMALS[decimal]}", header]
    return ", ".join(parts if file.encoding.startswith("utf-8") else [file.encoding, *parts])
