"""Tensor types."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from onert_train.ir.errors import ShapeError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

UNKNOWN = -1  # A size that is known only at run time.

MAX_RANK = 8
# Kernels index one tensor with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1


class LazyBatch(Protocol):
    """One input's or target's samples in a batch. A stretch of them is a contiguous array, perhaps made just then."""

    def __getitem__(self, samples: slice, /) -> Array: ...


class TensorType(NamedTuple):
    """An element type and a shape. Tensors are dense and in row-major order."""

    dtype: DType
    shape: Shape

    @staticmethod
    def of(array: Array) -> TensorType:
        return TensorType(array.dtype, array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_dynamic(self) -> bool:
        """Tells whether the shape is known only at run time."""
        return UNKNOWN in self.shape

    def with_shape(self, shape: Iterable[int]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def made_dynamic(self) -> TensorType:
        """Returns the same elements in any shape. Even the rank of a dynamic type is no more than a hint."""
        return self.with_shape((UNKNOWN,) * max(self.rank, 1))

    def check(self) -> None:
        """Refuses a type that no kernel could be given."""
        if self.shape and min(self.shape) < 0:
            raise ShapeError(f"{self.dtype.name}{list(self.shape)} has a negative dimension")
        if len(self.shape) > MAX_RANK:
            raise ShapeError(f"{self} has rank {self.rank}; the limit is {MAX_RANK}")
        if prod(filter(None, self.shape)) > MAX_ELEMENTS:
            raise ShapeError(f"{self} has more than the {MAX_ELEMENTS:,} elements that one tensor may hold")

    def __str__(self) -> str:
        return f"{self.dtype.name}{shown(self.shape)}"


def fits(shape: Shape, pattern: Shape) -> bool:
    """Tells whether the shapes agree wherever both sizes are known."""
    return len(shape) == len(pattern) and all(
        a == b or UNKNOWN in (a, b) for a, b in zip(shape, pattern, strict=True)
    )


def shown(shape: Shape) -> str:
    return f"[{', '.join('?' if size == UNKNOWN else str(size) for size in shape)}]"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
