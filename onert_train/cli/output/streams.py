"""Keeps a closed or full stdout or stderr from ending a run."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from onert_train.ir.errors import FileError


class Stream:
    """Drops what cannot be written, unless it is the command's result."""

    def __init__(self, stream: TextIO | None, descriptor: int) -> None:
        self.is_result = False
        self._stream, self._descriptor = stream or io.StringIO(), descriptor
        self._failure = None if stream else OSError(errno.EBADF, "it is closed")
        if stream is None:
            try:
                os.fstat(descriptor)
            except OSError:
                self._silence()  # Or the next file to be opened would get this number, and what C code prints.
        elif isinstance(stream, io.TextIOWrapper):
            # Progress must reach a log file as it happens, and an unencodable name is no error.
            stream.reconfigure(line_buffering=True, errors="backslashreplace")

    def write(self, text: str) -> int:
        self._attempt("write", text)
        if self._failure and self.is_result:
            if isinstance(self._failure, BrokenPipeError):
                raise self._failure
            raise FileError(f"cannot write to the standard output: {self._failure.strerror}")
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, method: str, *arguments: str) -> None:
        try:
            if not self._failure:
                getattr(self._stream, method)(*arguments)
        except OSError as error:
            self._failure = error
            with suppress(OSError):
                self._descriptor = self._stream.fileno()
                self._silence()  # Or Python fails again as it flushes on the way out.

    def _silence(self) -> None:
        if (null := os.open(os.devnull, os.O_WRONLY)) != self._descriptor:
            os.dup2(null, self._descriptor)
            os.close(null)


@contextmanager
def guarded_streams() -> Iterator[Stream]:
    """Guards both streams, and yields stdout."""
    output, errors = Stream(sys.stdout, 1), Stream(sys.stderr, 2)
    with redirect_stdout(cast(TextIO, output)), redirect_stderr(cast(TextIO, errors)):
        yield output
