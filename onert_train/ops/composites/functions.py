"""Inverse trigonometric and hyperbolic functions, in forms that keep their precision near zero."""

from __future__ import annotations

from onert_train.ops.comparison import Less
from onert_train.ops.composites.activations import select
from onert_train.ops.maths import Atan2
from onert_train.ops.value import Value


def asin(x: Value) -> Value:
    return x.apply(Atan2(), ((1 - x) * (1 + x)).sqrt())


def acos(x: Value) -> Value:
    return ((1 - x) * (1 + x)).sqrt().apply(Atan2(), x)


def cosh(x: Value) -> Value:
    return 0.5 * (x.exp() + (-x).exp())


def asinh(x: Value) -> Value:
    # Not Sign and Abs, whose slopes at zero are zero.
    sign = select(x.apply(Less(), 0), x.lift(-1), 1)
    return sign * log1p(sign * x + x * x / (1 + (1 + x * x).sqrt()))


def acosh(x: Value) -> Value:
    return log1p(x - 1 + (x - 1).sqrt() * (x + 1).sqrt())


def atanh(x: Value) -> Value:
    return 0.5 * (log1p(x) - log1p(-x))


def expm1(x: Value) -> Value:
    return (0.5 * x).tanh() * (x.exp() + 1)


def log1p(x: Value) -> Value:
    # The second term gives back what rounding took from 1 + x. It is zero at the bounds.
    small = x.clip(-0.5, 0.5)
    rounded = 1 + small
    return (1 + x).log() + (small - (rounded - 1)) / rounded
