"""Reads lines in bounded memory, however the file is made."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from onert_train.ir.errors import FileError

MAX_ROW_CHARACTERS = 1 << 24  # Four times a 224 x 224 colour picture as numpy.savetxt writes it.
_UNDECODED = re.compile("[\udc80-\udcff]")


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
        """Whole lines, of a little more than this length together."""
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
                "or name its encoding, as in --encoding cp1252 for Excel in western languages."
            )

    def check(self, characters: int, line: int) -> None:
        if characters > MAX_ROW_CHARACTERS:
            raise FileError(
                f"{self._path}, line {line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} "
                "characters. Give each sample a line of its own, or save the samples in an .npz."
            )
