"""Operations on each element by itself. Several inputs broadcast as in NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from onert_train.ir import BatchAxes, DType, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import (
    Differentiable,
    broadcast_batch_axis,
    broadcast_shape,
    require_float,
    require_same_dtype,
)

if TYPE_CHECKING:
    from onert_train.ops.value import Value


class Elementwise(Differentiable):
    arity: ClassVar[int] = 1
    floats_only: ClassVar[bool] = False

    def infer(self, *inputs: TensorType) -> TensorType:
        if len(inputs) != self.arity:
            raise ShapeError(f"takes {self.arity} inputs, but was given {len(inputs)}")
        return TensorType(self.result_dtype(*inputs), broadcast_shape(*[x.shape for x in inputs]))

    def result_dtype(self, *inputs: TensorType) -> DType:
        (require_float if self.floats_only else require_same_dtype)(*inputs)
        return inputs[0].dtype

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        axis = broadcast_batch_axis(axes, [x.shape for x in inputs])
        return None if axis is None else (self, axis)

    def permuted(self, order: tuple[int, ...]) -> Op:
        return self


class FloatFunction(Elementwise):
    floats_only = True


class StopGradient(FloatFunction):
    """The input, which the backward pass takes for a constant."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[None]:
        return (None,)


class Binary(Elementwise):
    arity = 2


class Add(Binary):
    weight_kinds: ClassVar[Mapping[int, str]] = {0: "offset", 1: "offset"}

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, dy


class BiasAdd(Add):
    """An Add whose second input is the bias of a layer, even if it has a single element."""

    weight_kinds: ClassVar[Mapping[int, str]] = {1: "bias"}

    def infer(self, *inputs: TensorType) -> TensorType:
        result = super().infer(*inputs)
        x, bias = inputs
        if bias.rank != 1 or bias.shape != x.shape[-1:]:
            raise ShapeError(f"the bias {bias} must have one element for each channel of {x}")
        return result

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        # Runs that lie along the channels would leave the bias and the channels with different sizes.
        along_channels = axes[0] == inputs[0].rank - 1 or axes[1] is not None
        return None if along_channels else super().rebatch(copies, axes, inputs)

    def permuted(self, order: tuple[int, ...]) -> Op:
        # The bias no longer lies along the last axis.
        return Add()


class Sub(Binary):
    weight_kinds: ClassVar[Mapping[int, str]] = {0: "offset", 1: "statistic"}

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, -dy


class Mul(Binary):
    weight_kinds: ClassVar[Mapping[int, str]] = {0: "scale", 1: "scale"}

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy * b, dy * a


class Div(Binary):
    """Integers are divided towards zero."""

    weight_kinds: ClassVar[Mapping[int, str]] = {0: "scale", 1: "statistic"}

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        da = dy / b
        return da, -(da * y)


class Neg(Elementwise):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (-dy,)


class Abs(Elementwise):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * x.sign(),)


class Sign(Elementwise):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[None]:
        return (None,)


class Sqrt(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (0.5 * dy / y,)


class Exp(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * y,)


class Log(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy / x,)


class Sigmoid(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * y * (1 - y),)


class Softplus(FloatFunction):
    """log(1 + exp(x)), without overflow."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * x.apply(Sigmoid()),)


@dataclass(frozen=True)
class Clip(Elementwise):
    """ReLU is Clip(0, inf) and ReLU6 is Clip(0, 6). NaN stays NaN."""

    low: float
    high: float

    def infer(self, *inputs: TensorType) -> TensorType:
        if not self.low <= self.high:
            raise ShapeError(f"the lower bound {self.low} is above the upper bound {self.high}")
        return super().infer(*inputs)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        # Uses y rather than x, so that x need never be stored.
        return (dy.apply(ClipGradient(self.low, self.high), y),)


@dataclass(frozen=True)
class ClipGradient(Binary):
    """(dy, y): dy where y is strictly between the bounds, and zero elsewhere."""

    low: float
    high: float

    def gradient(self, ddx: Value, dx: Value, dy: Value, y: Value) -> tuple[Value, None]:
        return ddx.apply(self, y), None


@dataclass(frozen=True)
class Cast(Elementwise):
    dtype: DType
    preserves_values = True

    def result_dtype(self, *inputs: TensorType) -> DType:
        return self.dtype

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.astype(x.dtype),)
