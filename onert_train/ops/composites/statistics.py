"""Reductions and normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from onert_train.ir import BOOL, FLOAT32, FLOAT64, INT32
from onert_train.ops.base import inverse
from onert_train.ops.comparison import Equal
from onert_train.ops.composites.activations import power, select
from onert_train.ops.composites.lookups import opposite
from onert_train.ops.composites.shapes import reverse, take_range
from onert_train.ops.movement import Pad
from onert_train.ops.normalization import Normalize
from onert_train.ops.reduction import CumSum, Max
from onert_train.ops.value import Value


def widened(x: Value) -> Value:
    """Casts to a type fit for sums and squares: float32 for half precision, and float64 for integers."""
    return x.astype(np.promote_types(x.dtype, FLOAT32) if x.type.is_float else FLOAT64)


def reduce_max(x: Value, axes: Sequence[int] | None, keepdims: bool) -> Value:
    """Returns the maximum or, of booleans, whether any holds."""
    if x.dtype == BOOL:
        return x.astype(INT32).sum(axes, keepdims).astype(BOOL)
    return x.reduce(Max, axes, keepdims)


def reduce_min(x: Value, axes: Sequence[int] | None, keepdims: bool) -> Value:
    """Returns the minimum or, of booleans, whether all hold."""
    if x.dtype == BOOL:
        return (1 - (1 - x.astype(INT32)).sum(axes, keepdims).sign()).astype(BOOL)
    return opposite(opposite(x).reduce(Max, axes, keepdims))


def cumulative_sum(x: Value, axis: int, exclusive: bool, backwards: bool) -> Value:
    if backwards:
        return reverse(cumulative_sum(reverse(x, axis), axis, exclusive, False), axis)
    if exclusive:
        widths = tuple((int(each == axis), 0) for each in range(x.rank))
        x = take_range(x.apply(Pad(widths)), axis, range(x.shape[axis]))
    return x.apply(CumSum(axis))


def normalize(x: Value, axes: Sequence[int], epsilon: float, centers: bool = True) -> Value:
    """Scales `x` to a mean square of one over `axes`, after taking off its mean if `centers`."""
    reduced = sorted({x.axis(axis) for axis in axes})
    order = [*(axis for axis in range(x.rank) if axis not in reduced), *reduced]
    moved, kept = x.transpose(order), x.rank - len(reduced)
    rows = moved.reshape((*moved.shape[:kept], prod(moved.shape[kept:])))
    return rows.apply(Normalize(epsilon, centers)).reshape(moved.shape).transpose(inverse(order))


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """Returns `x` less its mean, the mean, and the variance. The reduced axes stay."""
    mean = x.mean(axes, keepdims=True)
    centered = x - mean
    return centered, mean, (centered * centered).mean(axes, keepdims=True)


def standardize(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Normalises in the layout that `x` has, for axes that are not the last."""
    centered, _, variance = moments(x, axes)
    return centered * (1 / (variance + epsilon).sqrt())


def root(x: Value, order: int) -> Value:
    """Takes a square root whose slope at zero is zero and not infinite, as for PyTorch's norms."""
    if order == 1:
        return x
    is_zero = x.apply(Equal(), 0)
    return select(is_zero, x.lift(0), power(select(is_zero, x.lift(1), x), 1 / order))


def norm(x: Value, axes: Sequence[int], order: int) -> Value:
    """Returns the norm over some axes, which stay."""
    return root(power(abs(x) if order % 2 else x, order).sum(axes, keepdims=True), order)


def local_response(x: Value, before: int, after: int, bias: float, alpha: float, beta: float) -> Value:
    """Computes x / (bias + alpha * the sum of its neighbours' squares) ^ beta along the last axis."""
    last, channels = x.rank - 1, x.shape[-1]
    before, after = min(before, channels), min(after, channels)
    squares = (x * x).apply(Pad((*[(0, 0)] * last, (before, after))))
    total = take_range(squares, last, range(channels))
    for start in range(1, before + after + 1):
        total = total + take_range(squares, last, range(start, start + channels))
    return x * ((bias + alpha * total).log() * -beta).exp()
