"""Sampling an image at positions that the model computes."""

from __future__ import annotations

from functools import reduce
from itertools import product
from math import prod
from operator import add, mul

from onert_train.formats.onnx.operators.attributes import choice
from onert_train.formats.onnx.operators.images import channels_first, channels_last
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import INT64
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.comparison import Equal
from onert_train.ops.composites import lookups
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.shapes import unstack
from onert_train.ops.composites.statistics import widened
from onert_train.ops.maths import Floor, Remainder, Round
from onert_train.ops.value import Value

_CUBIC = -0.75


@operator("GridSample")
def grid_sample(node: Node, x: Value, grid: Value) -> Value:
    sizes = x.shape[2:]
    if not sizes or 0 in sizes or grid.rank != x.rank or grid.shape[-1] != len(sizes):
        raise ShapeError(f"the grid {grid.type} does not give positions in {x.type}")
    if len(sizes) > 3 or not x.type.is_float:
        raise UnsupportedError(f"it samples {x.type}; only floats in up to 3 dimensions are supported")
    pixels = channels_last(widened(x)).reshape((x.shape[0], prod(sizes), x.shape[1]))
    # The grid names the last axis first.
    coordinates = unstack(grid.astype(pixels.dtype), grid.rank - 1)[::-1]
    along_axes = [_taps(node, at, size) for at, size in zip(coordinates, sizes, strict=True)]
    terms = []
    for corner in product(*along_axes):
        flat = reduce(add, [index * prod(sizes[axis + 1 :]) for axis, (index, _) in enumerate(corner)])
        weight = reduce(mul, [share for _, share in corner])
        terms.append(lookups.gather(pixels, flat, 1, batch_axes=1) * weight.reshape((*weight.shape, 1)))
    return channels_first(reduce(add, terms)).astype(x.dtype)


def _taps(node: Node, coordinate: Value, size: int) -> list[tuple[Value, Value]]:
    """Returns the indices that are read along one axis, each with its weight."""
    margin = 0.0 if node.int("align_corners", 0) else 0.5
    extent = size - 1 + 2 * margin
    at = (coordinate + 1) * (extent / 2) - margin
    mode = choice(node, "mode", "linear", "bilinear", "nearest", "cubic", "bicubic")
    padding = choice(node, "padding_mode", "zeros", "border", "reflection")
    first = at.apply(Round() if mode == "nearest" else Floor())
    t = at - first
    if mode == "nearest":
        weights = {0: at.lift(1).broadcast_to(at.shape)}
    elif mode.endswith("linear"):
        weights = {0: 1 - t, 1: t}
    else:
        weights = {-1: _far(1 + t), 0: _near(t), 1: _near(1 - t), 2: _far(2 - t)}
    taps = []
    for offset, weight in weights.items():
        place = first + offset
        if padding == "reflection" and extent:
            place = extent - abs((place + margin).apply(Remainder(), 2 * extent) - extent) - margin
        inside = place.clip(0, size - 1)
        share = select(inside.apply(Equal(), place), weight, 0) if padding == "zeros" else weight
        taps.append((inside.astype(INT64).maximum(0), share))  # NaN becomes a negative integer.
    return taps


def _near(d: Value) -> Value:
    return ((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1


def _far(d: Value) -> Value:
    return _CUBIC * (((d - 5) * d + 8) * d - 4)
