"""The tensor registry of host memory: where each operand lies, for any replica and micro-batch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from onert_train.backends.machine import memory_bytes
from onert_train.files.resident import give_back
from onert_train.ir import Array, DType, Graph, Shape
from onert_train.ir.errors import OptionError

# A cache line, and the widest vector.
ALIGNMENT = 64

# What each replica holds of the stored weights that it reads and then evicts.
STREAMED_BYTES = 8 * 2**20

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


class Variables:
    """Weights and optimizer state by name. Other spaces keep copies, and a value moves only when it must.

    Kernels hold the addresses of the `host` arrays, so those are written in place and never replaced.
    """

    def __init__(self, host: Mapping[str, Array]) -> None:
        self.host = host
        self._copies: dict[str, dict[str, Any]] = {}
        self._newer_in: dict[str, Space] = {}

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
            self._bytes = aligned_bytes(needed)
        memory.bind(SHARED, self._bytes[:shared_bytes])
        memory.bind(REPLICA, self._bytes[shared_bytes:], replica_stride=replica_bytes)
        self._borrower = memory
        return False
