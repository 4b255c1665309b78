"""Convolutions and pools over [batch, depth, height, width, channels], made of their 2-D kin.

A window has two parts: `depth` slides along the depth and is one wide, and `plane` slides over each frame.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from math import prod
from operator import add

from onert_train.ir.errors import ShapeError
from onert_train.ir.limits import require_operations
from onert_train.ops.base import require_rank
from onert_train.ops.composites.shapes import concat, split, take_range
from onert_train.ops.convolution import Conv2D, Conv2DInputGradient, DepthwiseConv2D
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.movement import Pad, SliceGradient
from onert_train.ops.value import Value
from onert_train.ops.window import Pair, Window


def frames(x: Value) -> Value:
    """Views a volume as one image for each of its frames."""
    require_rank(x.type, 5, "volume")
    return x.reshape((prod(x.shape[:2]), *x.shape[2:]))


def columns(x: Value) -> Value:
    """Views a volume as an image whose rows are its frames."""
    require_rank(x.type, 5, "volume")
    return x.reshape((*x.shape[:2], prod(x.shape[2:4]), x.shape[4]))


def pool(x: Value, over_plane: Callable[[Value], Value], over_depth: Callable[[Value], Value]) -> Value:
    """Pools each frame and then across frames, which gives the maximum or mean of the whole window."""
    planes = over_plane(frames(x))
    y = over_depth(columns(planes.reshape((*x.shape[:2], *planes.shape[1:]))))
    return y.reshape((*y.shape[:2], *planes.shape[1:]))


def convolve(x: Value, w: Value, bias: Value | None, depth: Window, plane: Window, groups: int = 1) -> Value:
    """Applies a filter of [outputs, depth, height, width, inputs / groups]."""
    require_rank(x.type, 5, "volume")
    steps, is_depthwise = _steps(x, depth, x.shape[1]), 1 < groups == x.shape[4]
    shape = (x.shape[0], steps, *plane.output(x.type.with_shape((1, *x.shape[2:])), w.shape[0]).shape[1:])
    if groups < 1 or x.shape[4] != w.shape[4] * groups:
        raise ShapeError(f"the filter {w.type} does not fit the channels of {x.type} in {groups} group(s)")

    def slide(image: Value, kernel: Value, window: Window) -> Value:
        if is_depthwise:
            return image.apply(DepthwiseConv2D(window), kernel.transpose((3, 1, 2, 0)))
        return image.apply(Conv2D(window, groups), kernel)

    if plane.size == (1, 1):
        if any(map(any, plane.padding)):
            x = x.apply(Pad(((0, 0), (0, 0), *plane.padding, (0, 0))))
        for axis, stride in enumerate(plane.stride, 2):
            x = take_range(x, axis, range(x.shape[axis])[::stride])
        return _biased(slide(columns(x), columns(w), depth), bias).reshape(shape)
    if any(depth.padding[0]):
        x = x.apply(Pad(((0, 0), depth.padding[0], (0, 0), (0, 0), (0, 0))))
    seen = [take_range(x, 1, each) for each in _taps(depth, steps)]
    if is_depthwise:
        kernels = (each.reshape((w.shape[0], *w.shape[2:])) for each in split(w, 1, [1] * len(seen)))
        y = reduce(add, (slide(frames(a), b, plane) for a, b in zip(seen, kernels, strict=True)))
    else:
        # With the depth's taps side by side as channels, one convolution does all the arithmetic.
        image = (x.shape[0] * steps, *x.shape[2:4])
        joined = concat([each.reshape((*image, groups, w.shape[4])) for each in seen], 4)
        y = slide(joined.reshape((*image, len(seen) * x.shape[4])), _taps_as_channels(w), plane)
    return _biased(y, bias).reshape(shape)


def convolve_transposed(
    x: Value, w: Value, depth: Window, plane: Window, length: int, image: Pair, groups: int = 1
) -> Value:
    """Transposes `convolve` over a volume of `length` frames of the size `image`."""
    planes = frames(x).apply(Conv2DInputGradient(plane, image, groups), _taps_as_channels(w))
    (batch, steps), channels = x.shape[:2], groups * w.shape[4]
    if _steps(x, depth, length) != steps:
        raise ShapeError(f"{x.type} does not have the depth that gives {length} frames")
    taps, (before, after) = _taps(depth, steps), depth.padding[0]
    parts = split(planes.reshape((batch, steps, *image, groups, -1)), 5, [w.shape[4]] * len(taps))
    padded = (batch, before + length + after, *image, channels)
    placed = (
        part.reshape((batch, steps, *image, channels)).apply(
            SliceGradient((range(batch), each, *map(range, padded[2:])), padded)
        )
        for part, each in zip(parts, taps, strict=True)
    )
    return take_range(reduce(add, placed), 1, range(before, before + length))


def _steps(x: Value, depth: Window, length: int) -> int:
    return depth.output(x.type.with_shape((1, length, 1, 1)), 1).shape[1]


def _taps(depth: Window, steps: int) -> list[range]:
    """Lists the padded frames that each tap along the depth reads."""
    require_operations(4 * depth.size[0])
    stride, starts = depth.stride[0], range(0, depth.span(0), depth.dilation[0])
    return [range(start, start + (steps - 1) * stride + 1, stride) for start in starts]


def _taps_as_channels(w: Value) -> Value:
    outputs, depth, height, width, inputs = w.shape
    return w.transpose((0, 2, 3, 1, 4)).reshape((outputs, height, width, depth * inputs))


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y.apply(BiasAdd(), bias.astype(y.dtype))
