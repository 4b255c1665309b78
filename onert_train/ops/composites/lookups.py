"""The many kinds of gather and scatter, through one of each on a flattened tensor."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from operator import add
from typing import TypeAlias

import numpy as np

from onert_train.ir import Shape
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_type
from onert_train.ops.comparison import And, Equal, Less
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.shapes import move_axis, take, take_range, unstack
from onert_train.ops.indexing import ArgSort, Gather, ScatterAdd
from onert_train.ops.movement import Pad
from onert_train.ops.value import Value

Combine: TypeAlias = Callable[[Value, Value], Value]


def _checked(indices: Value, size: int) -> Value:
    """Counts indices from the front, and checks them: once flattened, a bad one would hit another element."""
    return indices.tracer.constant(indices.tracer.counting(size)).apply(Gather(0), indices)


def positions(like: Value, shape: Shape, axis: int) -> Value:
    """Returns the position along `axis`, ready to broadcast against `shape`."""
    aligned = [size if each == axis else 1 for each, size in enumerate(shape)]
    return like.tracer.constant(like.tracer.counting(shape[axis]).reshape(aligned))


def _flat(coordinates: list[Value], sizes: Shape) -> Value:
    flat = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:], strict=True):
        flat = flat * size + coordinate
    return flat


def _flat_nd(shape: Shape, indices: Value, batch_axes: int) -> tuple[Value, int]:
    """Returns the row of each tuple along the last axis of `indices`, and how many axes make the rows."""
    depth = batch_axes + (indices.shape[-1] if indices.rank else 0)
    if not 0 <= batch_axes < min(depth, indices.rank) or depth > len(shape):
        raise ShapeError(f"the indices {indices.type} do not address a tensor of shape {list(shape)}")
    if indices.shape[:batch_axes] != shape[:batch_axes]:
        raise ShapeError(
            f"the indices {indices.type} must start with the first {batch_axes} sizes of {list(shape)}"
        )
    batch = [positions(indices, indices.shape[:-1], axis) for axis in range(batch_axes)]
    given = map(_checked, unstack(indices, indices.rank - 1), shape[batch_axes:depth])
    return _flat([*batch, *given], shape[:depth]), depth


def _flat_elements(shape: Shape, indices: Value, axis: int) -> Value:
    others = [each for each in range(len(shape)) if each != axis]
    if indices.rank != len(shape) or any(indices.shape[each] > shape[each] for each in others):
        raise ShapeError(f"the indices {indices.type} do not fit in a tensor of shape {list(shape)}")
    coordinates = [positions(indices, indices.shape, each) for each in others]
    coordinates.insert(axis, _checked(indices, shape[axis]))
    return _flat(coordinates, shape)


def _rows(x: Value, depth: int) -> Value:
    return x.reshape((prod(x.shape[:depth]), *x.shape[depth:]))


def gather(x: Value, indices: Value, axis: int, batch_axes: int = 0) -> Value:
    """Gathers along an axis. Each item of the first `batch_axes` axes of `x` has its own indices."""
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


def _scatter(x: Value, flat: Value, depth: int, updates: Value, combine: Combine | None) -> Value:
    rows, count, inner = _rows(x, depth), flat.type.size, x.shape[depth:]
    require_type(updates.type, x.type.with_shape((*flat.shape, *inner)), "updates")
    scatter = ScatterAdd(0, rows.shape[0])
    if combine is add:
        return x + updates.apply(scatter, flat).reshape(x.shape)
    if not count:
        return x
    # Sorted, the updates of one row are neighbours, and keep their order.
    order = flat.reshape(count).apply(ArgSort(0))
    targets, new = gather(flat.reshape(count), order, 0), gather(updates.reshape((count, *inner)), order, 0)
    at, aligned = x.tracer.counting(count), (-1, *(1,) * len(inner))
    if combine is not None:
        # A scan by doubling, after which the last update of each row has taken in the others.
        for step in range((count - 1).bit_length()):
            x.tracer.reserve_table(count)
            earlier = np.maximum(at - 2**step, 0)
            joins = targets.apply(Equal(), take(targets, 0, earlier))
            joins = joins.apply(And(), x.tracer.constant(at >= 2**step))
            new = select(joins.reshape(aligned), combine(take(new, 0, earlier), new), new)
    following = take_range(targets.apply(Pad(((0, 1),), -1)), 0, range(1, count + 1))
    last = select(following.apply(Less(), targets), targets.lift(at + 1), 0).apply(scatter, targets) - 1
    placed = gather(new, last, 0)
    is_hit = last.lift(-1).apply(Less(), last).reshape(aligned)
    return select(is_hit, placed if combine is None else combine(rows, placed), rows).reshape(x.shape)


def scatter_nd(x: Value, indices: Value, updates: Value, combine: Combine | None) -> Value:
    """Combines each update with its element of `x`. Without `combine`, the last update replaces it."""
    return _scatter(x, *_flat_nd(x.shape, indices, 0), updates, combine)


def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, combine: Combine | None) -> Value:
    return _scatter(x, _flat_elements(x.shape, indices, axis), x.rank, updates, combine)


def top_k(x: Value, count: int, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """Returns the values in order, and their int64 positions."""
    if not 0 <= count <= x.shape[axis]:
        raise ShapeError(f"axis {axis} of {x.type} does not have {count} elements")
    order = take_range((x if largest else opposite(x)).apply(ArgSort(axis)), axis, range(count))
    return gather_elements(x, order, axis), order


def opposite(x: Value) -> Value:
    """Reverses the order of any numbers, without overflow. It undoes itself."""
    return -x if x.type.is_float else (np.iinfo(x.dtype).max if x.dtype.kind == "u" else -1) - x
