"""Matrix multiplication."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, ClassVar

from onert_train.ir import BatchAxes, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import Differentiable, broadcast_batch_axis, broadcast_shape, require_same_dtype

if TYPE_CHECKING:
    from onert_train.ops.value import Value


@dataclass(frozen=True)
class MatMul(Differentiable):
    """The matrix product over the last two axes; the axes before them broadcast."""

    transpose_a: bool = False
    transpose_b: bool = False
    weight_kinds: ClassVar[Mapping[int, str]] = {0: "kernel", 1: "kernel"}

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require_same_dtype(a, b)
        if min(a.rank, b.rank) < 2:
            raise ShapeError(f"both factors need at least two axes, but are {a} and {b}")
        rows, depth = a.shape[:-3:-1] if self.transpose_a else a.shape[-2:]
        depth_b, columns = b.shape[:-3:-1] if self.transpose_b else b.shape[-2:]
        if depth != depth_b:
            raise ShapeError(f"{a} has rows of {depth} elements, but {b} expects {depth_b}")
        return a.with_shape((*broadcast_shape(a.shape[:-2], b.shape[:-2]), rows, columns))

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        ta, tb = self.transpose_a, self.transpose_b
        db = dy.apply(MatMul(True, ta), a) if tb else a.apply(MatMul(not ta, False), dy)
        da = b.apply(MatMul(tb, True), dy) if ta else dy.apply(MatMul(False, not tb), b)
        return da, db

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        a, b = inputs
        rank = max(a.rank, b.rank)
        if axes == (a.rank - (1 if self.transpose_a else 2), None):
            return self, rank - 2
        if axes == (None, b.rank - (2 if self.transpose_b else 1)):
            return self, rank - 1
        if any(axis is not None and axis >= x.rank - 2 for axis, x in zip(axes, inputs, strict=True)):
            return None
        axis = broadcast_batch_axis(axes, [a.shape[:-2], b.shape[:-2]])
        return None if axis is None else (self, axis)

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return output.size * inputs[0].shape[-2 if self.transpose_a else -1]


def fully_connected(x: Value, w: Value) -> Value:
    """Multiplies the last axis of `x` by the transpose of `w`, which is [outputs, inputs]."""
    if x.rank < 1 or w.rank != 2:
        raise ShapeError(f"a dense layer needs a vector or more, and a matrix; got {x.type} and {w.type}")
    # One tall matrix, so that the weight's gradient is a single matmul and not a sum of many.
    rows = x.reshape((-1, x.shape[-1]))
    return rows.apply(MatMul(transpose_b=True), w).reshape((*x.shape[:-1], w.shape[0]))


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    """Multiplies as NumPy does: a vector is a row on the left and a column on the right."""
    if not a.rank or not b.rank:
        raise ShapeError(f"a matmul takes no scalars, but was given {a.type} and {b.type}")
    if b.rank == 1:
        column = matmul(a, b.reshape((b.shape[0], 1)), transpose_a)
        return column.reshape(column.shape[:-1])
    if b.rank == 2 and (a.rank == 1 or not transpose_a):
        # One tall matrix, so that the gradient of `b` is a single matmul and not a sum of many.
        rows = a.reshape((prod(a.shape[:-1]), a.shape[-1])).apply(MatMul(False, transpose_b), b)
        return rows.reshape((*a.shape[:-1], rows.shape[1]))
    if a.rank == 1:
        row = a.reshape((1, a.shape[0])).apply(MatMul(False, transpose_b), b)
        return row.reshape((*row.shape[:-2], row.shape[-1]))
    return a.apply(MatMul(transpose_a, transpose_b), b)
