"""Maps files, and keeps their content as it was when another program writes one again, as `cp` does.

A small file is copied at once. A large one is leased, which makes Linux hold back any writer until a copy has been
mapped at the same addresses. Where neither is possible, `require_unchanged` tells.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import signal
import stat
import struct
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock, Thread
from typing import BinaryIO

import numpy as np

from onert_train.files.failures import cause
from onert_train.files.pages import map_for_reading, mapping_of
from onert_train.files.scratch import ScratchFile
from onert_train.ir import Array, Graph
from onert_train.ir.errors import FileError

_SMALL = 2**20
_LARGEST_COPY = 2**26  # Of a file that cannot be leased. Copying more would slow the start.
_F_SETOWN_EX, _F_OWNER_TID, _MAP_FIXED = 15, 0, 0x10  # Python does not name these.


class Original:
    """The file behind a mapping that has no copy of its own yet."""

    def __init__(self, file: BinaryIO) -> None:
        self.name, self.descriptor = file.name, os.dup(file.fileno())
        self.stamp = self._stamp()
        self.leased_by: int | None = None  # A forked child shares the lease, but is not told of writers.
        self.is_copied = False

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    @property
    def has_changed(self) -> bool:
        return not self.is_copied and self.leased_by != os.getpid() and self._stamp() != self.stamp

    def lease(self, thread: int) -> None:
        """Asks for SIGURG to that thread when a writer waits. Only the file's owner may, on a local disk."""
        fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(self.descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, thread))
        fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        self.leased_by = os.getpid()

    def release(self) -> bool:
        """Returns whether the lease still held. Linux ends one that is not given up in time."""
        holder, self.leased_by = self.leased_by, None
        with suppress(OSError):
            if holder == os.getpid():
                fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                return True
        return False

    def detach(self, mapping: mmap.mmap) -> None:
        """Maps a copy in the file's place, if the temporary folder has room, and lets writers in."""
        with suppress(OSError, FileError):
            copy = ScratchFile(self.name, len(mapping)).extend(_chunks(self.descriptor))
            self.is_copied = copy.nbytes == len(mapping) and _map_over(mapping, copy)
        if not self.release() and self._stamp() != self.stamp:
            self.is_copied = False  # Too late.

    def close(self) -> None:
        self.release()
        os.close(self.descriptor)


_originals = weakref.WeakKeyDictionary[mmap.mmap, Original]()


class _Watcher(Thread):
    def __init__(self) -> None:
        super().__init__(name="onert_train leases", daemon=True)
        self.lock = Lock()  # For `_originals`.
        self.start()

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            self._serve_writers()
            signal.sigwait([signal.SIGURG])

    def _serve_writers(self) -> None:
        with self.lock:
            for mapping, each in list(_originals.items()):
                is_ours = each.leased_by == os.getpid()
                if is_ours and fcntl.fcntl(each.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                    each.detach(mapping)


@cache
def _watcher(process: int) -> _Watcher:
    return _Watcher()


def map_file(path: Path) -> Array:
    """Maps a file as a read-only uint8 array, which keeps its content whatever becomes of the file."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise FileError(f"{path} is a folder. Name a file.")
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{path} is not a regular file. Save its content to one first.")
        if status.st_size == 0:
            raise FileError(f"{path} is empty. Copy or download it again.")
        with path.open("rb") as file:
            return np.frombuffer(_snapshot(file), np.uint8)
    except FileNotFoundError:
        raise FileError(f"{path} does not exist. Check the path.") from None
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {cause(error)}. Check the path and its permissions.") from None


def _snapshot(file: BinaryIO) -> mmap.mmap:
    """Maps an open file for reading, with the content that it has now."""
    if sys.platform == "linux" and os.fstat(file.fileno()).st_size <= _SMALL:
        with suppress(OSError), os.fdopen(os.memfd_create("snapshot"), "wb") as copy:
            copy.writelines(_chunks(file.fileno()))
            copy.flush()
            return map_for_reading(copy.fileno())
    mapping, original = map_for_reading(file.fileno()), Original(file)
    weakref.finalize(mapping, original.close)
    watcher = _watcher(os.getpid())
    with watcher.lock:
        _originals[mapping] = original
        with suppress(OSError):
            if sys.platform == "linux":
                original.lease(watcher.native_id or 0)
    if original.leased_by is None and not original.is_copied and len(mapping) <= _LARGEST_COPY:
        original.detach(mapping)
    return mapping


def originals(graph: Graph) -> list[Original]:
    """Finds the files that its constants may still be read from."""
    mappings = {mapping_of(x.data) for x in graph.operands if x.data is not None}
    return [_originals[each] for each in mappings if each and each in _originals]


def require_unchanged(files: Iterable[Original]) -> None:
    for file in files:
        if file.has_changed:
            raise FileError(
                f"{file.name} was written again while in use. Put the earlier file back, load it again and resume"
            )


def _chunks(descriptor: int) -> Iterator[bytes]:
    position = 0
    while chunk := os.pread(descriptor, 2**18, position):
        position += len(chunk)
        yield chunk


def _map_over(mapping: mmap.mmap, file: ScratchFile) -> bool:
    """Swaps the pages in one step, so kernels that are reading them notice nothing."""
    address, call = np.frombuffer(mapping, np.uint8).ctypes.data, ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    flags = mmap.MAP_SHARED | _MAP_FIXED
    return bool(call(address, len(mapping), mmap.PROT_READ, flags, file.fileno(), 0) == address)
