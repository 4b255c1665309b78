"""Operators that take or place elements by index."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from operator import add

import numpy as np

from onert_train.formats.importing.tracing import integers
from onert_train.formats.tflite.operators.registry import integer, operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import INT32
from onert_train.ir.errors import ShapeError
from onert_train.ops.comparison import Equal
from onert_train.ops.composites import lookups, statistics
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.shapes import move_axis, take_range, unstack
from onert_train.ops.indexing import ScatterAdd
from onert_train.ops.reduction import Prod
from onert_train.ops.value import Value


@operator("GATHER", Options("GatherOptions", 23, axis="i", batch_dims="i"))
def gather(options: Table, x: Value, indices: Value) -> Value:
    batch_axes = options["batch_dims"] + (indices.rank if options["batch_dims"] < 0 else 0)
    return lookups.gather(x, indices, x.axis(options["axis"]), batch_axes)


@operator("GATHER_ND")
def gather_nd(options: Table, x: Value, indices: Value) -> Value:
    return lookups.gather_nd(x, indices)


@operator("EMBEDDING_LOOKUP")
def embedding_lookup(options: Table, indices: Value, table: Value) -> Value:
    return lookups.gather(table, indices, 0)


@operator("SCATTER_ND")
def scatter_nd(options: Table, indices: Value, updates: Value, shape: Value) -> Value:
    zeros = updates.lift(0).broadcast_to(tuple(integers(shape, "shape")))
    return lookups.scatter_nd(zeros, indices, updates, add)


@operator("ONE_HOT", Options("OneHotOptions", 61, axis="i"))
def one_hot(options: Table, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    hot = select(_matches(indices, integer(depth, "depth")), on.reshape(()), off.reshape(()))
    return move_axis(hot, indices.rank, hot.axis(options["axis"]))


@operator("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(options: Table, x: Value, update: Value, starts: Value) -> Value:
    """Keeps the starts as data, so that a cache's position can change without a new plan."""
    sizes = list(zip(x.shape, update.shape, strict=False))
    if update.rank != x.rank or starts.shape != (x.rank,) or any(part > whole for whole, part in sizes):
        raise ShapeError(f"the update {update.type} at {starts.type} does not fit in {x.type}")
    if not update.type.size:
        return x
    for axis, (start, (whole, part)) in enumerate(zip(unstack(starts, 0), sizes, strict=True)):
        if part < whole:
            offsets = x.tracer.counting(whole) - start.maximum(0).minimum(whole - part)
            nearest = offsets.maximum(0).minimum(part - 1)
            is_inside = offsets.apply(Equal(), nearest).reshape((whole, *(1,) * (x.rank - 1 - axis)))
            # What this axis leaves alone: x along the axes done so far, and its window along the others.
            kept = x
            for later in range(axis + 1, x.rank):
                kept = _window(kept, later, take_range(starts, 0, range(later, later + 1)), sizes[later][1])
            update = select(is_inside, lookups.gather(update, nearest, axis), kept)
    return update


def _window(x: Value, axis: int, start: Value, size: int) -> Value:
    if size == x.shape[axis]:
        return x
    return lookups.gather(x, x.tracer.counting(size) + start.maximum(0).minimum(x.shape[axis] - size), axis)


@operator("SEGMENT_SUM")
def segment_sum(options: Table, x: Value, segments: Value) -> Value:
    return x.apply(ScatterAdd(0, max(integers(segments, "segments"), default=-1) + 1), segments)


@operator("UNSORTED_SEGMENT_SUM")
def unsorted_segment_sum(options: Table, x: Value, segments: Value, count: Value) -> Value:
    # Negative segments are dropped, by way of one more row.
    size = integer(count, "number of segments")
    return take_range(x.apply(ScatterAdd(0, size + 1), segments.maximum(-1)), 0, range(size))


def _register_segments(
    kind: str, reduce: Callable[[Value], Value], neutral: Callable[[Value], float]
) -> None:
    @operator(kind)
    def by_segment(options: Table, x: Value, segments: Value, count: Value) -> Value:
        if x.shape[: segments.rank] != segments.shape or x.dtype.kind not in "if":
            raise ShapeError(f"the segments {segments.type} do not fit {x.type}")
        rows, rest = prod(segments.shape), x.shape[segments.rank :]
        size = integer(count, "number of segments")
        belongs = _matches(segments, size).reshape((rows, size, *(1,) * len(rest)))
        return reduce(select(belongs, x.reshape((rows, 1, *rest)), neutral(x)))


def _limits(x: Value) -> tuple[float, float]:
    limits = np.finfo(x.dtype) if x.type.is_float else np.iinfo(x.dtype)
    return limits.min, limits.max


_register_segments(
    "UNSORTED_SEGMENT_MAX", lambda x: statistics.reduce_max(x, [0], False), lambda x: _limits(x)[0]
)
_register_segments(
    "UNSORTED_SEGMENT_MIN", lambda x: statistics.reduce_min(x, [0], False), lambda x: _limits(x)[1]
)
_register_segments("UNSORTED_SEGMENT_PROD", lambda x: x.reduce(Prod, [0], False), lambda x: 1)


def _matches(indices: Value, count: int) -> Value:
    """Tells, along a new last axis, whether the index is 0, 1 and so on."""
    indices.type.with_shape((count,)).check()
    return indices.reshape((*indices.shape, 1)).apply(Equal(), indices.tracer.counting(count, INT32))
