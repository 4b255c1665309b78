"""What one cell says: a number in one of its spellings, or a word with a meaning in tables."""

from __future__ import annotations

import re
import unicodedata

BOOLEANS = {"true": 1.0, "false": 0.0}
LABEL_NAMES = ("label", "labels", "class", "target")

_MISSING = re.compile(
    r"|[-+]?(nan|inf|infinity|∞)|n/?a|<na>|null|none|[-?\u2013\u2014]|#(n/a|[a-z/0]+[!?]|#+)", re.IGNORECASE
)
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|average|mean|summe|gesamt|合計|合计|합계):?", re.IGNORECASE)
# Not NFKC, which would turn 2² into 22.
_PLAIN = str.maketrans(
    "\u2212\u2013\uff0d\uff0b\uff0e\uff0c\u00a0\u202f\u2009\u2019", "---+.,   '", "\u200e\u200f"
)


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{thousands} '])\d{{3}}(?:(?P=gap)\d{{3}})*"
    indian = r"[1-9]\d?(?:,\d\d)+,\d{3}|" if decimal == "." else ""
    # "1." is a number, but "1," is a number and a separator.
    fraction = r"\.\d*" if decimal == "." else r",\d+"
    return re.compile(rf"[-+]?(?:(?:\d+|{indian}{grouped})(?:{fraction})?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def plain_number(cell: str, decimal: str) -> str | None:
    """Returns the number as Python spells it, or None if the cell is not one with this decimal mark."""
    if not cell.isascii():
        cell = cell.translate(_PLAIN)
    if cell.endswith(")") and cell.startswith("("):
        cell = "-" + cell[1:-1]
    elif cell.endswith("-"):
        cell = "-" + cell[:-1]
    return cell.translate(_TO_PYTHON[decimal]) if _NUMBERS[decimal].fullmatch(cell) else None


def decimal_of(cell: str) -> str | None:
    """Returns the decimal mark of a number that can be read with only one."""
    point, comma = plain_number(cell, "."), plain_number(cell, ",")
    return None if (point is None) == (comma is None) else "." if comma is None else ","


def is_number(cell: str) -> bool:
    return bool(_NUMBERS["."].fullmatch(cell) or plain_number(cell, ",") or plain_number(cell, "."))


def is_value(cell: str) -> bool:
    """Tells whether the cell could be a feature."""
    return is_number(cell) or cell.lower() in BOOLEANS


def is_missing(cell: str) -> bool:
    """Tells whether the cell is empty, or holds what programs write in place of a number."""
    return bool(_MISSING.fullmatch(cell))


def is_summary(cell: str) -> bool:
    return bool(_SUMMARY.fullmatch(cell))


def casefolded(text: str) -> str:
    """Gives one key to texts that differ only in case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
