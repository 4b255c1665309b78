"""Turns a file into blocks of lines, and lines into rows of cells that know where they came from."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from onert_train.data.tables.lines import Lines
from onert_train.ir.errors import DataError, FileError, OptionError

_BLOCK_CHARACTERS = 1 << 17
# Where one line fills a block, the head needs some more to reach the data.
_LONG_LINES = 16
_MAX_COLUMNS = 1 << 20
# Tables of numbers shrink some 2 to 100 times, and gzip can reach 1,000.
_MAX_INFLATION = 500
_ANY_INFLATION_BYTES = 1 << 22
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_OTHER_FILES = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or an archive, not text. Save or unpack it as CSV",
    (b"\x93NUMPY",): "a NumPy array, not text. Rename it to end in .npy",
    (b"version https://git-lfs",): "a Git LFS pointer, which `git lfs pull` replaces with the data",
}
# Files that were joined end to end keep their byte order marks, and fixed-width exports pad with NUL.
_INVISIBLE = "\ufeff\u200b\0\x1a"


def is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt"))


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
    path: Path
    encoding: str
    is_compressed: bool

    @classmethod
    def at(cls, path: Path, encoding: str | None) -> TextFile:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise OptionError(
                f"--encoding {encoding} is not a text encoding. Try utf-8, utf-16, cp1252 or shift_jis."
            ) from None
        with _reading(path):
            if path.exists() and not path.is_file():
                raise FileError(f"{path} is not a regular file. Name a CSV or TSV file.")
            with path.open("rb") as file:
                is_compressed = file.read(2) == b"\x1f\x8b"
            with gzip.open(path) if is_compressed else path.open("rb") as stream:
                head = stream.read(64)
            if is_compressed:
                _check_gzip(path)
        for magics, what in _OTHER_FILES.items():
            if head.startswith(magics):
                raise FileError(f"{path} is {what}.")
        marked = next((name for name, marks in _BYTE_ORDER_MARKS.items() if head.startswith(marks)), None)
        if not (marked or encoding) and head.count(0) > len(head) // 3:
            raise FileError(f"{path} is not UTF-8 text. If it is UTF-16, add --encoding utf-16-le.")
        return cls(path, marked or encoding or "utf-8", is_compressed)

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {problem}")

    def head(self) -> list[str]:
        with self._lines() as stream:
            return stream.block(_BLOCK_CHARACTERS) + list(islice(stream, _LONG_LINES))

    def blocks(self, delimiter: str, first_line: int = 1) -> Iterator[Block]:
        with self._lines() as stream:
            for _ in islice(stream, first_line - 1):
                pass

            def overrun() -> Iterator[str]:
                start, characters = stream.count, 0
                with self._decoding():
                    for line in stream:
                        stream.check(characters := characters + len(line), start)
                        yield line

            while lines := stream.block(_BLOCK_CHARACTERS):
                first_line = stream.count - len(lines) + 1
                rows = self.rows(chain(lines, overrun()), delimiter, first_line, stream.count + 1)
                yield Block(first_line, lines, rows)

    def rows(self, lines: Iterable[str], delimiter: str, line: int, end_line: int) -> Iterator[Row]:
        """The rows that start before `end_line` and are not empty."""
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
                    line, "a cell is too long. Close its quote, or name the separator with --delimiter."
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
    def _open(self, errors: str) -> Iterator[Lines]:
        stream = gzip.GzipFile(self.path) if self.is_compressed else self.path.open("rb")
        with io.TextIOWrapper(stream, self.encoding, errors) as text:
            yield Lines(text, self.path)

    @contextmanager
    def _lines(self) -> Iterator[Lines]:
        with self._decoding(), self._open("strict") as stream:
            yield stream

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        with _reading(self.path):
            try:
                yield
            except UnicodeError:
                raise FileError(
                    f"{self.path}, line {self._undecodable_line()}: the text is not {self.encoding}. Save it as "
                    "UTF-8, or name its encoding, as in --encoding cp1252 for Excel in western languages."
                ) from None

    def _undecodable_line(self) -> int:
        try:
            with self._open("replace") as stream:
                return next((at for at, line in enumerate(stream, 1) if "\ufffd" in line), 1)
        except UnicodeError:  # UTF-16 without its byte order mark.
            return 1


def _check_gzip(path: Path) -> None:
    """Reads to the checksum at the end, so that damage is not blamed on a cell. The declared size may lie."""
    most = max(_MAX_INFLATION * path.stat().st_size, _ANY_INFLATION_BYTES)
    with gzip.open(path) as stream:
        while stream.read(_BLOCK_CHARACTERS):
            if stream.tell() > most:
                raise FileError(
                    f"{path} unpacks to more than {_MAX_INFLATION} times its size. "
                    "If it really is a table, unpack it first with gunzip."
                )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        if isinstance(error, OSError) and error.strerror:
            raise FileError(f"cannot read {path}: {error.strerror}") from None
        raise FileError(f"{path} is damaged or cut short ({error}). Copy or save it again.") from None


def quoted(cell: str) -> str:
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")
