"""Reads the labels of images or sounds from a table that names their files."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.folders.listing import Folder, Medium, split_of
from onert_train.data.naming import folded
from onert_train.data.tables import dialect, is_table
from onert_train.data.tables.formats import open_table
from onert_train.data.tables.label_files import MARKS, LabelFile
from onert_train.data.tables.reader import Dialect
from onert_train.data.tables.text import Row
from onert_train.ir import Array
from onert_train.ir.errors import DataError, Error, OptionError

_LABEL_NAME = re.compile(r"(?:label|class|category|target)(?:[ _]?names?|s|es)?|y")
_TABLE_NAME = re.compile(r"label|annot|class|truth|meta", re.IGNORECASE)
_ROWS_TRIED, _COLUMNS_TRIED = 1000, 64
_FOLDERS_COMPARED = 3


class Labelled(NamedTuple):
    """Files, each with its label."""

    paths: list[str]
    labels: Labels
    faults: Sequence[str] = ()  # What `skip_bad=True` may leave out.
    groups: Array | None = None


class Index:
    """Finds a file by the end of its path: in any case, with or without its suffix and leading zeros."""

    def __init__(self, folders: Mapping[str, Sequence[Folder]]) -> None:
        self.medium = next(folder.medium for each in folders.values() for folder in each)
        self.splits = {
            path: split for split, each in folders.items() for folder in each for path in folder.all_samples()
        }
        self._paths: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in self.splits:
            for key in _keys(path, self.medium):
                self._paths[key].append(path)

    def find(self, cell: str, split: str) -> tuple[int, list[str]]:
        """Returns how closely the best files match, and those. The ones in `split` go first."""
        key = next((key for key in _keys(cell, self.medium) if key in self._paths), ())
        paths = self._paths.get(key, [])
        paths = [path for path in paths if self.splits[path] == split] or paths
        return len(key), [path for path in paths if path.endswith(os.sep + cell)] or paths


def _keys(path: str, medium: Medium) -> list[tuple[str, ...]]:
    """Lists the ends of a path, the most exact first."""
    *folders, name = re.split(r"[\\/]+", unicodedata.normalize("NFC", path).casefold())
    stem = name.rpartition(".")[0] if medium.is_sample(name) else name
    names = dict.fromkeys((name, stem, stem.lstrip("0") or "0" if stem.isdecimal() else stem))
    starts = range(max(len(folders) - _FOLDERS_COMPARED, 0), len(folders) + 1)
    return [(*folders[start:], each) for start in starts for each in names]


def is_telling(path: Path) -> bool:
    """Tells whether a table is named as one of labels."""
    return bool(_TABLE_NAME.search(path.name) or split_of(path.name))


def find_tables(given: Folder, folders: Sequence[Folder]) -> list[Path]:
    """Lists the tables that may label these folders: any in `given`, and those beside it with a telling name."""
    inner = {folder.path for folder in folders}
    # A table among the files or above them counts, and so does one in a folder such as `annotations`.
    inside = [
        each.path / name
        for each in given.walk()
        if not each.samples or each.path in inner or any(path.is_relative_to(each.path) for path in inner)
        for name in each.strays
        # Detection sets have a .txt for each image.
        if not name.lower().endswith(".txt") or is_telling(Path(name))
    ]
    own, beside = Path(os.path.abspath(given.path)), []  # noqa: PTH100 (a link's name is the user's choice)
    own_split = split_of(own.name)
    with suppress(OSError):
        for path in sorted(own.parent.iterdir()):
            if split := split_of(path.name):
                is_ours = split.split == (own_split.split if own_split else "train")
            else:
                is_ours = is_telling(path) or folded(own.name) in folded(path.name)
            beside += [path] if is_ours else []
    # A competition's sample submission has made-up labels, and predictions are no better.
    return [
        path
        for path in (*inside, *beside)
        if is_table(path)
        and path.is_file()
        and not re.search(r"^\.|submission|predict", path.name, re.IGNORECASE)
    ]


class LabelTable(LabelFile):
    """A table in which one column names files."""

    def __init__(self, path: Path, index: Index, reading: Mapping[str, Any]) -> None:
        self.path, self._index, self._reading = path, index, reading
        self._noun, self._is_sample = index.medium.noun, index.medium.is_sample
        named = split_of(path.name) or split_of(path.parent.name)
        self.split = named.split if named else "train"
        file = open_table(path, reading.get("encoding"))
        delimiter = reading.get("delimiter") or self._delimiter(file.head()[:_ROWS_TRIED])
        super().__init__(file, Dialect(decimal=reading.get("decimal"), delimiter=delimiter))
        tried = self.rows[:: len(self.rows) // _ROWS_TRIED + 1]
        self._scores = [self._score([row.cell(at) for row in tried]) for at in range(self.width)]

    @property
    def names_samples(self) -> bool:
        return len(self._scores) > 1 and max(self._scores)[0] > 0

    def _find(self, cell: str) -> tuple[int, list[str]]:
        return self._index.find(cell, self.split)

    def _delimiter(self, head: list[str]) -> str | None:
        """Finds the one that sets the most file names apart, as the table may have no numbers to go by."""

        def matches(delimiter: str) -> int:
            rows = (line.split(delimiter, _COLUMNS_TRIED) for line in head if delimiter in line)
            return sum(any(self._find(cell.strip(' "\n'))[1] for cell in row) for row in rows)

        return (
            max(dialect.DELIMITERS, key=matches) if head and not dialect.declared_delimiter(head[0]) else None
        )

    def _score(self, cells: list[str]) -> tuple[int, int]:
        """Scores a column as one of file names. A suffix tells those from row numbers."""
        found = [cell for cell in set(cells) if self._find(cell)[1]]
        return len(found) + sum(map(self._is_sample, cells)) * bool(found), len(found)

    def read(self) -> dict[str, Labelled]:
        """Returns the files of each split."""
        if not self.names_samples:
            example = Path(next(iter(self._index.splits))).name
            raise DataError(
                f"{self.path} has no column that names the {self._noun}s, with their labels in another. "
                f"Give it a row for each {self._noun}, as in: {example},cat"
            )
        self._take_header(self._scores.index(max(self._scores)))
        ignored = [self.column(each) for each in self._reading.get("ignore_columns") or ()]
        group, label = (self.column(self._reading.get(name)) for name in ("group_column", "label_column"))
        free = [at for at in range(len(self._scores)) if at not in (*ignored, label)]
        file = self._file_column(free)
        split = next((at for at in free if at != file and self._names_splits(at)), None)
        others = [at for at in free if at not in (file, group, split) and (not self.header or self.name(at))]
        columns = self._label_columns(others) if label is None else [label]
        kept: dict[str, list[tuple[str, Row, str]]] = defaultdict(list)
        faults: dict[str, list[str]] = defaultdict(list)
        matched, missing = self._match(file, split, columns)
        for row in missing:
            fault = f"{self.file.place(row.line)}: there is no {self._noun} {row.cell(file)!r}"
            faults[self._split(row, split) or self.split].append(fault)
        for path, (row, text) in matched.items():
            part = self._split(row, split) or self._index.splits[path]
            if text:
                kept[part].append((path, row, text))
            else:
                faults[part].append(f"{self.file.place(row.line)}: {row.cell(file)!r} has no label")
        if not kept:
            raise DataError(
                f"no row of {self.path} has a label in column {self.shown(columns)}. Fill them in."
            )
        strays = [
            fault for part in faults.keys() - kept.keys() if part == self.split for fault in faults[part]
        ]
        return {
            part: self._labelled(items, columns, group, [*faults[part], *strays])
            for part, items in kept.items()
        }

    def _take_header(self, file: int) -> None:
        """Drops titles and comments. A header is above the first file, and its words do not come again below."""
        rows = self.rows
        start = next(
            at
            for at, row in enumerate(rows)
            if self._find(row.cell(file))[1] or self._is_sample(row.cell(file))
        )
        above = [at for at in range(start) if len(rows[at].cells) > 1]

        def is_header(row: Row) -> bool:
            words = [(at, cell) for at, cell in enumerate(row.cells) if cell and not cell.isdecimal()]
            is_repeated = any(below.cell(at) == word for at, word in words for below in rows[start:])
            return not is_repeated and not re.search(r"\d", row.cell(file))

        def likeness(at: int) -> tuple[bool, bool, int]:
            """Ranks a header above a title before it and a row of units after it."""
            has_label = any(_LABEL_NAME.fullmatch(folded(cell)) for cell in rows[at].cells)
            return has_label, rows[at].cell(file).lstrip("# ")[:1].isalpha(), at

        headers = [at for at in above if is_header(rows[at])]
        if (has_header := self._reading.get("header")) is not None:
            headers = (headers or above[:1] or [0]) if has_header else []
        self.header = rows[max(headers, key=likeness)].cells if headers else []
        rows = rows[headers[-1] + 1 if headers else min(above, default=start) :]
        self.rows = [row for row in rows if row.cells != self.header and not row.cells[0].startswith("# ")]

    def _file_column(self, free: list[int]) -> int:
        best = max((self._scores[at] for at in free), default=(0, 0))
        rivals = [at for at in free if self._scores[at] == best]
        rivals = [at for at in rivals if self.name(at)] or rivals
        if not best[0]:
            raise OptionError(
                f"the column that names the {self._noun}s in {self.path} can be neither label nor ignored."
            )
        for row in self.rows if len(rivals) > 1 else ():
            if len({tuple(self._find(row.cell(at))[1]) for at in rivals}) > 1:
                raise DataError(
                    f"in {self.path}, any of the columns {self.shown(rivals)} could name the {self._noun}s. "
                    "Leave the others out with `ignore_columns`."
                )
        return rivals[0]

    def _names_splits(self, column: int) -> bool:
        meanings = [split_of(cell) for cell in {row.cell(column) for row in self.rows}]
        return all(meanings) and len({each for each in meanings if each and not each.family}) > 1

    def _split(self, row: Row, column: int | None) -> str:
        return meaning.split if column is not None and (meaning := split_of(row.cell(column))) else ""

    def _label_columns(self, others: list[int]) -> list[int]:
        """Returns the one column of labels, or the columns of a one-hot label."""
        named = [at for at in others if _LABEL_NAME.fullmatch(folded(self.name(at)))]
        if len(others) == 1 or len(named) == 1:
            return named or others
        if self.header and others and not np.isnan(self.marks(others)).any():
            return others
        raise DataError(
            f"cannot tell which column of {self.path} has the labels: {self.shown(others) or 'none is left'}. "
            f"Name it, as in `labels='{self.path}'` with `label_column='NAME'`."
        )

    def _label(self, row: Row, columns: list[int]) -> str:
        if len(columns) == 1:
            return row.cell(columns[0])
        marked = [at for at in columns if MARKS.get(row.cell(at).lower())]
        if len(marked) > 1:
            raise DataError(
                f"{self.file.place(row.line)} marks several classes, {self.shown(marked)}. "
                f"Give each {self._noun} one, or choose a column with `label_column`."
            )
        return "".join(map(self.name, marked))

    def _match(
        self, file: int, split: int | None, columns: list[int]
    ) -> tuple[dict[str, tuple[Row, str]], list[Row]]:
        """Returns each file's row and label, and the rows that have no file."""
        found = [
            (row, *self._index.find(row.cell(file), self._split(row, split) or self.split))
            for row in self.rows
        ]
        closest: dict[str, int] = defaultdict(int)
        for row, closeness, paths in found:
            if len(paths) > 1:
                raise DataError(
                    f"{self.file.place(row.line)}: {row.cell(file)!r} could be {paths[0]} or {paths[1]}. "
                    "Write the file's folder and suffix too."
                )
            for path in paths:
                closest[path] = max(closest[path], closeness)
        matched: dict[str, tuple[Row, str]] = {}
        missing = []
        for row, closeness, paths in found:
            # `test/1.jpg` is not the file that another row calls `train/1.jpg`.
            if not paths or closeness < closest[paths[0]]:
                missing.append(row)
                continue
            first, label = matched.setdefault(paths[0], (row, text := self._label(row, columns)))
            if folded(label) != folded(text):
                raise DataError(
                    f"{self.path} gives {row.cell(file)!r} the label {label!r} on line {first.line}, "
                    f"and {text!r} on line {row.line}. Give each {self._noun} one."
                )
        return {path: matched[path] for path in self._index.splits if path in matched}, missing

    def _labelled(
        self, items: list[tuple[str, Row, str]], columns: list[int], group: int | None, faults: list[str]
    ) -> Labelled:
        paths, rows, texts = zip(*items, strict=True)
        groups = None
        if group is not None:
            groups = np.unique([folded(row.cell(group)) for row in rows], return_inverse=True)[1]
        return Labelled(list(paths), self.labels(rows, columns, texts), faults, groups)


def labels_found(tables: Sequence[Path], index: Index, reading: Mapping[str, Any]) -> dict[str, Labelled]:
    """Reads those of the tables that name the files. Each split must have its labels in just one."""
    found: dict[str, Labelled] = {}
    failures = []
    for path in tables:
        split = "train"
        try:
            table = LabelTable(path, index, reading)
            split = table.split
            # `test.csv` counts from 0 as well, and its numbers are not those of the training files.
            is_relevant = (
                split == "train" or split in index.splits.values() or len(set(index.splits.values())) == 1
            )
            parts = table.read() if table.names_samples and is_relevant else {}
        except Error as error:
            # A test table often has no labels. A traceback would hold this frame, in a cycle.
            failures += [error.with_traceback(None)] if split == "train" else []
            continue
        for part, labelled in parts.items():
            if part == "train" and split != "train":  # One folder of images, and a table for each split.
                part = split
            for other, earlier in found.items():
                if other == part or not set(earlier.paths).isdisjoint(labelled.paths):
                    raise DataError(
                        f"both {earlier.labels.origin} and {path} name the same {index.medium.noun}s. "
                        "Choose one with `labels`."
                    )
            found[part] = labelled
    if failures and "train" not in found:
        raise failures[0]
    return found
