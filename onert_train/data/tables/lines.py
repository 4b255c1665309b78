"""Reads lines in bounded memory, however the file is made."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from onert_train.ir.errors import FileError

MAX_ROW_CHARACTERS = 1 << 24  # Four times a 224 x 224 colour picture as numpy.savetxt writes it.


class Lines:
    def __init__(self, stream: TextIO, path: Path) -> None:
        self._stream, self._path = stream, path
        self.count = 0  # Read so far.

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(MAX_ROW_CHARACTERS + 1):
            self.count += 1
            self.check(len(line), self.count)
            yield line

    def block(self, characters: int) -> list[str]:
        """Whole lines, of a little more than this length together."""
        text = self._stream.read(characters) + self._stream.readline(MAX_ROW_CHARACTERS + 1)
        lines = io.StringIO(text).readlines()
        self.count += len(lines)
        self.check(len(lines[-1]) if lines else 0, self.count)
        return lines

    def check(self, characters: int, line: int) -> None:
        if characters > MAX_ROW_CHARACTERS:
            raise FileError(
                f"{self._path}, line {line}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} "
                "characters. Give each sample a line of its own, or save the samples in an .npz."
            )
