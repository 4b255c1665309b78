"""Operations that take or place elements by index.

A negative index counts from the end. One that is out of range raises `DataError` while the model runs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from onert_train.ir import INT64, BatchAxes, Op, TensorType
from onert_train.ir.errors import DataError, ShapeError
from onert_train.ops.base import Differentiable, require_axis

if TYPE_CHECKING:
    from onert_train.ops.value import Value


def out_of_range(index: int, size: int) -> DataError:
    return DataError(
        f"the model looks up index {index} in a table of {size} entries; check the token or category numbers given"
    )


def require_indices(indices: TensorType) -> None:
    if indices.dtype.kind not in "iu":
        raise ShapeError(f"the indices must be integers, but are {indices}")


@dataclass(frozen=True)
class Gather(Differentiable):
    """(x, indices): the axes of the indices take the place of `axis`."""

    axis: int
    weight_kinds: ClassVar[Mapping[int, str]] = {0: "embedding"}
    preserves_values = True

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require_axis(x, self.axis)
        require_indices(indices)
        return x.with_shape((*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value) -> tuple[Value, None]:
        return dy.apply(ScatterAdd(self.axis, x.shape[self.axis]), indices), None

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        of_x, of_indices = axes
        if of_x is None:
            return None if of_indices is None else (self, self.axis + of_indices)
        if of_indices is not None or of_x == self.axis:
            return None
        return self, of_x if of_x < self.axis else of_x + inputs[1].rank - 1


@dataclass(frozen=True)
class ScatterAdd(Differentiable):
    """(updates, indices): the transpose of Gather. Adds each update to zeros whose `axis` has `size` entries."""

    axis: int
    size: int

    def infer(self, updates: TensorType, indices: TensorType) -> TensorType:
        require_indices(indices)
        end = self.axis + indices.rank
        if not 0 <= self.axis <= end <= updates.rank or updates.shape[self.axis : end] != indices.shape:
            raise ShapeError(
                f"the updates {updates} must have the shape of the indices {indices} at axis {self.axis}"
            )
        return updates.with_shape((*updates.shape[: self.axis], self.size, *updates.shape[end:]))

    def gradient(self, dy: Value, y: Value, updates: Value, indices: Value) -> tuple[Value, None]:
        return dy.apply(Gather(self.axis), indices), None


@dataclass(frozen=True)
class Ranking(Op):
    """Finds positions along `axis`. In a tie, the first comes first."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require_axis(x, self.axis)
        if x.shape[self.axis] == 0:
            raise ShapeError(f"axis {self.axis} of {x} is empty")
        return TensorType(INT64, x.shape)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        (axis,) = axes
        return None if axis is None or axis == self.axis else (self, axis)


class ArgMax(Ranking):
    """The axis stays, with size 1."""

    def infer(self, x: TensorType) -> TensorType:
        return (
            super().infer(x).with_shape(1 if axis == self.axis else size for axis, size in enumerate(x.shape))
        )


class ArgSort(Ranking):
    """From the largest element to the smallest."""
