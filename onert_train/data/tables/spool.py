"""An array that grows at its end, and moves to a temporary file once it is large."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onert_train.data.room import require_room
from onert_train.ir import Array
from onert_train.ir.errors import FileError

_MEMORY_BYTES = 1 << 21
_CHUNK_BYTES = 1 << 18


class Spool:
    """Writes rather than maps, so that no page is resident until it is read, and a full disk is an error."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 (see close)
        self._checked = _MEMORY_BYTES  # The size that the disk is known to have room for.

    def append(self, values: ArrayLike) -> None:
        data = np.asarray(values, self._dtype).tobytes()
        with _storing():
            # A table does not declare its size, so the room is checked as it grows.
            if (written := self._file.tell()) + len(data) > self._checked:
                self._checked = written + len(data) + _MEMORY_BYTES
                require_room(self._checked, "the table, so far,", written)
            self._file.write(data)

    def chunks(self) -> Iterator[Array]:
        with _storing():
            self._file.seek(0)
            while chunk := self._file.read(_CHUNK_BYTES):
                yield np.frombuffer(chunk, self._dtype)

    def array(self) -> Array:
        """All the values, read-only. They outlive `close`."""
        with _storing():
            size = self._file.seek(0, 2)
            self._file.seek(0)
            if size <= _MEMORY_BYTES:
                return np.frombuffer(self._file.read(), self._dtype)
            self._file.flush()
            return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), self._dtype)

    def close(self) -> None:
        with suppress(OSError):  # After a full disk, flushing fails again.
            self._file.close()


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(
            f"cannot keep the table's numbers in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}. "
            "Free some space, or set TMPDIR to a folder with room for 4 bytes a number."
        ) from None
