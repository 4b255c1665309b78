"""Finds a file's delimiter and decimal mark."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice

from onert_train.data.tables.cells import is_value, plain_number
from onert_train.data.tables.text import TextFile, quoted
from onert_train.ir.errors import DataError, OptionError

# Ties go to the first: commas and spaces also occur inside the cells of the others.
DELIMITERS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
DECIMALS = {".": "point", ",": "comma"}
_SEARCHED_LINES = 200
_SCORED_LINES = 40
_SCORED_CHARACTERS = 2000


def chosen_delimiter(option: str) -> str:
    delimiter = {"\\t": "\t", **{name: each for each, name in DELIMITERS.items()}}.get(option.lower(), option)
    if len(delimiter) != 1 or delimiter.isalnum() or delimiter in '"\r\n.-+':
        raise OptionError(
            f"`delimiter` {option!r} cannot separate cells. Give one sign such as ';', or tab or space."
        )
    return delimiter


def chosen_decimal(option: str) -> str:
    decimal = {name: each for each, name in DECIMALS.items()}.get(option.lower(), option)
    if decimal not in DECIMALS:
        raise OptionError(f"`decimal` {option!r} is not a decimal mark. Give '.' or ','.")
    return decimal


def declared_delimiter(first_line: str) -> str | None:
    """Reads a first line such as `sep=;`, as Excel does."""
    match = re.fullmatch(r'"?sep=([^\w"\n])"?[,;\s]*', first_line, re.IGNORECASE)
    return match[1] if match else None


def find_delimiter(head: Sequence[str], decimal: str | None) -> str:
    """Finds the delimiter that sets the most numbers apart."""
    head = [line for line in head if not line.startswith("#")] or head
    filled = list(islice((line for line in head if any(map(str.isdigit, line))), _SEARCHED_LINES)) or head
    lines = [line[:_SCORED_CHARACTERS].strip("\n ") for line in filled[-_SCORED_LINES:]]

    def score(delimiter: str) -> tuple[int, int]:
        rows = []
        for line in lines:
            with suppress(csv.Error):
                rows += list(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        split = [row for row in rows if len(row) > 1]
        if 2 * len(split) < len(rows):
            return 0, 0
        return sum(is_value(cell.strip()) for row in split for cell in row), len(split)

    has_quotes = any('"' in line for line in lines)
    scores = {each: score(each) for each in DELIMITERS if each != decimal or has_quotes}
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else ";" if decimal == "," else ","


def find_decimal(file: TextFile, delimiter: str, first_line: int, columns: Sequence[int]) -> str:
    """Finds the decimal mark in these columns, however far down the first clear number is."""
    signs = '."' if delimiter == "," else '.",'
    blocks = (x for x in file.blocks(delimiter, first_line) if any(map("".join(x.lines).__contains__, signs)))
    cells = ((row.line, row.cell(at)) for block in blocks for row in block.rows for at in columns)
    # Between commas or spaces, 1.234 is what a program writes for a fraction.
    return first_decimal(cells, file.place, trusts_points=delimiter in ", ")


def first_decimal(cells: Iterable[tuple[int, str]], place: Callable[[int], str], trusts_points: bool) -> str:
    """Returns the mark of the first cell that can be read in only one way. Each comes with its line."""
    doubt = None
    for line, cell in cells:
        point, comma = plain_number(cell, "."), plain_number(cell, ",")
        if (point is None) != (comma is None):
            return "." if comma is None else ","
        if point != comma and not doubt and ("," in cell or not trusts_points):
            doubt = DataError(
                f"{place(line)}: {quoted(cell)} could be {point} or {comma}, and no other number shows which. "
                f"Add `decimal='.'` for {point}, or `decimal=','` for {comma}."
            )
    if doubt:
        raise doubt
    return "."
