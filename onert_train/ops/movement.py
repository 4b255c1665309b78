"""Operations that move elements without changing them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING

from onert_train.ir import BatchAxes, Op, Shape, Stage, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import (
    Differentiable,
    broadcast_batch_axis,
    broadcast_shape,
    inverse,
    reordered,
    require_axis,
    require_rank,
    require_same_dtype,
    scaled,
)

if TYPE_CHECKING:
    from onert_train.ops.value import Value


class Movement(Differentiable):
    preserves_values = True


class Copy(Movement):
    """Gives an output of the graph memory of its own, in every micro-batch."""

    earliest_stage = Stage.BODY

    def infer(self, x: TensorType) -> TensorType:
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        if min(self.shape, default=0) < 0 or prod(self.shape) != x.size:
            raise ShapeError(f"{x} has {x.size} elements, which do not fill the shape {list(self.shape)}")
        return x.with_shape(self.shape)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.reshape(x.shape),)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        # The runs stay apart if as many elements lie outside the batch axis afterwards as before.
        outer = prod(inputs[0].shape[: axes[0]])
        for axis in range(len(self.shape)):
            if prod(self.shape[:axis]) == outer:
                return Reshape(scaled(self.shape, axis, copies)), axis
        return None


@dataclass(frozen=True)
class Transpose(Movement):
    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise ShapeError(f"{list(self.order)} is not an order of the axes of {x}")
        return x.with_shape(x.shape[axis] for axis in self.order)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.transpose(inverse(self.order)),)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        return self, self.order.index(axes[0])


@dataclass(frozen=True)
class BroadcastTo(Movement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if broadcast_shape(x.shape, self.shape) != self.shape:
            raise ShapeError(f"{x} does not broadcast to {list(self.shape)}")
        return x.with_shape(self.shape)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        axis = broadcast_batch_axis(
            (axes[0], self._aligned(axes[0], inputs[0])), [inputs[0].shape, self.shape]
        )
        return None if axis is None else (BroadcastTo(scaled(self.shape, axis, copies)), axis)

    def _aligned(self, axis: int | None, x: TensorType) -> int | None:
        return None if axis is None else axis + len(self.shape) - x.rank

    def permuted(self, order: tuple[int, ...]) -> Op:
        return BroadcastTo(reordered(self.shape, order))


@dataclass(frozen=True)
class Pad(Movement):
    widths: tuple[tuple[int, int], ...]  # Before and after, for each axis.
    fill: float = 0.0

    def infer(self, x: TensorType) -> TensorType:
        require_rank(x, len(self.widths), "input")
        if any(min(pair) < 0 for pair in self.widths):
            raise ShapeError(f"the padding {[list(pair) for pair in self.widths]} is negative")
        return x.with_shape(size + sum(pair) for size, pair in zip(x.shape, self.widths, strict=True))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        inside = (
            range(before, before + size) for size, (before, _) in zip(x.shape, self.widths, strict=True)
        )
        return (dy.apply(Slice(tuple(inside))),)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        (axis,) = axes
        return (self, axis) if axis is not None and self.widths[axis] == (0, 0) else None

    def permuted(self, order: tuple[int, ...]) -> Op:
        return replace(self, widths=reordered(self.widths, order))


def _require_inside(ranges: tuple[range, ...], x: TensorType) -> None:
    require_rank(x, len(ranges), "whole tensor")
    for axis, (taken, size) in enumerate(zip(ranges, x.shape, strict=True)):
        if taken and not (0 <= taken[0] < size and 0 <= taken[-1] < size):
            raise ShapeError(f"{taken} reaches outside axis {axis} of {x}")


@dataclass(frozen=True)
class Slice(Movement):
    ranges: tuple[range, ...]  # The indices taken along each axis; steps may be negative.

    def infer(self, x: TensorType) -> TensorType:
        _require_inside(self.ranges, x)
        return x.with_shape(map(len, self.ranges))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.apply(SliceGradient(self.ranges, x.shape)),)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        (axis,) = axes
        if axis is None or self.ranges[axis] != range(inputs[0].shape[axis]):
            return None
        whole = range(len(self.ranges[axis]) * copies)
        return replace(self, ranges=(*self.ranges[:axis], whole, *self.ranges[axis + 1 :])), axis

    def permuted(self, order: tuple[int, ...]) -> Op:
        return Slice(reordered(self.ranges, order))


@dataclass(frozen=True)
class SliceGradient(Movement):
    """Zeros of `shape`, with the input placed at `ranges`."""

    ranges: tuple[range, ...]
    shape: Shape

    def infer(self, dy: TensorType) -> TensorType:
        _require_inside(self.ranges, dy.with_shape(self.shape))
        if dy.shape != tuple(map(len, self.ranges)):
            raise ShapeError(f"{dy} does not fill {list(self.ranges)}")
        return dy.with_shape(self.shape)

    def gradient(self, ddx: Value, dx: Value, dy: Value) -> tuple[Value]:
        return (ddx.apply(Slice(self.ranges)),)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        if (rule := Slice(self.ranges).rebatch(copies, axes, (inputs[0].with_shape(self.shape),))) is None:
            return None
        sliced, axis = rule
        assert isinstance(sliced, Slice)
        return SliceGradient(sliced.ranges, scaled(self.shape, axis, copies)), axis

    def permuted(self, order: tuple[int, ...]) -> Op:
        return SliceGradient(reordered(self.ranges, order), reordered(self.shape, order))


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def infer(self, first: TensorType, *rest: TensorType) -> TensorType:
        require_axis(first, self.axis)
        require_same_dtype(first, *rest)
        for x in rest:
            if x.rank != first.rank or scaled(x.shape, self.axis, 0) != scaled(first.shape, self.axis, 0):
                raise ShapeError(f"{first} and {x} differ outside axis {self.axis}")
        total = sum(x.shape[self.axis] for x in (first, *rest))
        return first.with_shape((*first.shape[: self.axis], total, *first.shape[self.axis + 1 :]))

    def gradient(self, dy: Value, y: Value, *parts: Value) -> list[Value]:
        whole = [range(size) for size in y.shape]
        gradients = []
        for part, end in zip(parts, accumulate(part.shape[self.axis] for part in parts), strict=True):
            whole[self.axis] = range(end - part.shape[self.axis], end)
            gradients.append(dy.apply(Slice(tuple(whole))))
        return gradients

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        axis = axes[0]
        return (self, axis) if axis is not None and axis != self.axis and len(set(axes)) == 1 else None

    def permuted(self, order: tuple[int, ...]) -> Op:
        return Concat(order.index(self.axis))
