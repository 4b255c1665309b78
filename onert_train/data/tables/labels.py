"""Collects a column of labels as codes into their distinct texts, and as numbers while they all are."""

from __future__ import annotations

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.naming import folded, natural_order
from onert_train.data.rows import Spool, stretches, take
from onert_train.data.tables.cells import is_missing, is_number, plain_number
from onert_train.data.tables.text import TextFile, quoted
from onert_train.ir import Array
from onert_train.ir.errors import DataError

# More distinct numbers than this are measurements, and get no names.
_MOST_NAMED_NUMBERS = 10_000
# Among words these may be classes; among numbers they are gaps.
_MAYBE_CLASSES = ("none", "na", "null", "-", "?", "inf", "infinity")
# A label that occurs once, when every other occurs this often, is out of place.
_COMMON = 5
_LISTED_MERGES = 3
_LARGEST = float(np.finfo(np.float32).max)
SKIP_ADVICE = "`skip_bad=True` leaves out such rows."


class StrayWordError(DataError):
    """Among labels that are numbers."""


@dataclass
class _Spelling:
    text: str
    number: float  # NaN for a word.
    code: int
    line: int
    count: int = 0


class ColumnLabels(NamedTuple):
    codes: Array | None = None
    names: tuple[str, ...] = ()
    numbers: Array | None = None
    notes: tuple[str, ...] = ()


class LabelColumn:
    def __init__(
        self, file: TextFile, shown: str, decimal: str, classes: Sequence[str] = (), is_text: bool = False
    ) -> None:
        """Keeps apart spellings that are different `classes` of the model, such as CO and Co."""
        counts = Counter(map(folded, set(classes)))
        self._distinct = {name for name in classes if counts[folded(name)] > 1}
        self._file, self._shown, self._decimal, self._is_text = file, shown, decimal, is_text
        self._spellings: dict[str, _Spelling] = {}
        self._distinct_numbers = 0
        self._codes, self._numbers = Spool(np.int32), Spool(np.float64)

    def add(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if self._distinct_numbers > _MOST_NAMED_NUMBERS:
            self._numbers.append(self._measurements(cells, lines))
            return
        first_lines = dict(zip(reversed(cells), reversed(lines), strict=True))
        found = {}
        for cell, count in Counter(cells).items():
            found[cell] = self._spellings.get(cell) or self._learn(cell, first_lines[cell])
            found[cell].count += count
        self._codes.append([found[cell].code for cell in cells])
        self._numbers.append([found[cell].number for cell in cells])

    def finish(self, doubtful_line: int | None) -> ColumnLabels:
        """Merges spellings. `doubtful_line` is a first row that is data only because its features are numbers."""
        words = [each for each in self._spellings.values() if math.isnan(each.number)]
        self._check_words(words)
        if self._distinct_numbers > _MOST_NAMED_NUMBERS:
            return ColumnLabels(numbers=self._numbers.array())
        groups = defaultdict(list)
        for spelling in self._spellings.values():
            groups[self._identity(spelling)].append(spelling)
        classes = [sorted(group, key=_preference) for group in groups.values()]
        classes.sort(key=lambda group: _natural_order(group[0]))
        self._check_first(classes, doubtful_line)
        ranks = np.zeros(len(self._spellings), np.int32)
        for rank, group in enumerate(classes):
            ranks[[each.code for each in group]] = rank
        codes, ranked = self._codes.array(), Spool(np.int32)
        for each in stretches(codes.shape):
            ranked.append(ranks[take(codes, each, codes.dtype)])
        names = tuple(unicodedata.normalize("NFC", group[0].text).replace("\u00a0", " ") for group in classes)
        numbers = None if words else self._numbers.array()
        return ColumnLabels(ranked.array(), names, numbers, _notes(classes))

    def _error(self, line: int, problem: str) -> DataError:
        return self._file.error(line, f"the label in {self._shown} {problem}")

    def _number(self, cell: str, line: int) -> float:
        if self._is_text:
            return math.nan
        if problem := check_label(cell, self._decimal):
            raise self._error(line, problem)
        return float(plain_number(cell, self._decimal) or "nan")

    def _learn(self, cell: str, line: int) -> _Spelling:
        spelling = _Spelling(cell, self._number(cell, line), len(self._spellings), line)
        self._spellings[cell] = spelling
        self._distinct_numbers += not math.isnan(spelling.number)
        return spelling

    def _measurements(self, cells: Sequence[str], lines: Sequence[int]) -> Array:
        if self._decimal == "." and "_" not in "".join(cells):
            with suppress(ValueError):
                numbers = np.array(cells, np.float64)
                if (abs(numbers) <= _LARGEST).all():
                    return numbers
        numbers = np.array(list(map(self._number, cells, lines)))
        for at in np.flatnonzero(np.isnan(numbers))[:1]:
            raise self._stray(cells[at], lines[at])
        return numbers

    def _stray(self, cell: str, line: int) -> DataError:
        problem = check_label(cell, self._decimal, must_be_number=True)
        return StrayWordError(f"{self._error(line, problem)} {SKIP_ADVICE}")

    def _check_words(self, words: list[_Spelling]) -> None:
        """Refuses a stray word among numbers, though digits and letters may be classes together."""
        for word in words:
            if word.text.startswith("#") and word.text.lstrip("# ") in self._spellings:
                raise self._error(
                    word.line,
                    f"is {quoted(word.text)}, which could be a class or a comment. Remove the row or the #.",
                )
        numbers = sum(each.count for each in self._spellings.values()) - sum(each.count for each in words)
        if not words or not numbers:
            return
        are_rare = all(each.count == 1 for each in words) and numbers >= 3 * len(words)
        are_gaps = all(is_missing(each.text) or is_number(each.text) for each in words)
        if are_rare or are_gaps or self._distinct_numbers > _MOST_NAMED_NUMBERS:
            raise self._stray(words[0].text, words[0].line)

    def _check_first(self, classes: list[list[_Spelling]], line: int | None) -> None:
        rare = [group for group in classes if sum(each.count for each in group) < _COMMON]
        if len(classes) > 2 and len(rare) == len(rare[0] if rare else ()) == 1:
            first = rare[0][0]
            if (first.line, first.count) == (line, 1) and math.isnan(first.number):
                raise self._error(
                    first.line,
                    f"is {quoted(first.text)}, as in no other row, so this could be a header. "
                    "Add `header=True` if it names the columns, or else `header=False`.",
                )

    def _identity(self, spelling: _Spelling) -> str | float:
        # 1 and 1.0 are one class, but 1.1 and 1.10 are two, as are long numbers that a float cannot tell apart.
        if spelling.number.is_integer() and abs(spelling.number) < 2**53:
            return spelling.number
        return spelling.text if spelling.text in self._distinct else folded(spelling.text)


def column_labels(origin: str, found: ColumnLabels, place: Callable[[int], str]) -> Labels:
    """Takes numbers for names where their spelling counts, as in 007, or where fractions recur, as 1.1 and 1.10."""
    codes, names, numbers, merges = found
    if numbers is None:
        assert codes is not None
        return Labels(
            origin, codes, place, names, cautions=[f"{note[0].upper()}{note[1:]}." for note in merges]
        )
    is_padded = all(map(str.isdecimal, names)) and any(
        name != str(int(name)) for name in names if len(name) < 20
    )
    fractions_recur = 2 * len(names) <= len(numbers) and (numbers != np.floor(numbers)).any()
    if codes is not None and (is_padded or fractions_recur):
        return Labels(origin, codes, place, names, numbers)
    return Labels(origin, numbers, place)


def check_label(cell: str, decimal: str, must_be_number: bool = False) -> str:
    """Returns what is wrong with a label, if anything."""
    plain = plain_number(cell, decimal)
    if plain is None and is_missing(cell) and cell.lower() not in _MAYBE_CLASSES:
        what = f"is {quoted(cell)}, which marks a missing value" if cell else "is missing"
        return f"{what}. Fill it in, or remove the row."
    if plain is None and must_be_number:
        fix = "Use one decimal mark throughout." if is_number(cell) else "Correct it, or remove the row."
        return f"is {quoted(cell)}, but the other labels are numbers. {fix}"
    if plain is not None and abs(float(plain)) > _LARGEST:
        return f"is {quoted(cell)}, too large for float32. Correct it, or rescale the column."
    return ""


def _preference(spelling: _Spelling) -> tuple[int, int, bool]:
    """Ranks first a number's shortest spelling, or a word's commonest."""
    count = spelling.count if math.isnan(spelling.number) else 0
    return -count, len(spelling.text), spelling.text != folded(spelling.text)


def _natural_order(spelling: _Spelling) -> tuple[float, tuple[list[str | int], str]]:
    """Puts numbers first, by value."""
    return math.inf if math.isnan(spelling.number) else spelling.number, natural_order(spelling.text)


def _notes(classes: list[list[_Spelling]]) -> tuple[str, ...]:
    notes = [
        f"label {quoted(other.text)} (line {other.line}) read as {quoted(group[0].text)}"
        for group in classes
        for other in group[1:]
    ]
    if len(notes) > _LISTED_MERGES:
        notes[_LISTED_MERGES:] = [f"{len(notes) - _LISTED_MERGES} more spelling(s) merged"]
    names = {group[0].text for group in classes}
    if twin := min((name for name in names if name != name.lower() and name.lower() in names), default=None):
        notes.append(f"single letters such as {twin!r} and {twin.lower()!r} kept as different labels")
    return tuple(notes)
