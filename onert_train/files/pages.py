"""Arrays that are mapped from files, and the memory that their pages take."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakSet

import numpy as np

from onert_train.ir import Array

PIECE = 2**20
# Linux may answer one fault by mapping this much of a file, at a multiple of this offset.
FOLIO_BYTES = 2**21
ADVISED_BYTES = 2**17  # For one request, Linux reads no more than the disk's own read-ahead.
LIBC = ctypes.CDLL(None)  # Each such object stays until cycles are collected.
_mappings = WeakSet[mmap.mmap]()


def map_for_reading(descriptor: int) -> mmap.mmap:
    """Maps a whole file, and notes it for `evict_all_pages`."""
    _mappings.add(mapping := mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    return mapping


def evict_all_pages() -> None:
    evict_pages([memoryview(each) for each in list(_mappings) if not each.closed])


def mapping_of(array: Array | bytes | memoryview) -> mmap.mmap | None:
    """Returns the read-only mapping of a file that `array` is a view of."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None


def evict_pages(arrays: Iterable[Array | bytes | memoryview]) -> None:
    """Takes the files behind these arrays out of resident memory. What is still in use comes back by itself."""
    for mapping in {id(each): each for each in map(mapping_of, arrays) if each is not None}.values():
        if hasattr(mmap, "MADV_DONTNEED"):
            mapping.madvise(mmap.MADV_DONTNEED)


class Reading:
    """Evicts a mapped file as it is parsed. Its headers lie between its weights, so they would map it all."""

    __slots__ = ("_folios", "_memory")

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._folios = memory, set[int]()  # Those read since the last eviction.

    def at(self, position: int) -> None:
        if (folio := position // FOLIO_BYTES) not in self._folios:
            if len(self._folios) == 2:
                evict_pages([self._memory])
                self._folios.clear()
            self._folios.add(folio)


def in_pieces(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Cuts chunks of bytes small, and evicts the mapped ones as they are used, or copying would make them resident."""
    used, nbytes = list[bytes | memoryview](), 0
    for chunk in chunks:
        for start in range(0, len(chunk), PIECE):
            yield (piece := chunk[start : start + PIECE])
            used.append(piece)
            # Reading a few bytes maps the pages around them too.
            if (nbytes := nbytes + max(len(piece), PIECE // 16)) >= PIECE:
                evict_pages(used)
                used, nbytes = [], 0
    evict_pages(used)


def pieces_of(array: Array) -> Iterator[Array]:
    """Yields an array's elements in order, a piece at a time, and evicts the mapped ones after each."""
    flat, step = array.reshape(-1), PIECE // array.itemsize
    for start in range(0, flat.size, step):
        yield flat[start : start + step]
        evict_pages([array])


def copy_into(target: Array, source: Array) -> None:
    """Copies values, and those of a mapped array a piece at a time, so that they are never resident twice."""
    is_dense = target.flags.c_contiguous and source.flags.c_contiguous and target.shape == source.shape
    if mapping_of(source) is None or not is_dense:
        target[...] = source
    else:
        for start in range(0, source.size, step := PIECE // source.itemsize):
            if start:
                evict_pages([source])
            target.reshape(-1)[start : start + step] = source.reshape(-1)[start : start + step]
    evict_pages([source])


def copied(array: Array) -> Array:
    copy_into(copy := np.empty(array.shape, array.dtype), array)
    return copy


class MappedArray:
    """Reads a mapped array as a scratch file is read: none of it stays resident."""

    def __init__(self, array: Array) -> None:
        self._bytes = array.reshape(-1).view(np.uint8)

    def read_into(self, data: memoryview, position: int) -> None:
        copy_into(np.frombuffer(data, np.uint8), self._bytes[position : position + len(data)])

    def read_ahead(self, position: int, nbytes: int) -> None:
        first = self._bytes.ctypes.data + position
        for start in range(first - first % mmap.PAGESIZE, first + nbytes, ADVISED_BYTES):
            advise(start, min(ADVISED_BYTES, first + nbytes - start), mmap.MADV_WILLNEED)


def advise(address: int, length: int, advice: int) -> None:
    LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(length), advice)


def discard_content(array: Array) -> None:
    """Frees the whole pages within a contiguous array that NumPy allocated. It stays at its address."""
    start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    if (length := (array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        advise(start, length, mmap.MADV_DONTNEED)
