"""The tensor registry of host memory: where each operand lies, for any replica and micro-batch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from math import prod
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from onert_train.backends.machine import memory_bytes
from onert_train.files.pages import MappedArray, copy_into, discard_content, evict_pages, pieces_of
from onert_train.files.resident import give_back, trim_heap
from onert_train.files.scratch import ScratchFile
from onert_train.ir import Array, DType, Graph, Shape
from onert_train.ir.errors import OptionError
from onert_train.ir.types import round_up

# A cache line, and the widest vector.
ALIGNMENT = 64

# What each replica holds of the stored weights that it reads and then evicts.
STREAMED_BYTES = 8 * 2**20

# Paged tensors start on a page of their file, so that writing one writes no other. Smaller ones are never paged.
PAGE_BYTES, LEAST_PAGED_BYTES = 2**12, 2**15

# The two regions of the arena.
SHARED = 0
REPLICA = 1

_SURELY_THERE = 2**25  # Bytes, below which the system is not asked.


class Place(NamedTuple):
    region: int
    offset: int  # In bytes.


def require_memory(nbytes: int) -> None:
    """Refuses more than the machine has. Linux would grant it, and kill the process once it is used."""
    if nbytes > _SURELY_THERE and nbytes > (most := memory_bytes()):
        raise _cannot_be_had(nbytes, f", as this machine or container has {most / 2**20:,.0f} MiB")


def _cannot_be_had(nbytes: int, why: str = "") -> OptionError:
    return OptionError(
        f"{nbytes / 2**20:,.0f} MiB of memory are needed and cannot be had{why}; use a smaller batch or fewer threads"
    )


def aligned_zeros(shape: Shape, dtype: DType) -> Array:
    """Zeros that start on a cache line. Pages become resident only once they are written."""
    nbytes = prod(shape) * dtype.itemsize
    require_memory(nbytes)
    try:
        raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    except MemoryError:
        raise _cannot_be_had(nbytes) from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def aligned_bytes(count: int) -> Array:
    return aligned_zeros((count,), np.dtype(np.uint8))


class Space(ABC):
    """Memory that host kernels cannot address, such as an accelerator's. Its tensors are opaque objects."""

    name: ClassVar[str]

    @abstractmethod
    def upload(self, array: Array) -> Any:
        """Makes a tensor that stays as it is, whatever then happens to `array`."""

    @abstractmethod
    def download(self, tensor: Any) -> Array: ...

    def wait(self, tensors: Iterable[Any]) -> None:  # noqa: B027 (optional)
        """Returns once the tensors have been computed, if kernels run asynchronously."""


Slot: TypeAlias = tuple[ScratchFile | MappedArray, int]  # Where a paged tensor waits, and from which byte on.


def _slots_in(file: ScratchFile, sizes: Mapping[str, int]) -> dict[str, tuple[ScratchFile, int]]:
    """Lays tensors out in a file, and takes the room for them on the disk."""
    slots, end = {}, 0
    for name, nbytes in sizes.items():
        slots[name], end = (file, end), end + round_up(nbytes, PAGE_BYTES)
    file.allocate(end)
    return slots


class Variables:
    """Weights and optimizer state by name. Other spaces keep copies, and a value moves only when it must.

    Kernels hold the addresses of the `host` arrays, so those are written in place and never replaced. The array of
    a paged variable holds nothing, so all but kernels go through `current` and `assign`.
    """

    def __init__(self, host: Mapping[str, Array], pageable: Iterable[str] = ()) -> None:
        self.host = host
        self.pageable = {
            name: host[name].nbytes for name in pageable if host[name].nbytes >= LEAST_PAGED_BYTES
        }
        self._paged: set[str] = set()
        self._copies: dict[str, dict[str, Any]] = {}
        self._newer_in: dict[str, Space] = {}

    @cached_property
    def slots(self) -> dict[str, tuple[ScratchFile, int]]:
        return _slots_in(ScratchFile("the paged weights and optimizer state"), self.pageable)

    @cached_property
    def _mapped(self) -> Array:
        return next(iter(self.slots.values()))[0].mapped()

    def current(self, name: str) -> Array:
        """Returns a variable's value, until the next run. That of a paged one is mapped from its file."""
        self.update_host([name])
        array = self.host[name]
        if name not in self._paged:
            return array
        file, start = self.slots[name]
        file.require_own()
        return np.ndarray(array.shape, array.dtype, self._mapped, start)

    def assign(self, name: str, value: Array) -> None:
        array = self.host[name]
        if name in self._paged:
            file, start = self.slots[name]
            for piece in pieces_of(np.broadcast_to(value, array.shape)):
                file.write(data := np.ascontiguousarray(piece, array.dtype).view(np.uint8).data, start)
                start += len(data)
        else:
            copy_into(array, value)
        self.host_changed([name])

    def start_paged(self) -> None:
        """Has the variables begin in their file, as zeros, before anything was assigned."""
        self._paged.update(self.slots)

    def arrange(self, paged: Collection[str], resident: Iterable[str] = ()) -> None:
        """Moves some variables to their file, and then some to memory. The others stay where they are."""
        if "_mapped" in vars(self):
            evict_pages([self._mapped])
        for name in (x for x in paged if x not in self._paged):
            file, start = self.slots[name]
            file.write(self.host[name].reshape(-1).view(np.uint8).data, start)
            self._paged.add(name)
            discard_content(self.host[name])
        for name in self._paged.intersection(resident) if self._paged else ():
            file, start = self.slots[name]
            file.read_into(self.host[name].reshape(-1).view(np.uint8).data, start)
            self._paged.remove(name)

    def read(self, name: str, space: Space) -> Any:
        if space.name not in self._copies.get(name, ()):
            self.update_host([name])
            self._copies.setdefault(name, {})[space.name] = space.upload(self.host[name])
        return self._copies[name][space.name]

    def write(self, name: str, space: Space, tensor: Any) -> None:
        self._copies[name] = {space.name: tensor}
        self._newer_in[name] = space

    def update_host(self, names: Iterable[str]) -> None:
        """Brings these host arrays up to date, before they are read."""
        for name in names if self._newer_in else ():
            if (space := self._newer_in.get(name)) is not None:
                self.host[name][...] = space.download(self._copies[name][space.name])
                self._newer_in.pop(name, None)

    def host_changed(self, names: Iterable[str]) -> None:
        """Notes that these host arrays were written."""
        for name in names if self._copies else ():
            self._copies.pop(name, None)
            self._newer_in.pop(name, None)


class Memory:
    """Regions of memory, and a place in one of them for each operand.

    An operand's address is `base + replica * replica_stride + micro_batch * micro_batch_stride + offset`, and
    `table` holds the first three for each region. Kernels read it on every call, as the caller's arrays change.
    Inputs and outputs are aligned to their element only, constants not at all, and nothing may be read beyond them.
    """

    def __init__(
        self, graph: Graph, places: Mapping[int, Place], region_count: int, variables: Variables
    ) -> None:
        self.places = places
        self.variables = variables
        self.resident_weights: int | None = None  # As in `Target`.
        self.slots: dict[str, Slot] = {}  # Of the paged tensors, by name.
        # The tensors without a place: those in other spaces, and those whose shape is found as they are made.
        self.loose: dict[int, Any] = {}
        self.table = np.zeros((region_count, 3), np.int64)
        self._words = self.table.reshape(-1).data  # Several times faster to write than the array.
        self._operands = graph.operands
        self._arrays: dict[int, Array] = {}

    def bind(
        self, region: int, array: Array, *, replica_stride: int = 0, micro_batch_stride: int = 0
    ) -> None:
        """Makes a C-contiguous array the region's memory, without a copy."""
        self._arrays[region] = array
        row, words = 3 * region, self._words
        words[row], words[row + 1], words[row + 2] = array.ctypes.data, replica_stride, micro_batch_stride

    def release(self, region: int) -> None:
        """Lets go of the region's array, which must be bound again before a kernel runs."""
        self._arrays.pop(region, None)

    def read(self, operand: int, slice_index: int = 0) -> Any:
        return self.array(operand, slice_index) if operand in self.places else self.loose[operand]

    def write(self, operand: int, value: Any, slice_index: int = 0) -> None:
        if operand in self.places:
            self.array(operand, slice_index)[...] = value
        else:
            self.loose[operand] = value

    def array(self, operand: int, slice_index: int = 0) -> Array:
        """Returns a view of an operand in the first replica."""
        region, offset = self.places[operand]
        dtype, shape = self._operands[operand].type
        return np.ndarray(
            shape, dtype, self._arrays[region], offset + slice_index * self._words[3 * region + 2]
        )


class Workspace:
    """The arena. Programs that take turns share one, and each sets up its part again when its turn comes."""

    def __init__(self, is_limited: bool = False) -> None:
        """With `is_limited`, nothing that one program made resident stays for the next one's turn."""
        self._bytes, self._is_limited = aligned_bytes(0), is_limited
        self._borrower: Memory | None = None

    @cached_property
    def _file(self) -> ScratchFile:
        return ScratchFile("the paged activations and gradients")

    def slots_for(self, sizes: Mapping[str, int]) -> Mapping[str, Slot]:
        """Finds room in a file for what one program pages out of the arena."""
        return _slots_in(self._file, sizes) if sizes else {}

    def vacate(self) -> None:
        """Ends the present turn."""
        if self._borrower is not None:
            self._borrower.release(SHARED)
            self._borrower.release(REPLICA)
            self._borrower = None
        if self._is_limited:
            self._bytes = aligned_bytes(0)
            give_back(collects=False)

    def lend(self, memory: Memory, shared_bytes: int, replica_bytes: int, replicas: int) -> bool:
        """Returns whether the arena still holds what this memory's last run left there."""
        if memory is self._borrower:
            return True
        self.vacate()
        if self._bytes.size < (needed := shared_bytes + replica_bytes * replicas):
            self._bytes = aligned_bytes(0)  # The old one goes first.
            trim_heap()  # And the holes that compiling has left.
            self._bytes = aligned_bytes(needed)
        memory.bind(SHARED, self._bytes[:shared_bytes])
        memory.bind(REPLICA, self._bytes[shared_bytes:], replica_stride=replica_bytes)
        self._borrower = memory
        return False
