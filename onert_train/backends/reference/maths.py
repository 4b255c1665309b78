"""Elementwise functions beyond plain arithmetic."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onert_train.backends.reference.registry import ArrayLibrary, kernel, kernels
from onert_train.ir import Array
from onert_train.ops import maths

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_ACTIVATIONS = maths.Gelu, maths.Silu, maths.HardSwish, maths.LeakyRelu

kernels(
    {
        maths.Tanh: lambda xp, op, x: xp.tanh(x),
        maths.Erf: lambda xp, op, x: _erf(xp, x),
        maths.Sin: lambda xp, op, x: xp.sin(x),
        maths.Cos: lambda xp, op, x: xp.cos(x),
        maths.Floor: lambda xp, op, x: xp.floor(x),
        maths.Round: lambda xp, op, x: xp.rint(x),
        **dict.fromkeys(_ACTIVATIONS, lambda xp, op, x: x * _gate(xp, op, x)),
        maths.SwiGLU: lambda xp, op, gate, x: gate * _sigmoid(xp, gate) * x,
        maths.PRelu: lambda xp, op, x, slope: xp.where(x > 0, x, slope * x),
        maths.Maximum: lambda xp, op, a, b: xp.maximum(a, b),
        maths.Minimum: lambda xp, op, a, b: xp.minimum(a, b),
        maths.Atan2: lambda xp, op, y, x: xp.arctan2(y, x),
        maths.Remainder: lambda xp, op, a, b: xp.fmod(a, b) if op.truncates else xp.remainder(a, b),
    }
)


def _erf(xp: ArrayLibrary, x: Array) -> Any:
    if xp is not np:
        from jax.lax import erf

        return erf(x)
    # NumPy has none.
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _sigmoid(xp: ArrayLibrary, x: Array) -> Any:
    return 1 / (1 + xp.exp(-x))


@kernel(maths.SwiGLUGradient)
def swiglu_gradient(xp: ArrayLibrary, op: maths.SwiGLUGradient, dy: Array, gate: Array, x: Array) -> Any:
    share = _sigmoid(xp, gate)
    return dy * share * x * (1 + gate * (1 - share)), dy * share * gate


def _gate(xp: ArrayLibrary, op: maths.Activation, x: Array) -> Any:
    match op:
        case maths.Silu(beta):
            return _sigmoid(xp, beta * x)
        case maths.LeakyRelu(alpha):
            return xp.where(x > 0, 1, xp.asarray(alpha, x.dtype))
        case maths.Gelu(approximate=True):
            return 0.5 + 0.5 * xp.tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))
        case maths.Gelu():
            return 0.5 + 0.5 * _erf(xp, x * math.sqrt(0.5))
    return xp.clip(x + 3, 0, 6) / 6


@kernel(maths.Slope)
def slope(xp: ArrayLibrary, op: maths.Slope, x: Array) -> Any:
    gate = _gate(xp, op.activation, x)
    match op.activation:
        case maths.Silu(beta):
            rate = beta * gate * (1 - gate)
        case maths.Gelu(approximate=True):
            rate = 2 * gate * (1 - gate) * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
        case maths.Gelu():
            rate = xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        case maths.LeakyRelu():
            return gate
        case _:
            rate = (xp.abs(x) < 3).astype(x.dtype) / 6
    return gate + x * rate


@kernel(maths.Pow)
def power(xp: ArrayLibrary, op: maths.Pow, base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        return xp.power(base, exponent)
    # An integer to a negative power is a fraction, which is cut to 0 unless the base is 1 or -1.
    return xp.where((exponent < 0) & (xp.abs(base) != 1), 0, xp.power(base, xp.abs(exponent)))
