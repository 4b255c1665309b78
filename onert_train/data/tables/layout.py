"""Finds the table among a file's first rows: its titles, its header and where its data starts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onert_train.data.tables.cells import LABEL_NAMES, casefolded, is_missing, is_number, is_summary, is_value
from onert_train.data.tables.text import Row, TextFile, quoted
from onert_train.ir.errors import DataError

# No data starts with so many cells that count 0, 1, 2 and on by chance.
_SURE_COUNT = 6


@dataclass(frozen=True)
class TableLayout:
    width: int
    header: Row | None
    first_line: int  # Of the data.
    skipped: list[int]  # The lines of titles, units and comments.
    sample: list[Row]  # The first rows of data.
    numeric: frozenset[int]  # The columns in which most of the sample is numbers, or true and false.

    def name(self, column: int) -> str:
        return self.header.cell(column) if self.header else ""

    def shown(self, column: int) -> str:
        return f"column {column}" + (f" ({quoted(self.name(column))})" if self.name(column) else "")

    def values(self, column: int) -> list[str]:
        return [cell for row in self.sample if (cell := row.cell(column))]


def is_comment(row: Row) -> bool:
    """Tells a comment from a row that starts with a spreadsheet error such as #N/A."""
    return row.cells[0].startswith("#") and not is_missing(row.cells[0])


def is_note(row: Row, width: int, numeric: Collection[int]) -> bool:
    """Tells whether the row is a title or a remark such as `Rate:,100`, rather than data that is cut short."""
    filled = [(column, cell) for column, cell in enumerate(row.cells) if cell]
    column, first = filled[0]
    if is_value(first) or (is_missing(first) and first != "-"):
        return False
    if first.endswith(":") or not any(is_value(cell) for _, cell in filled):
        return len(filled) < max(width, 2)
    return column in numeric and len(filled) <= min(2, width - 1)


def find_layout(file: TextFile, rows: list[Row], header: bool | None, names: Collection[str]) -> TableLayout:
    """Finds the header and the data. `names` are the columns that the user asked for by name."""
    if not rows:
        raise DataError(f"{file.path} is empty. It needs a row for each sample.")
    body = _Body(file, rows)
    if file.has_records:
        sample = rows[1:]
        return TableLayout(max(body.width, len(rows[0].cells)), rows[0], 1, [], sample, body.numeric)
    start = _start_of_data(rows, body)
    above, first = rows[:start], rows[start]
    asked = {casefolded(name) for name in names if not is_number(name)}
    found = None if header is False else _header_among(above, body, asked)
    if found is None and header is not False:
        unclear = next((row for row in above if not body.is_title(row)), first)
        if header or _is_header(file, unclear, body, asked):
            found = unclear
    below = [row for row in rows if found is None or row.line > found.line]
    # Under a header, rows without anything that data would hold are units or more names.
    data = next(
        (row for row in below if not (body.is_title(row) or (found and body.is_wordy(row)))),
        None,
    )
    if data is None:
        raise DataError(f"{file.path} has a header but no rows below it. It needs a row for each sample.")
    sample = [row for row in below if row.line >= data.line and body.is_data(row)]
    # A total at the end says nothing about the columns.
    while len(sample) > 1 and (word := next(filter(is_summary, sample[-1].cells), None)):
        if any(word in row.cells for row in sample[:-1]):
            break
        sample.pop()
    skipped = [row.line for row in rows if row.line < data.line and (not found or row.line != found.line)]
    if found:
        found = _aligned(file, found, body.width, sample)
    width = max(body.width, len(found.cells)) if found else body.width
    return TableLayout(width, found, data.line, skipped, sample, body.numeric)


class _Body:
    """What most rows look like."""

    def __init__(self, file: TextFile, rows: list[Row]) -> None:
        self._numbers = {row.line: [is_value(cell) for cell in row.cells] for row in rows}
        counted = [row for row in rows if any(self._numbers[row.line])]
        counted = [row for row in counted if not is_comment(row)] or counted
        if not counted:
            raise DataError(
                f"{file.path} has no rows of numbers; line {rows[-1].line} starts with "
                f"{quoted(rows[-1].cells[0])}. It needs a row of plain numbers for each sample. "
                "If it has them, name their separator with `delimiter`."
            )
        widths = Counter[int]()
        for row in counted:
            widths[len(row.cells)] += sum(self._numbers[row.line])
        self.width = max(widths, key=lambda width: (widths[width], width))
        typical = [row for row in counted if len(row.cells) == self.width]
        self.numeric = frozenset(at for at in range(self.width) if self._is_numeric(at, typical))
        self._hashes_are_data = is_comment(counted[0])
        self.rows = [row for row in counted if self.is_data(row)]
        self._texts = Counter(
            (column, row.cell(column))
            for column in set(range(self.width)) - set(self.numeric)
            for row in self.rows
        )

    def _is_numeric(self, column: int, rows: list[Row]) -> bool:
        # The first row may be a header, so it only breaks ties.
        votes = [self._numbers[row.line][column] for row in rows if not is_missing(row.cells[column])]
        return bool(votes) and 2 * sum(votes[1:] or votes) >= len(votes[1:] or votes)

    def numbers_in(self, row: Row) -> int:
        numbers = self._numbers[row.line]
        return sum(numbers[column] for column in self.numeric if column < len(numbers))

    def is_data(self, row: Row) -> bool:
        return (
            2 * self.numbers_in(row) > len(self.numeric)
            and 2 * len(row.cells) > self.width
            and not row.cells[0].endswith(":")
            and (self._hashes_are_data or not is_comment(row))
        )

    def shares_text(self, row: Row) -> bool:
        """Tells whether another row has one of this row's labels."""
        own = self.is_data(row)
        return any(cell and self._texts[at, cell] > own for at, cell in enumerate(row.cells))

    def is_title(self, row: Row) -> bool:
        if self.is_data(row):
            return False
        return is_comment(row) or (is_note(row, self.width, self.numeric) and not self.shares_text(row))

    def is_wordy(self, row: Row) -> bool:
        """Tells whether the row has words where data has numbers, and nothing in common with the data."""
        has_words = not all(is_missing(row.cell(column)) for column in self.numeric)
        return has_words and not self.numbers_in(row) and not self.shares_text(row)


def _start_of_data(rows: Sequence[Row], body: _Body) -> int:
    starts = [at for at, row in enumerate(rows) if body.is_data(row)] or [len(rows) - 1]
    # In a table of two columns, `Rate,100` looks like data until a header follows it.
    for at, row in enumerate(rows[: starts[-1]] if body.width == 2 else ()):
        if body.is_wordy(row) and len(row.cells) == 2 and {*map(casefolded, row.cells)} & {*LABEL_NAMES}:
            return next(start for start in starts if start > at)
        if is_value(row.cells[0]) or body.shares_text(row):
            break
    return starts[0]


def _header_among(above: Sequence[Row], body: _Body, asked: set[str]) -> Row | None:
    """Picks the row of column names, which is more varied than rows of group names and units."""

    def rank(row: Row) -> tuple[bool, bool, int]:
        names = {casefolded(cell) for cell in row.cells if cell}
        return bool(names & asked), bool(names.intersection(LABEL_NAMES)), min(len(names), body.width)

    def fits(row: Row) -> bool:
        filled = sum(map(bool, row.cells))
        is_wide = 2 * filled > body.width or len(row.cells) == body.width
        return is_wide and body.is_wordy(row) and not row.cells[0].endswith(":")

    plain = [
        row for row in above if (row.cells[0] == "#" and body.width == len(row.cells)) or not is_comment(row)
    ]
    if found := max(filter(fits, plain), key=rank, default=None):
        return found
    # numpy.savetxt writes the header as a comment.
    if above and is_comment(last := above[-1]):
        name = last.cells[0].lstrip("# ")
        row = Row(last.line, [name, *last.cells[1:]] if name else last.cells[1:])
        if len(row.cells) == body.width > 1 and not any(map(is_number, row.cells)):
            return row
    return None


def _is_header(file: TextFile, row: Row, body: _Body, asked: set[str]) -> bool:
    """Judges a first row that has numbers in it."""
    if body.shares_text(row):
        return False
    words = {cell for cell in row.cells if cell and not is_value(cell)}
    if {casefolded(word) for word in words} & {*asked, *LABEL_NAMES}:
        return True
    numbers = [cell for cell in row.cells if is_number(cell)]
    if len(numbers) > 1 and numbers == [str(at) for at in range(len(numbers))]:
        # pandas numbers the columns that have no names.
        others = [other for other in body.rows if other is not row]
        whole = all(
            re.fullmatch(r"[-+]?\d*", other.cell(column))
            for column, cell in enumerate(row.cells)
            if is_number(cell)
            for other in others
        )
        if len(numbers) >= _SURE_COUNT or not row.cells[0] or (not whole and len(numbers) > 2):
            return True
        problem = f"{quoted(', '.join(row.cells))} could be data, or the numbers of the columns"
    elif odd := [
        column
        for column in sorted(body.numeric)
        if row.cell(column) in words and not is_missing(row.cell(column))
    ]:
        problem = (
            f"{quoted(row.cell(odd[0]))} in column {odd[0]} is not a number, "
            "so this could be a header, or data with a mistake"
        )
    else:
        return False
    raise file.error(
        row.line, f"{problem}. Add `header=True` if it names the columns, or else `header=False`."
    )


def _aligned(file: TextFile, header: Row, width: int, sample: list[Row]) -> Row:
    """Returns the header with a name, perhaps empty, above each column."""
    if len(header.cells) >= width:
        return header
    firsts = [row.cells[0] for row in sample]
    # R leaves out the cell above its row names.
    if len(header.cells) == width - 1 and firsts == [str(at + 1) for at in range(len(firsts))]:
        return Row(header.line, ["", *header.cells])
    raise file.error(
        header.line,
        f"the header names {len(header.cells)} columns, but the rows below have {width}. Name every column, and "
        "quote numbers that hold the delimiter. If this line is a title, add `header=False`.",
    )
