"""Scratch files: temporary files without a name, for what must not take memory."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Self

import numpy as np

from onert_train.files.pages import ADVISED_BYTES, evict_pages, in_pieces, map_for_reading
from onert_train.ir import Array
from onert_train.ir.errors import FileError

_SHARE_OF_FREE_DISK = 0.9  # The rest is left for checkpoints, which often share that disk.
_PIECE = 2**22
_ON_DISK = "/var/tmp"


def scratch_folder() -> str:
    """Returns the temporary folder. Many systems keep the default one in memory, and have another for large files."""
    import tempfile

    folder = tempfile.gettempdir()
    is_default = folder == "/tmp" and not os.environ.get("TMPDIR")
    return _ON_DISK if is_default and _is_memory(folder) and os.access(_ON_DISK, os.W_OK) else folder


def _is_memory(folder: str) -> bool:
    with suppress(OSError):
        device = Path(folder).stat().st_dev
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].startswith(("tmpfs ", "ramfs ", "devtmpfs ", "rootfs "))
    return False


def require_disk() -> None:
    if _is_memory(folder := scratch_folder()):
        raise FileError(
            f"the step fits `memory_limit` only by paging to a scratch file, but the files in {folder} are "
            "kept in memory too. Set TMPDIR to a folder on a disk, or raise the limit."
        )


def require_room(nbytes: int, what: str, written: int = 0) -> None:
    """Checks that the temporary folder can hold `nbytes`, of which `written` are there already."""
    import shutil

    folder = scratch_folder()
    disk = shutil.disk_usage(folder)
    room = int(_SHARE_OF_FREE_DISK * (disk.free + written))
    if nbytes > room and disk.total:  # Some virtual file systems report no size at all.
        size = f"{nbytes:,}" if nbytes < 1 << 64 else "more than 2**64"
        raise FileError(
            f"{what} needs {size} bytes to unpack, and {folder} has room for {room:,}. "
            "Set TMPDIR to a folder with more room; if the data is not that large, copy or save it again."
        )


class ScratchFile:
    """A file that lasts as long as this object or a mapping of it. Any failure is a FileError that names `what`.

    Room is checked at once for `nbytes`, and again as it grows. Up to `in_memory` bytes never reach the disk.
    """

    def __init__(self, what: str, nbytes: int = 0, in_memory: int = 0) -> None:
        import tempfile

        self.nbytes, self._process = 0, os.getpid()
        self._what, self._checked = what, max(nbytes, in_memory)
        self._in_memory = in_memory if nbytes <= in_memory else 0
        with self._explained():
            if nbytes > in_memory:
                require_room(nbytes, what)
            create = (
                partial(tempfile.SpooledTemporaryFile, in_memory)
                if self._in_memory
                else tempfile.TemporaryFile
            )
            self._file: IO[bytes] = create(dir=scratch_folder())
        self.close = weakref.finalize(self, _close, self._file)

    def allocate(self, nbytes: int) -> None:
        """Grows the file with zeros to at least this size, and takes its room on the disk now."""
        if nbytes > self.nbytes:
            with self._explained():
                os.posix_fallocate(self._file.fileno(), 0, nbytes)
            self.nbytes, self._checked = nbytes, max(nbytes, self._checked)

    def write(self, data: bytes | memoryview, position: int | None = None) -> None:
        """Writes bytes at `position`, or at the end."""
        self.require_own()
        position = self.nbytes if position is None else position
        end = position + memoryview(data).nbytes
        with self._explained():
            if end > self._checked:
                self._checked = end + min(end, _PIECE)
                require_room(self._checked, f"{self._what}, so far,", self.nbytes)
            self._file.seek(position)
            self._file.write(data)
            self._file.flush()
        self.nbytes = max(self.nbytes, end)

    def extend(self, chunks: Iterable[bytes | memoryview]) -> Self:
        """Appends chunks, and evicts those that are mapped, which copying would otherwise make resident."""
        for piece in in_pieces(chunks):
            self.write(piece)
        return self

    def read(self, position: int, nbytes: int) -> bytes:
        with self._explained():
            self._file.seek(position)
            return self._file.read(nbytes)

    def read_into(self, data: memoryview, position: int) -> None:
        self.require_own()
        with self._explained():
            while data:
                if not (count := os.preadv(self._file.fileno(), [data], position)):
                    raise OSError("the file was cut short")
                data, position = data[count:], position + count

    def read_ahead(self, position: int, nbytes: int) -> None:
        """Has the system start to fetch these bytes into its cache, and returns at once."""
        descriptor, end = self.fileno(), position + nbytes
        for start in range(position, end, ADVISED_BYTES):
            os.posix_fadvise(descriptor, start, min(ADVISED_BYTES, end - start), os.POSIX_FADV_WILLNEED)

    def gather(self, indices: Iterable[int], record_bytes: int) -> bytes:
        """Reads and joins some records of a file that is a table of them."""
        records = []
        with self._explained():
            for index in indices:
                self._file.seek(index * record_bytes)
                records.append(self._file.read(record_bytes))
        return b"".join(records)

    def fileno(self) -> int:
        with self._explained():
            return self._file.fileno()

    def mapped(self) -> Array:
        """Returns the content as a read-only uint8 array."""
        if self.nbytes <= self._in_memory:
            return np.frombuffer(self.read(0, self.nbytes), np.uint8)
        with self._explained():
            return np.frombuffer(map_for_reading(self.fileno()), np.uint8)

    def require_own(self) -> None:
        """Refuses a forked child, which has a copy of its parent's memory but the same file."""
        if os.getpid() != self._process and not self._in_memory:
            raise FileError(
                f"the process that this one was forked from keeps {self._what} in a file, which two cannot share. "
                "Make the trainer or session after the fork."
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            import tempfile

            raise FileError(
                f"cannot keep {self._what} in {scratch_folder() if tempfile.tempdir else 'a temporary folder'}: "
                f"{error.strerror or error}. Set TMPDIR to a writable folder with room."
            ) from None


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # After a full disk, flushing fails again.
        file.close()


def mapped_copy(
    chunks: Iterable[bytes | memoryview], what: str, patches: Iterable[tuple[int, bytes | memoryview]] = ()
) -> Array:
    """Joins chunks in a scratch file, writes each patch at its position, and maps the result."""
    file = ScratchFile(what).extend(chunks)
    for position, content in patches:
        file.write(content, position)
        evict_pages([content])
    return file.mapped()


def spilled(
    arrays: Mapping[str, Array] | Iterable[tuple[str, Array]], in_memory: int = 0
) -> dict[str, Array]:
    """Returns read-only copies that take no memory. It reads each array once, so they may be made lazily."""
    file, places = ScratchFile("a copy of the weights", in_memory=in_memory), {}
    for name, x in arrays.items() if isinstance(arrays, Mapping) else arrays:
        places[name] = x.shape, x.dtype, file.nbytes
        file.extend([np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, bytes(8 - x.nbytes % 8)])
    data = file.mapped().data
    return {
        name: np.frombuffer(data, dtype, prod(shape), start).reshape(shape)
        for name, (shape, dtype, start) in places.items()
    }
