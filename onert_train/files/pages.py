"""Arrays that are mapped from files, and the memory that their pages take."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import numpy as np

from onert_train.ir import Array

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
