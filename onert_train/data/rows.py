"""Arrays that stay in files, so that resident memory does not grow with the data."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator
from math import inf, prod
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np

from onert_train.files.pages import evict_pages, mapping_of
from onert_train.files.resident import present_limit
from onert_train.files.scratch import ScratchFile
from onert_train.ir import Array, DType, Shape
from onert_train.ir.errors import FileError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

# Up to this size an array may be resident, which makes its batches faster to gather.
SMALL_BYTES = 4 << 20
_CHUNK_ELEMENTS = 1 << 16


def small_table_bytes() -> int:
    """Returns the size up to which each of a table's several arrays may be resident."""
    return SMALL_BYTES // (2 if present_limit() == inf else 16)


class FileRows:
    """A C-ordered array in a file, indexed along axis 0. It is read, as mapped pages would stay resident."""

    def __init__(
        self, file: IO[bytes] | ScratchFile, start: int, dtype: DType, shape: Shape, origin: str
    ) -> None:
        self.dtype, self.shape = dtype, shape
        self._start, self._origin = start, origin
        self._row_bytes = prod(shape[1:]) * dtype.itemsize
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        # Nobody else can write a temporary file, which has no name.
        self._version = self._current_version() if os.fstat(self._descriptor).st_nlink else None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Array | slice) -> Array:
        rows = range(len(self))
        taken = rows[index] if isinstance(index, slice) else [rows[row] for row in np.asarray(index).tolist()]
        batch = np.empty((len(taken), *self.shape[1:]), self.dtype)
        buffer, size = batch.reshape(-1).view(np.uint8).data, self._row_bytes
        if isinstance(taken, range) and taken.step == 1:
            self._fill(buffer, self._start + taken.start * size)
        else:
            for at, row in enumerate(taken):
                self._fill(buffer[at * size : (at + 1) * size], self._start + row * size)
        if self._version and self._version != self._current_version():
            raise FileError(f"{self._origin} was written again while in use. Leave it alone during a run.")
        return batch

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _fill(self, buffer: memoryview, position: int) -> None:
        while buffer:
            try:
                count = os.preadv(self._descriptor, [buffer], position)
            except OSError as error:
                raise FileError(f"cannot read {self._origin}: {error.strerror}") from None
            if not count:
                raise FileError(f"{self._origin} became shorter while in use. Leave it alone during a run.")
            buffer, position = buffer[count:], position + count


class RaggedRows:
    """Sequences that lie end to end in a flat array, and are padded to one width as they are read."""

    def __init__(self, values: Array, lengths: Array, width: int, fill: int, pads_left: bool = False) -> None:
        self.dtype, self.shape, self.lengths = values.dtype, (len(lengths), width), lengths
        self._values, self._fill, self._pads_left = values, fill, pads_left
        self._starts = np.cumsum(lengths, dtype=np.int64) - lengths

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Array | slice) -> Array:
        lengths, width = self.lengths[index][:, None], self.shape[1]
        places = np.arange(width) - (width - lengths) * self._pads_left
        is_real = (places >= 0) & (places < lengths)
        batch = np.full(is_real.shape, self._fill, self.dtype)
        batch[is_real] = take(self._values, (self._starts[index][:, None] + places)[is_real], self.dtype)
        return batch


class Windows:
    """Runs of consecutive rows, as [windows, steps, channels] or with the channels first. No row is stored twice."""

    def __init__(self, steps: Rows, starts: Array, length: int, is_channels_first: bool) -> None:
        self._steps, self._starts, self._length = steps, starts, length
        self.is_channels_first, self.channels = is_channels_first, steps.shape[1]
        self.dtype: DType = steps.dtype
        self.shape: Shape = (len(starts), *(length, self.channels)[:: -1 if is_channels_first else 1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Array | slice) -> Array:
        starts = self._starts[index].tolist()
        batch = np.empty((len(starts), *self.shape[1:]), self.dtype)
        for at, start in enumerate(starts):
            rows = self._steps[start : start + self._length]
            batch[at] = rows.T if self.is_channels_first else rows
        return batch

    def steps_first(self, window: Array) -> Array:
        """Returns one window, in any shape that a model takes, as [steps, channels]."""
        window = window.reshape(self.shape[1:])
        return window.T if self.is_channels_first else window

    def overlap(self, these: Array, others: Array) -> Array:
        """Tells which of these windows share a row with any of the others."""
        ours, theirs = self._starts[these], np.sort(self._starts[others])
        before = np.searchsorted(theirs, ours - self._length, "right")
        return np.asarray(before < np.searchsorted(theirs, ours + self._length))


Rows: TypeAlias = "Array | FileRows | RaggedRows | Windows"


class Spool:
    """A flat array that grows at its end, and moves to a scratch file once it is large."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype, self._file = np.dtype(dtype), ScratchFile("the table", in_memory=small_table_bytes())

    def append(self, values: ArrayLike) -> None:
        self._file.write(np.asarray(values, self._dtype).tobytes())

    def array(self) -> Array:
        return self._file.mapped().view(self._dtype)


def take(stored: Rows, index: Array | slice, dtype: DType) -> Array:
    """Returns a C-ordered copy of some rows."""
    # What does not fit the type becomes infinite, and is reported by whoever uses it.
    with np.errstate(over="ignore", invalid="ignore"):
        if not isinstance(stored, np.ndarray):
            return stored[index].astype(dtype, copy=False)
        batch = stored[index].astype(dtype, order="C")
    if len(mapping_of(stored) or ()) > small_table_bytes():
        evict_pages([stored])
    return batch


def picked(stored: Rows, rows: Array) -> Array:
    """Takes rows in rising order. They may lie all over a mapped file, so it goes through that in stretches."""
    ends = np.searchsorted(rows, [each.stop for each in stretches(stored.shape)])
    return np.concatenate([take(stored, part, stored.dtype) for part in np.split(rows, ends[:-1])])


def joined(parts: Iterable[Rows], dtype: DTypeLike) -> Array:
    """Concatenates flat arrays, into a mapped file if they are long."""
    spool = Spool(dtype)
    for part in parts:
        for each in stretches(part.shape):
            spool.append(take(part, each, part.dtype))
    return spool.array()


def stretches(shape: Shape, chunks: int = 1) -> Iterator[slice]:
    """Yields slices that cover axis 0 of such an array, so many chunks of about 256 KiB at a time."""
    step = max(1, chunks * _CHUNK_ELEMENTS // max(1, prod(shape[1:])))
    return (slice(start, start + step) for start in range(0, shape[0], step))


def value_range(stored: Rows) -> tuple[float, float]:
    chunks = (take(stored, each, stored.dtype) for each in stretches(stored.shape))
    lows, highs = zip(*((chunk.min().item(), chunk.max().item()) for chunk in chunks), strict=True)
    return min(lows), max(highs)
