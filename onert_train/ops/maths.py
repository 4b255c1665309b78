"""Elementwise functions beyond plain arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf, pi, sqrt
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from onert_train.ir import Op, TensorType
from onert_train.ops.base import require_float, require_type
from onert_train.ops.elementwise import Binary, ClipGradient, FloatFunction

if TYPE_CHECKING:
    from onert_train.ops.value import Value


class FloatBinary(Binary):
    floats_only = True


class Tanh(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * (1 - y * y),)


class Erf(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * (2 / sqrt(pi)) * (-(x * x)).exp(),)


class Sin(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * x.apply(Cos()),)


class Cos(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (-dy * x.apply(Sin()),)


class Stepwise(FloatFunction):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[None]:
        return (None,)


class Floor(Stepwise):
    pass


class Round(Stepwise):
    """Halves go to the even neighbour."""


class Activation(FloatFunction):
    """x times a gate that depends on x."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy * x.apply(Slope(self)),)


@dataclass(frozen=True)
class Gelu(Activation):
    """x times the normal distribution function of x, or its tanh approximation: Hendrycks and Gimpel (2016)."""

    approximate: bool = False


@dataclass(frozen=True)
class Silu(Activation):
    """x sigmoid(beta x), also called swish: Ramachandran et al. (2017)."""

    beta: float = 1.0


class HardSwish(Activation):
    """x clip(x + 3, 0, 6) / 6: Howard et al. (2019). At a corner it has the outer slope."""


@dataclass(frozen=True)
class LeakyRelu(Activation):
    """A PRelu whose slope is one fixed number."""

    alpha: float


@dataclass(frozen=True)
class Slope(FloatFunction):
    """The derivative of an activation."""

    activation: Activation


class SwiGLU(FloatBinary):
    """(gate, x): gate sigmoid(gate) x, of Shazeer (2020)."""

    def gradient(self, dy: Value, y: Value, gate: Value, x: Value) -> tuple[Value, ...]:
        return dy.tracer.emit(SwiGLUGradient(), dy, gate.broadcast_to(dy.shape), x.broadcast_to(dy.shape))


class SwiGLUGradient(Op):
    """(dy, gate, x) to the gradients of the gate and of x."""

    def infer(self, dy: TensorType, gate: TensorType, x: TensorType) -> tuple[TensorType, TensorType]:
        require_float(dy)
        require_type(gate, dy, "gate")
        require_type(x, dy, "gated input")
        return gate, x


class PRelu(FloatBinary):
    """(x, slope): x where it is positive, and slope times x elsewhere."""

    weight_kinds: ClassVar[Mapping[int, str]] = {1: "slope"}

    def gradient(self, dy: Value, y: Value, x: Value, slope: Value) -> tuple[Value, Value]:
        positive = dy.apply(ClipGradient(0, inf), x)
        negative = dy - positive
        return positive + negative * slope, negative * x


class Pow(Binary):
    def gradient(self, dy: Value, y: Value, base: Value, power: Value) -> tuple[Value, Value]:
        # A power of 0 stays 0 instead of becoming -1, or 0 to the 0 would have the slope 0 times infinity.
        lower = power - abs(power.sign())
        return dy * power * base.apply(self, lower), dy * y * base.clip(
            float(np.finfo(np.float32).tiny)
        ).log()


def _share_of_greater(dy: Value, a: Value, b: Value) -> Value:
    """Returns the gradient's share for the greater input. A tie is split evenly, as in PyTorch and JAX."""
    return dy * (0.5 + 0.5 * (a - b).sign())


class Maximum(Binary):
    """NaN wins."""

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        da = _share_of_greater(dy, a, b)
        return da, dy - da


class Minimum(Binary):
    """NaN wins."""

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        da = _share_of_greater(dy, b, a)
        return da, dy - da


class Atan2(FloatBinary):
    def gradient(self, dy: Value, angle: Value, y: Value, x: Value) -> tuple[Value, Value]:
        scaled = dy / (x * x + y * y)
        return scaled * x, -(scaled * y)


@dataclass(frozen=True)
class Remainder(Binary):
    """With the sign of the divisor, as in Python; or of the dividend, as in C, if `truncates`."""

    truncates: bool = False

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, dy * ((y - a) / b).apply(Round())
