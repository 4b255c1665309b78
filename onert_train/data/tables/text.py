"""Turns a file into blocks of lines, and lines into rows of cells that know where they came from."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, NamedTuple, TextIO

from onert_train.data.files import gunzipped, limit_inflation
from onert_train.files.failures import reading
from onert_train.ir.errors import DataError, FileError, OptionError
from onert_train.ir.progress import tracked

_BLOCK_CHARACTERS = 1 << 17
# Where one line fills a block, the head needs some more to reach the data.
_LONG_LINES = 16
_MAX_COLUMNS = 1 << 20
# Files that were joined end to end keep their byte order marks, and fixed-width exports pad with NUL.
_INVISIBLE = "\ufeff\u200b\0\x1a"
MAX_ROW_CHARACTERS = 1 << 24  # Four times a 224 x 224 colour image as numpy.savetxt writes it.
_UNDECODED = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    line: int
    cells: list[str]  # Without surrounding spaces, or empty cells at the end.

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Block(NamedTuple):
    first_line: int
    lines: list[str]
    rows: Iterator[Row]  # Parsed only on demand. The last may run on past `lines`, inside quotes.


@dataclass(frozen=True)
class TextFile:
    path: Path | str  # For messages.
    encoding: str
    open: Callable[[], IO[bytes]]
    form: str = ""  # What this CSV text was made from, such as "Parquet".
    has_records: bool = False  # Line 0 is the header, and every other line is data.
    decimal: str | None = None  # If it is known.

    @classmethod
    def at(cls, path: Path, encoding: str | None) -> TextFile:
        """Opens a file. `encoding` applies only if it has no byte order mark and is not UTF-16 or UTF-32."""
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise OptionError(
                f"`encoding` {encoding} is not a text encoding. Try utf-8, utf-16, cp1252 or shift_jis."
            ) from None
        if path.exists() and not path.is_file():
            raise FileError(f"{path} is not a regular file. Name a CSV or TSV file.")
        with reading(path), path.open("rb") as file:
            stream = gunzipped(file)
            found = json.detect_encoding(stream.read(4))
            # Reading to gzip's checksum keeps damage from being blamed on a cell. The declared size may lie.
            while stream is not file and stream.read(_BLOCK_CHARACTERS):
                limit_inflation(path, stream.tell(), "gunzip")
        return cls(path, encoding if encoding and found == "utf-8" else found, lambda: path.open("rb"))

    @property
    def name(self) -> str:
        return Path(self.path).name

    @property
    def first_line(self) -> int:
        return 0 if self.has_records else 1

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.place(line)}: {problem}")

    def place(self, line: int) -> str:
        return f"{self.path}, {'row' if self.form else 'line'} {line}"

    def head(self) -> list[str]:
        with self.lines() as stream:
            return stream.block(_BLOCK_CHARACTERS) + list(islice(stream, _LONG_LINES))

    def blocks(self, delimiter: str, first_line: int) -> Iterator[Block]:
        with self.lines() as stream:
            for _ in islice(stream, first_line - self.first_line):
                pass

            def overrun() -> Iterator[str]:
                start, characters = stream.count, 0
                with reading(self.path):
                    for line in stream:
                        stream.check(characters := characters + len(line), start)
                        yield line

            pieces = iter(lambda: stream.block(_BLOCK_CHARACTERS), list[str]())
            for lines in tracked(pieces, "reading the table", None, len):
                first_line = stream.count - len(lines) + 1
                rows = self.rows(chain(lines, overrun()), delimiter, first_line, stream.count + 1)
                yield Block(first_line, lines, rows)

    def rows(self, lines: Iterable[str], delimiter: str, line: int, end_line: int) -> Iterator[Row]:
        """Yields the rows that start before `end_line` and are not empty."""
        source = iter(lines)
        while line < end_line:
            first = next(source)
            if "\ufeff" in first:
                first = first.lstrip("\ufeff")
            # A quote in a comment must not swallow the lines below it.
            text = chain([first], () if first.startswith("#") and first.count('"') % 2 else source)
            # csv accepts a quote that is never closed, so a last empty line shows whether it ran off the end.
            ending = iter([""])
            reader = csv.reader(chain(text, ending), delimiter=delimiter, skipinitialspace=True)
            try:
                cells = next(reader)
            except csv.Error:
                raise self.error(
                    line, "a cell is too long. Close its quote, or name the separator with `delimiter`."
                ) from None
            if len(cells) > _MAX_COLUMNS:
                raise self.error(
                    line, f"the row has more than {_MAX_COLUMNS:,} cells. Save such samples in an .npz."
                )
            cells = [cell.strip().strip(_INVISIBLE) for cell in cells]
            ran_off = next(ending, None) is None
            if ran_off and not first.startswith("#"):
                raise self.error(line, "a quote is opened and never closed. Close or remove it.")
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line += reader.line_num - ran_off

    @contextmanager
    def lines(self) -> Iterator[Lines]:
        with reading(self.path), self.open() as file:
            text = io.TextIOWrapper(gunzipped(file), self.encoding, "surrogateescape")
            with text:
                yield Lines(text, self.path, self.first_line)


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")


class EncodingError(FileError):
    """The text is in another encoding."""


class Lines:
    def __init__(self, stream: TextIO, path: Path | str, first_line: int) -> None:
        self._stream, self._path = stream, path
        self.count = first_line - 1  # The last line that was read.

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(MAX_ROW_CHARACTERS + 1):
            self._check_decoded(line)
            self.count += 1
            self.check(len(line), self.count)
            yield line

    def block(self, characters: int) -> list[str]:
        """Reads whole lines, of a little more than this length together."""
        text = self._stream.read(characters) + self._stream.readline(MAX_ROW_CHARACTERS + 1)
        self._check_decoded(text)
        lines = io.StringIO(text).readlines()
        self.count += len(lines)
        self.check(len(lines[-1]) if lines else 0, self.count)
        return lines

    def _check_decoded(self, text: str) -> None:
        if not text.isascii() and (match := _UNDECODED.search(text)):
            line = self.count + 1 + text.count("\n", 0, match.start())
            raise EncodingError(
                f"{self._path}, line {line}: the text is not {self._stream.encoding}. Save it as a UTF-8 CSV, "
                "or name its encoding, as in `encoding='cp1252'` for Excel in western languages."
            )

    def check(self, characters: int, line: int) -> None:
        if characters > MAX_ROW_CHARACTERS:
            raise FileError(
                f"{self._path}, line {line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} "
                "characters. Give each sample a line of its own, or save the samples in an .npz."
            )
