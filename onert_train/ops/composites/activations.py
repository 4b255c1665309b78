"""Activations and elementwise functions."""

from __future__ import annotations

from onert_train.ops.comparison import Less, Select
from onert_train.ops.elementwise import Div, Sigmoid
from onert_train.ops.maths import Floor, Pow, PRelu, Remainder, Tanh
from onert_train.ops.value import Value

_LARGEST_PRODUCT = 4


def select(condition: Value, a: Value, b: Value | float) -> Value:
    return condition.apply(Select(), a, a.lift(b))


def sigmoid(x: Value) -> Value:
    return x.apply(Sigmoid())


def tanh(x: Value) -> Value:
    return x.apply(Tanh())


def leaky_relu(x: Value, slope: float) -> Value:
    return x.apply(PRelu(), slope)


def elu(x: Value, alpha: float = 1.0) -> Value:
    # The slope at 0 is the exponential's, and exp never sees a positive number, so it cannot overflow.
    positive = x.clip(0.0)
    return positive + alpha * ((x - positive).exp() - 1)


def hard_sigmoid(x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return (x * slope + offset).clip(0.0, 1.0)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


def ceil(x: Value) -> Value:
    return -(-x).apply(Floor())


def floor_divide(a: Value, b: Value) -> Value:
    return (a / b).apply(Floor()) if a.type.is_float else (a - a.apply(Remainder(), b)).apply(Div(), b)


def threshold(x: Value, limit: float) -> Value:
    """Keeps x where it is above `limit`, and gives zero elsewhere."""
    return select(x.lift(limit).apply(Less(), x), x, 0)


def power(x: Value, exponent: float) -> Value:
    """Raises to a power. Common exponents become products and roots, which are faster and more exact."""
    if exponent == 0.5 and x.type.is_float:
        return x.sqrt()
    if exponent not in range(1, _LARGEST_PRODUCT + 1):
        return x.apply(Pow(), exponent)
    result = x
    for _ in range(int(exponent) - 1):
        result = result * x
    return result
