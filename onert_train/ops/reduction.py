"""Operations that combine the elements along some axes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, TypeAlias

from onert_train.ir import BatchAxes, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import Differentiable, require_axis, require_float
from onert_train.ops.movement import Slice

if TYPE_CHECKING:
    from onert_train.ops.value import Value


@dataclass(frozen=True)
class Reduction(Differentiable):
    """The reduced axes stay, with size 1."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        for axis in self.axes:
            require_axis(x, axis)
        if list(self.axes) != sorted(set(self.axes)):
            raise ShapeError(f"the axes {list(self.axes)} must be distinct and in rising order")
        return x.with_shape(1 if axis in self.axes else size for axis, size in enumerate(x.shape))

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        (axis,) = axes
        return None if axis is None or axis in self.axes else (self, axis)

    def permuted(self, order: tuple[int, ...]) -> Op:
        return replace(self, axes=tuple(sorted(map(order.index, self.axes))))


Kind: TypeAlias = type[Reduction]


class Sum(Reduction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.broadcast_to(x.shape),)


class Mean(Reduction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return ((dy / prod(x.shape[axis] for axis in self.axes)).broadcast_to(x.shape),)


class Max(Reduction):
    """NaN wins."""

    def infer(self, x: TensorType) -> TensorType:
        y = super().infer(x)
        if any(x.shape[axis] == 0 for axis in self.axes):
            raise ShapeError(f"{x} is empty along an axis of {list(self.axes)}, so it has no maximum")
        return y

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        # Ties share the gradient evenly, as in TensorFlow and JAX.
        winners = 1 + (x - y).sign()
        return (winners * (dy / winners.sum(self.axes, keepdims=True)),)


class Prod(Reduction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        # The product of the others, without dividing by zero.
        is_zero = 1 - abs(x.sign())
        nonzero, other_zeros = x + is_zero, is_zero.sum(self.axes, keepdims=True) - is_zero
        return (dy * nonzero.apply(self) / nonzero * (1 - other_zeros.sign()),)


@dataclass(frozen=True)
class AlongAxis(Differentiable):
    """A function of each vector along `axis`, whose result has the same shape."""

    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require_axis(x, self.axis)
        require_float(x)
        if x.shape[self.axis] == 0:
            raise ShapeError(f"axis {self.axis} of {x} is empty")
        return x

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        (axis,) = axes
        return None if axis is None or axis == self.axis else (self, axis)

    def permuted(self, order: tuple[int, ...]) -> Op:
        return replace(self, axis=order.index(self.axis))


class Softmax(AlongAxis):
    """Exponentials scaled to sum to one."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (y * (dy - (dy * y).sum([self.axis], keepdims=True)),)


class LogSoftmax(AlongAxis):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy - y.exp() * dy.sum([self.axis], keepdims=True),)


class CumSum(AlongAxis):
    def infer(self, x: TensorType) -> TensorType:
        require_axis(x, self.axis)
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        ranges = (range(size)[:: -1 if axis == self.axis else 1] for axis, size in enumerate(x.shape))
        reverse = Slice(tuple(ranges))
        return (dy.apply(reverse).apply(self).apply(reverse),)
