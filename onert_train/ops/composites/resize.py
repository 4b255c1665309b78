"""Resizing. Formats differ only in where they take each output from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np

from onert_train.ir import INT32, Array
from onert_train.ops.composite import Composite
from onert_train.ops.composites.shapes import take
from onert_train.ops.indexing import ScatterAdd
from onert_train.ops.value import Value

# Two axes are resized at once while that reads no more than this for each output.
_MOST_JOINT_TAPS = 16


@dataclass(frozen=True)
class Taps:
    """Along an axis of `size`, output i is the sum over `count` taps t of weights[t, i] * x[indices[t, i]]."""

    size: int
    count: int
    # Bytes, since operations are compared and hashed.
    index_bytes: bytes = field(repr=False)
    weight_bytes: bytes = field(repr=False)

    @staticmethod
    def of(size: int, indices: Array, weights: Array) -> Taps:
        """Makes the edges repeat, and drops the taps that have no weight."""
        used = np.count_nonzero(weights, 1) > 0
        used[0] |= not used.any()
        inside = np.clip(indices[used], 0, size - 1).astype(INT32)
        return Taps(size, len(inside), inside.tobytes(), weights[used].astype(float).tobytes())

    @property
    def indices(self) -> Array:
        return np.frombuffer(self.index_bytes, INT32).reshape(self.count, -1)

    @property
    def weights(self) -> Array:
        return np.frombuffer(self.weight_bytes).reshape(self.count, -1)


def nearest(size: int, sources: Array) -> Taps:
    """Copies each output from its position in `sources`."""
    return Taps.of(size, sources.astype(np.int64)[None], np.ones((1, len(sources))))


def linear(size: int, sources: Array) -> Taps:
    """Interpolates each output at its fractional position in `sources`."""
    below = np.floor(sources)
    weights = np.stack([1 - (sources - below), sources - below])
    return Taps.of(size, below.astype(np.int64) + np.arange(2)[:, None], weights)


@dataclass(frozen=True)
class Resample(Composite):
    """Applies taps along `axis` and, if there are two sets, along the next. Its gradient is its transpose."""

    axis: int
    taps: tuple[Taps, ...]
    transposed: bool = False

    def decompose(self, x: Value) -> Value:
        for axis, taps in enumerate(self.taps, self.axis):
            pairs = zip(taps.indices, taps.weights, strict=True)
            x = reduce(add, [self._term(x, axis, taps.size, *pair) for pair in pairs])
        return x

    def _term(self, x: Value, axis: int, size: int, indices: Array, weights: Array) -> Value:
        moves = len(indices) != size or not np.array_equal(indices, np.arange(size))
        if moves and not self.transposed:
            x = take(x, axis, indices)
        if (weights != 1).any():
            x = x * weights.reshape((-1, *(1,) * (x.rank - 1 - axis)))
        if moves and self.transposed:
            x = x.apply(ScatterAdd(axis, size), x.tracer.constant(indices))
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.apply(replace(self, transposed=not self.transposed)),)


def resample(x: Value, taps_by_axis: Mapping[int, Taps]) -> Value:
    waiting = dict(sorted(taps_by_axis.items()))
    while waiting:
        taps = [waiting.pop(axis := next(iter(waiting)))]
        if axis + 1 in waiting and taps[0].count * waiting[axis + 1].count <= _MOST_JOINT_TAPS:
            taps.append(waiting.pop(axis + 1))
        x = x.apply(Resample(axis, tuple(taps)))
    return x
