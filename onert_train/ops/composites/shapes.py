"""Cutting, joining and rearranging."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from onert_train.ir import INT32
from onert_train.ir.errors import ShapeError
from onert_train.ir.limits import require_operations
from onert_train.ops.base import require_rank
from onert_train.ops.indexing import Gather
from onert_train.ops.movement import Concat, Slice
from onert_train.ops.value import Value


def take_range(x: Value, axis: int, taken: range) -> Value:
    whole = [range(size) for size in x.shape]
    if taken == whole[axis]:
        return x
    whole[axis] = taken
    return x.apply(Slice(tuple(whole)))


def reverse(x: Value, axis: int) -> Value:
    return take_range(x, axis, range(x.shape[axis])[::-1])


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    if min(sizes, default=0) < 0 or sum(sizes) != x.shape[axis]:
        raise ShapeError(f"the sizes {list(sizes)} do not add up to axis {axis} of {x.type}")
    return [
        take_range(x, axis, range(end - size, end))
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


def unstack(x: Value, axis: int) -> list[Value]:
    require_operations(2 * x.shape[axis])
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return [part.reshape(shape) for part in split(x, axis, [1] * x.shape[axis])]


def concat(parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise ShapeError("there is nothing to join")
    return parts[0] if len(parts) == 1 else parts[0].apply(Concat(axis), *parts[1:])


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x.transpose(order)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    require_rank(x.type, len(repeats), "input")
    for axis, count in enumerate(repeats):
        if count != 1:
            before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            spread = x.reshape((*before, 1, size, *after)).broadcast_to((*before, count, size, *after))
            x = spread.reshape((*before, count * size, *after))
    return x


def take(x: Value, axis: int, indices: Sequence[int] | np.ndarray) -> Value:
    """Gathers by indices that are known now."""
    return x.apply(Gather(axis), x.tracer.constant(np.array(indices, INT32)))


def never_trained(x: Value) -> Value:
    """Takes a constant's name, and with it the chance to be taken for a weight."""
    data = x.tracer.operands[x.index].data
    return x if data is None else x.tracer.constant(data)


def pad_with_self(x: Value, widths: Sequence[tuple[int, int]], mode: str) -> Value:
    """Pads in one of NumPy's modes: "reflect", "symmetric", "edge" or "wrap"."""
    require_rank(x.type, len(widths), "input")
    for axis, pair in enumerate(widths):
        if min(pair) < 0 or (max(pair) and not x.shape[axis]):
            raise ShapeError(f"axis {axis} of {x.type} cannot be padded by {list(pair)}")
        if max(pair):
            x.type.with_shape((*x.shape[:axis], x.shape[axis] + sum(pair), *x.shape[axis + 1 :])).check()
            x.tracer.reserve_table(x.shape[axis] + sum(pair))
            x = take(x, axis, np.pad(np.arange(x.shape[axis], dtype=INT32), pair, mode))  # type: ignore[call-overload]
    return x


def depth_to_space(x: Value, block: int, channels_outermost: bool = False) -> Value:
    """Spreads the depth of channels-last pixels, which is [rows, columns, channels] or [channels, rows, columns]."""
    require_rank(x.type, 4, "image")
    batch, height, width, depth = x.shape
    if block < 1 or depth % (block * block):
        raise ShapeError(f"the channels of {x.type} do not divide into blocks of {block}x{block}")
    channels = depth // (block * block)
    if channels_outermost:
        blocks = x.reshape((batch, height, width, channels, block, block)).transpose((0, 1, 4, 2, 5, 3))
    else:
        blocks = x.reshape((batch, height, width, block, block, channels)).transpose((0, 1, 3, 2, 4, 5))
    return blocks.reshape((batch, height * block, width * block, channels))


def space_to_depth(x: Value, block: int) -> Value:
    require_rank(x.type, 4, "image")
    batch, height, width, channels = x.shape
    if block < 1 or height % block or width % block:
        raise ShapeError(f"{x.type} does not divide into blocks of {block}x{block}")
    blocks = x.reshape((batch, height // block, block, width // block, block, channels))
    return blocks.transpose((0, 1, 3, 2, 4, 5)).reshape((batch, height // block, width // block, -1))
