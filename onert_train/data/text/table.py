"""Finds a table's columns of texts and of labels, and reads them a piece at a time."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.naming import column_key, folded, listed, require_few_bad
from onert_train.data.rows import Spool
from onert_train.data.split import components
from onert_train.data.tables import dialect
from onert_train.data.tables.cells import LABEL_NAMES, is_number
from onert_train.data.tables.labels import SKIP_ADVICE, LabelColumn, check_label, column_labels
from onert_train.data.tables.text import Row, TextFile
from onert_train.files.scratch import ScratchFile
from onert_train.ir import Array
from onert_train.ir.errors import DataError

_TEXT_NAMES = {"text", "sentence", "utterance", "message", "review", "content", "body", "tweet", "query"}
_LABEL_NAMES = {*LABEL_NAMES, "intent", "category", "sentiment", "topic"}
_HEAD_ROWS, _MOST_TITLES, _PIECE_ROWS, _LISTED_FAULTS = 200, 10, 256, 5
_PROSE_WORDS = 2.5  # On average. Names of classes have fewer.


class Texts:
    """Texts in a scratch file."""

    def __init__(self) -> None:
        self._file, self._ends = ScratchFile("the texts"), Spool(np.int64)
        self._ends.append([0])
        self._bounds: Array | None = None

    def extend(self, texts: Sequence[str]) -> None:
        encoded = [text.encode(errors="replace") for text in texts]
        self._ends.append(self._file.nbytes + np.cumsum([len(each) for each in encoded]))
        self._file.write(b"".join(encoded))
        self._bounds = None

    def __len__(self) -> int:
        return len(self._offsets()) - 1

    def __getitem__(self, row: int) -> str:
        start, end = self._offsets()[row : row + 2].tolist()
        return self._file.read(start, end - start).decode()

    def _offsets(self) -> Array:
        if self._bounds is None:
            self._bounds = self._ends.array()
        return self._bounds


class Columns:
    """How a table is written, and which of its columns hold what. `text` is empty if none holds texts."""

    def __init__(
        self, file: TextFile, given: Mapping[str, Any], saved: Mapping[str, Any], has_labels: bool
    ) -> None:
        """Takes the user's options, and the columns that the model was trained on, which this table may lack."""
        self.file, self._given = file, given
        self._delimiter, self._first_line = _delimiter(file, given.get("delimiter"), has_labels)
        head = list(islice(self._all_rows(), _HEAD_ROWS))
        if not head:
            raise DataError(f"{file.path} is empty. It needs a row for each text.")
        self._titles = 0 if given.get("header") is False else _title_rows(head)
        head = head[self._titles :]
        self.has_header = self._is_header(head, saved) if given.get("header") is None else given["header"]
        self.names, self._head = head[0].cells if self.has_header else [], head[self.has_header :]
        self._width = len(self.names) or Counter(len(row.cells) for row in head).most_common(1)[0][0]
        self.group, self.label = (self._chosen(name, saved) for name in ("group_column", "label_column"))
        ignored = [self._position("ignore_columns", each) for each in given.get("ignore_columns") or ()]
        self.text = [self._position("text_column", each) for each in given.get("text_column") or ()]
        free = [at for at in range(self._width) if at not in (*ignored, *self.text, self.group, self.label)]
        if self.label is None and len(named := self._named(free, _LABEL_NAMES)) == 1:
            free.remove(label := named[0])
            self.label = label
        if not self.text:
            known = self._named(free, {column_key(str(each)) for each in saved.get("text_column") or ()})
            self.text = known or self._find_texts(free, has_labels)
        if self.label is None and has_labels and len(self.text) == 1:
            self.label = self._find_label([at for at in free if at not in self.text])
        if len(self.text) > 2 or (len(self.text) == 2 and self.label is not None):
            raise DataError(
                f"{file.path} has texts in {listed([self.shown(at) for at in self.text])}. Choose one with "
                "`text_column`. Pairs need two, no labels, and only rows whose texts belong together."
            )
        self.label = self.label if has_labels else None

    def shown(self, at: int) -> str:
        return self.names[at] if self.names else f"column {at}"

    def rows(self) -> Iterator[Row]:
        return islice(self._all_rows(), self._titles + self.has_header, None)

    def fault(self, row: Row) -> str:
        """Says what is wrong with a row, if anything."""
        if len(row.cells) > self._width:
            return f"it has {len(row.cells)} cells in {self._width} columns. Put its text in double quotes."
        if self._delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row.cells):
            return "a quote runs on into the next rows. Close or remove it."
        if not all(map(row.cell, self.text)):
            return "its text is empty. Fill it in, or remove the row."
        problem = "" if self.label is None else check_label(row.cell(self.label), ".")
        return problem and f"its label {problem}"

    def _all_rows(self) -> Iterator[Row]:
        if self._delimiter:
            blocks = self.file.blocks(self._delimiter, self._first_line)
            yield from chain.from_iterable(block.rows for block in blocks)
            return
        with self.file.lines() as lines:
            yield from (Row(lines.count, [line.strip()]) for line in lines if line.strip())

    def _is_header(self, head: Sequence[Row], saved: Mapping[str, Any]) -> bool:
        first, known = head[0].cells, set(_TEXT_NAMES | _LABEL_NAMES)
        for each in (self._given, saved):
            names = (each.get("label_column"), *(each.get("text_column") or ()))
            known.update(column_key(name) for name in names if isinstance(name, str))
        if self.file.has_records:
            return True
        if any(cell == row.cell(at) for at, cell in enumerate(first) if cell for row in head[1:]):
            return False  # A label that recurs.
        are_names = len(first) > 1 and all(len(cell.split()) <= 2 and not is_number(cell) for cell in first)
        return are_names or not known.isdisjoint(map(column_key, first))

    def _named(self, among: Sequence[int], keys: set[str]) -> list[int]:
        return [at for at in among if self.names and column_key(self.names[at]) in keys]

    def _position(self, option: str, wanted: str | int) -> int:
        if found := self._named(range(self._width), {column_key(str(wanted))}):
            return found[0]
        if isinstance(wanted, int) and -self._width <= wanted < self._width:
            return wanted % self._width
        raise DataError(f"{self.file.path} has no column {wanted!r}. Give `{option}` {self._choices()}.")

    def _chosen(self, option: str, saved: Mapping[str, Any]) -> int | None:
        if self._given.get(option) is not None:
            return self._position(option, self._given[option])
        keys = {column_key(str(saved[option]))} if option in saved else set()
        return next(iter(self._named(range(self._width), keys)), None)

    def _choices(self) -> str:
        return f"one of {listed(self.names)}" if self.names else f"a position from 0 to {self._width - 1}"

    def _cells(self, at: int) -> list[str]:
        return [row.cell(at) for row in self._head if row.cell(at)]

    def _find_texts(self, free: Sequence[int], has_labels: bool) -> list[int]:
        words = [at for at in free if not all(map(is_number, self._cells(at)))]
        prose = [at for at in words if np.mean([len(x.split()) for x in self._cells(at)]) >= _PROSE_WORDS]
        named = self._named(free, _TEXT_NAMES)
        may_be_pairs = has_labels and self.label is None and len(prose) == 2
        if len(named) == 1 and not may_be_pairs:
            return named
        # Chinese has no spaces, but its texts do not repeat as labels do.
        return prose or [at for at in words if len(words) == 1 or not self._repeats(at)]

    def _repeats(self, at: int) -> bool:
        return 0 < len(set(self._cells(at))) <= 0.8 * len(self._cells(at))

    def _find_label(self, free: list[int]) -> int:
        found = free if len(free) == 1 else [at for at in free if self._repeats(at)]
        if len(found) != 1:
            raise DataError(
                f"cannot tell which column of {self.file.path} has the labels. "
                + (f"Give `label_column` {self._choices()}." if free else "Add one beside the texts.")
            )
        return found[0]


def _title_rows(head: Sequence[Row]) -> int:
    """Counts the rows above a header that names both the texts and the labels."""
    keys = ({column_key(cell) for cell in row.cells} for row in head[:_MOST_TITLES])
    return next((at for at, each in enumerate(keys) if each & _TEXT_NAMES and each & _LABEL_NAMES), 0)


def _delimiter(file: TextFile, given: str | None, has_labels: bool) -> tuple[str, int]:
    """Returns the delimiter, which is empty if each line is one text, and the first line of the table."""
    if file.form:
        return ",", file.first_line
    head = file.head()[:_HEAD_ROWS]
    declared = dialect.declared_delimiter(head[0]) if head else None
    if chosen := (declared if given is None else dialect.chosen_delimiter(given)):
        return chosen, 2 if declared else 1

    def regular_rows(delimiter: str) -> int:
        widths: list[int] = []
        with suppress(csv.Error):
            widths = [len(row) for row in csv.reader(head, delimiter=delimiter) if row]
        width, rows = Counter(widths or [0]).most_common(1)[0]
        return rows if width > 1 else 0

    best = max("\t;|,", key=regular_rows)
    if not has_labels and ".csv" not in file.name.lower() and not regular_rows("\t"):
        return "", 1
    return best if regular_rows(best) else ",", 1


class TextTable:
    """A table's samples. Each text of a pair is one, and pairs that share a text share their label."""

    def __init__(self, columns: Columns, skips_bad: bool, classes: Sequence[str]) -> None:
        self.columns, self.texts, self.is_paired = columns, Texts(), len(columns.text) == 2
        self._faults, self._bad = list[str](), 0
        file, lines, groups = columns.file, Spool(np.int64), Spool(np.int64)
        self._labels = LabelColumn(file, repr(columns.shown(columns.label or 0)), ".", classes)
        rows = self._good_rows(skips_bad)
        while piece := list(islice(rows, _PIECE_ROWS)):
            self.texts.extend([row.cell(at) for row in piece for at in columns.text])
            lines.append([row.line for row in piece for _ in columns.text])
            if columns.group is not None:
                groups.append([_hash(row.cell(columns.group)) for row in piece for _ in columns.text])
            if columns.label is not None:
                self._labels.add([row.cell(columns.label) for row in piece], [row.line for row in piece])
        self.lines, self.groups = lines.array(), None if columns.group is None else groups.array()
        if self._bad:
            total = self._bad + len(self.lines) // len(columns.text)
            require_few_bad(self._bad, total, f"rows of {file.path}", self._faults[0])
        if not len(self.lines):
            raise DataError(f"{file.path} has no rows of data. It needs a row for each text.")

    @property
    def skipped(self) -> list[str]:
        return [f"Skipped {self._bad:,} bad row(s):", *(f"  {x}" for x in self._faults)] if self._bad else []

    def place(self, row: int) -> str:
        return self.columns.file.place(int(self.lines[row]))

    def labels(self) -> list[Labels]:
        columns = self.columns
        if self.is_paired:
            raise DataError(
                f"{columns.file.path} seems to hold pairs of texts, which are for `task='embed'`. "
                "If a column has labels, name it with `label_column`."
            )
        if columns.label is None:
            return []
        return [column_labels(columns.file.name, self._labels.finish(None), self.place)]

    def pair_keys(self) -> Array:
        """Gives each text a number that all texts have which pairs link to it."""
        hashes = [_hash(self.texts[row]) for row in range(len(self.texts))]
        distinct, codes = np.unique(hashes, return_inverse=True)
        return np.asarray(distinct[components(len(distinct), codes.reshape(-1, 2).T)[codes]])

    def _good_rows(self, skips_bad: bool) -> Iterator[Row]:
        for row in self.columns.rows():
            if not (fault := self.columns.fault(row)):
                yield row
                continue
            fault = f"{self.columns.file.place(row.line)}: {fault}"
            if not skips_bad:
                raise DataError(f"{fault} {SKIP_ADVICE}")
            self._faults, self._bad = [*self._faults, fault][:_LISTED_FAULTS], self._bad + 1


def _hash(text: str) -> int:
    from hashlib import blake2b

    return int.from_bytes(blake2b(folded(text).encode(errors="replace"), digest_size=7).digest())
