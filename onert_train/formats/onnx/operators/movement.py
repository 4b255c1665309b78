"""Operators that rearrange, cut, join and pad."""

from __future__ import annotations

from math import prod

from onert_train.formats.importing.tracing import integers, scalar
from onert_train.formats.onnx.operators.attributes import choice, listed
from onert_train.formats.onnx.operators.images import channels_first, channels_last
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir.errors import ShapeError
from onert_train.ir.types import ceil_div
from onert_train.ops.base import broadcast_shape, require_rank
from onert_train.ops.composites import shapes
from onert_train.ops.movement import Pad, Slice
from onert_train.ops.value import Value


@operator("Reshape")
def reshape(node: Node, x: Value, shape: Value) -> Value:
    sizes = integers(shape, "shape")
    if not node.int("allowzero", 0):
        sizes = [size or x.shape[x.axis(axis)] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@operator("Flatten")
def flatten(node: Node, x: Value) -> Value:
    axis = node.int("axis", 1)
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshape((prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    ones = {axis for axis, size in enumerate(x.shape) if size == 1}
    chosen = set(map(x.axis, listed(node, "axes", axes))) or ones
    if not chosen <= ones:
        raise ShapeError(f"the axes {sorted(chosen)} of {x.type} do not all have size 1")
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in chosen)


@operator("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    given = listed(node, "axes", axes)
    rank = x.rank + len(given)
    chosen = {axis % rank for axis in given if -rank <= axis < rank}
    if len(chosen) != len(given):
        raise ShapeError(f"{given} are not distinct axes of a result of rank {rank}")
    sizes = iter(x.shape)
    return x.reshape([1 if axis in chosen else next(sizes) for axis in range(rank)])


@operator("Transpose")
def transpose(node: Node, x: Value) -> Value:
    return x.transpose(node.ints("perm", ()) or range(x.rank)[::-1])


@operator("Concat")
def concat(node: Node, first: Value, *rest: Value) -> Value:
    # PyTorch joins an empty vector to a tensor of any rank.
    parts = [part for part in (first, *rest) if part.shape != (0,)] or [first]
    axis = parts[0].axis(node.int("axis"))
    # An empty cache has no batch axis that could be followed.
    return shapes.concat([x for x in parts if x.shape[axis : axis + 1] != (0,)] or parts, axis)


@operator("Split")
def split(node: Node, x: Value, sizes: Value | None = None) -> list[Value]:
    axis, parts = x.axis(node.int("axis", 0)), listed(node, "split", sizes)
    if not parts:
        count, total = max(len(node.outputs), 1), x.shape[axis]
        each = ceil_div(total, count)
        parts = [min(each, max(total - each * part, 0)) for part in range(count)]
    return shapes.split(x, axis, parts)


@operator("Slice")
def slice_(
    node: Node,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    firsts, lasts = listed(node, "starts", starts), listed(node, "ends", ends)
    along = listed(node, "axes", axes) or range(len(firsts))
    strides = listed(node, "steps", steps) or [1] * len(firsts)
    if not len(firsts) == len(lasts) == len(along) == len(strides) or 0 in strides:
        raise ShapeError("it needs a start, an end and a step other than 0 for each of its axes")
    whole = [range(size) for size in x.shape]
    taken = whole.copy()
    for axis, first, last, step in zip(map(x.axis, along), firsts, lasts, strides, strict=True):
        # Unlike Python's, a backward slice that starts before the first element starts at it.
        indices = whole[axis][max(first, -x.shape[axis]) : last : step]
        taken[axis] = indices if len(indices) > 1 else range(sum(indices), sum(indices) + len(indices))
    return x if taken == whole else x.apply(Slice(tuple(taken)))


@operator("Expand")
def expand(node: Node, x: Value, shape: Value) -> Value:
    return x.broadcast_to(broadcast_shape(x.shape, tuple(integers(shape, "shape"))))


@operator("Tile")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    return shapes.tile(x, integers(repeats, "repeats"))


@operator("Pad")
def pad(
    node: Node, x: Value, pads: Value | None = None, fill: Value | None = None, axes: Value | None = None
) -> Value:
    amounts, along = listed(node, "pads", pads), listed(node, "axes", axes) or range(x.rank)
    if len(amounts) != 2 * len(along):
        raise ShapeError(f"it needs two pads for each of {len(along)} axes, but has {len(amounts)}")
    widths = [(0, 0)] * x.rank
    for position, axis in enumerate(map(x.axis, along)):
        widths[axis] = amounts[position], amounts[len(along) + position]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    mode = choice(node, "mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        number = scalar(fill, "fill") if fill is not None and fill.type.size else node.float("value", 0.0)
        return _cropped(x.apply(Pad(tuple(added), number)) if any(map(any, added)) else x, widths)
    x = _cropped(x, widths)
    if x.rank in (3, 4) and not any(added[1]):
        return channels_first(shapes.pad_with_self(channels_last(x), [added[0], *added[2:], added[1]], mode))
    return shapes.pad_with_self(x, added, mode)


def _cropped(x: Value, widths: list[tuple[int, int]]) -> Value:
    for axis, (before, after) in enumerate(widths):
        start, stop = max(-before, 0), x.shape[axis] + min(after, 0)
        if start > stop:
            raise ShapeError(f"the pads {[before, after]} remove more than axis {axis} of {x.type} holds")
        x = shapes.take_range(x, axis, range(start, stop))
    return x


@operator("DepthToSpace")
def depth_to_space(node: Node, x: Value) -> Value:
    require_rank(x.type, 4, "image")
    channels_outermost = choice(node, "mode", "DCR", "CRD") == "CRD"
    return channels_first(shapes.depth_to_space(channels_last(x), node.int("blocksize"), channels_outermost))


@operator("SpaceToDepth")
def space_to_depth(node: Node, x: Value) -> Value:
    require_rank(x.type, 4, "image")
    y = shapes.space_to_depth(channels_last(x), node.int("blocksize"))
    if choice(node, "mode", "DCR", "CRD") == "CRD":
        y = y.reshape((*y.shape[:3], -1, x.shape[1])).transpose((0, 1, 2, 4, 3)).reshape(y.shape)
    return channels_first(y)
