"""Resizing, one axis at a time. Formats differ only in where they take each output from."""

from __future__ import annotations

from functools import reduce
from operator import add

import numpy as np

from onert_train.ir import Array
from onert_train.ops.composites.shapes import take
from onert_train.ops.value import Value


def resample(x: Value, axis: int, indices: Array, weights: Array | None = None) -> Value:
    """Makes output `i` the sum over taps `t` of `weights[t, i] * x[indices[t, i]]`. Edges repeat."""
    inside = np.clip(indices, 0, x.shape[axis] - 1)
    aligned = (-1, *(1,) * (x.rank - 1 - axis))
    terms: list[Value] = []
    for tap, positions in enumerate(inside):
        if weights is not None and terms and not weights[tap].any():
            continue
        is_identity = len(positions) == x.shape[axis] and np.array_equal(positions, np.arange(len(positions)))
        term = x if is_identity else take(x, axis, positions)
        terms.append(
            term if weights is None or (weights[tap] == 1).all() else term * weights[tap].reshape(aligned)
        )
    result: Value = reduce(add, terms)
    return result


def nearest(x: Value, axis: int, sources: Array) -> Value:
    """Copies each output from its position in `sources`."""
    return resample(x, axis, sources.astype(np.int64)[None])


def linear(x: Value, axis: int, sources: Array) -> Value:
    """Interpolates each output at its fractional position in `sources`."""
    below = np.floor(sources)
    return resample(
        x,
        axis,
        below.astype(np.int64) + np.arange(2)[:, None],
        np.stack([1 - (sources - below), sources - below]),
    )
