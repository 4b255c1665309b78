"""The many kinds of gather and scatter, through one of each on a flattened tensor."""

from __future__ import annotations

from math import prod

import numpy as np

from onert_train.ir import INT64, Shape
from onert_train.ir.errors import ShapeError
from onert_train.ops.comparison import Less
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.shapes import move_axis, take_range, unstack
from onert_train.ops.indexing import ArgSort, Gather, ScatterAdd
from onert_train.ops.value import Value


def _checked(indices: Value, size: int) -> Value:
    """The indices counted from the front. Once flattened, one out of range would land on another element."""
    return indices.tracer.constant(np.arange(size, dtype=INT64)).apply(Gather(0), indices)


def _positions(like: Value, shape: Shape, axis: int) -> Value:
    """The position along `axis`, ready to broadcast against `shape`."""
    aligned = [size if each == axis else 1 for each, size in enumerate(shape)]
    return like.tracer.constant(np.arange(shape[axis], dtype=INT64).reshape(aligned))


def _flat(coordinates: list[Value], sizes: Shape) -> Value:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = flat * size + coordinate
    return flat


def _flat_nd(shape: Shape, indices: Value, batch_axes: int) -> tuple[Value, int]:
    """For tuples along the last axis of `indices`: each one's row, and how many axes of `shape` make the rows."""
    depth = batch_axes + (indices.shape[-1] if indices.rank else 0)
    if not 0 <= batch_axes < min(depth, indices.rank) or depth > len(shape):
        raise ShapeError(f"the indices {indices.type} do not address a tensor of shape {list(shape)}")
    if indices.shape[:batch_axes] != shape[:batch_axes]:
        raise ShapeError(
            f"the indices {indices.type} must start with the first {batch_axes} sizes of {list(shape)}"
        )
    batch = [_positions(indices, indices.shape[:-1], axis) for axis in range(batch_axes)]
    given = map(_checked, unstack(indices, indices.rank - 1), shape[batch_axes:depth])
    return _flat([*batch, *given], shape[:depth]), depth


def _flat_elements(shape: Shape, indices: Value, axis: int) -> Value:
    others = [each for each in range(len(shape)) if each != axis]
    if indices.rank != len(shape) or any(indices.shape[each] > shape[each] for each in others):
        raise ShapeError(f"the indices {indices.type} do not fit in a tensor of shape {list(shape)}")
    coordinates = [_positions(indices, indices.shape, each) for each in others]
    coordinates.insert(axis, _checked(indices, shape[axis]))
    return _flat(coordinates, shape)


def _rows(x: Value, depth: int) -> Value:
    return x.reshape((prod(x.shape[:depth]), *x.shape[depth:]))


def gather(x: Value, indices: Value, axis: int, batch_axes: int = 0) -> Value:
    """Each item of the first `batch_axes` axes of `x` has its own indices."""
    if not batch_axes:
        return x.apply(Gather(axis), indices)
    if not 0 < batch_axes <= min(axis, indices.rank):
        raise ShapeError(f"{batch_axes} batch axes do not fit before axis {axis} and in {indices.type}")
    picked = gather_nd(move_axis(x, axis, batch_axes), indices.reshape((*indices.shape, 1)), batch_axes)
    between = range(indices.rank, indices.rank + axis - batch_axes)
    order = (
        *range(batch_axes),
        *between,
        *range(batch_axes, indices.rank),
        *range(between.stop, picked.rank),
    )
    return picked.transpose(order)


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    if batch_axes == 0 and indices.shape[-1:] == (1,):
        return x.apply(Gather(0), indices.reshape(indices.shape[:-1]))
    flat, depth = _flat_nd(x.shape, indices, batch_axes)
    return _rows(x, depth).apply(Gather(0), flat)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's take_along_axis."""
    return _rows(x, x.rank).apply(Gather(0), _flat_elements(x.shape, indices, axis))


def _scatter(x: Value, flat: Value, depth: int, updates: Value, adds: bool) -> Value:
    scatter = ScatterAdd(0, prod(x.shape[:depth]))
    placed = updates.apply(scatter, flat).reshape(x.shape)
    if adds:
        return x + placed
    hits = flat.lift(np.ones(flat.shape)).apply(scatter, flat)
    hits = hits.reshape((*x.shape[:depth], *(1,) * (x.rank - depth)))
    return select(hits.lift(0).apply(Less(), hits), placed, x)


def scatter_nd(x: Value, indices: Value, updates: Value, adds: bool) -> Value:
    """Adds the updates to `x`, or replaces its elements; then no index may occur twice."""
    return _scatter(x, *_flat_nd(x.shape, indices, 0), updates, adds)


def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, adds: bool) -> Value:
    return _scatter(x, _flat_elements(x.shape, indices, axis), x.rank, updates, adds)


def top_k(x: Value, count: int, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """The values in order, and their int64 positions."""
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"axis {axis} of {x.type} does not have {count} elements")
    positions = take_range((x if largest else opposite(x)).apply(ArgSort(axis)), axis, range(count))
    return gather_elements(x, positions, axis), positions


def opposite(x: Value) -> Value:
    """Reverses the order of any numbers, without overflow. It undoes itself."""
    return -x if x.type.is_float else (np.iinfo(x.dtype).max if x.dtype.kind == "u" else -1) - x
