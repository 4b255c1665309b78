"""Operators that resize images, or trade their pixels for channels or samples."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

import numpy as np

from onert_train.formats.importing.tracing import MAX_ATTRIBUTE_LENGTH, integers
from onert_train.formats.tflite.operators.movement import padding_widths
from onert_train.formats.tflite.operators.registry import operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import ShapeError
from onert_train.ops.composites import resize, shapes
from onert_train.ops.movement import Pad
from onert_train.ops.value import Value
from onert_train.ops.window import image_size

BILINEAR = Options(
    "ResizeBilinearOptions", 15, new_height="i", new_width="i", align_corners="?", half_pixel_centers="?"
)
NEAREST = Options("ResizeNearestNeighborOptions", 74, align_corners="?", half_pixel_centers="?")


@operator("RESIZE_BILINEAR", BILINEAR)
def resize_bilinear(options: Table, x: Value, size: Value) -> Value:
    y = x if x.type.is_float else x.astype(FLOAT32)
    shift = 0.5 * options["half_pixel_centers"]
    y = resize.resample(
        y, {axis: resize.linear(x.shape[axis], at - shift) for axis, at in _positions(options, x, size)}
    )
    return y if x.type.is_float else (y + 0.5 * y.sign()).astype(x.dtype)


@operator("RESIZE_NEAREST_NEIGHBOR", NEAREST)
def resize_nearest_neighbor(options: Table, x: Value, size: Value) -> Value:
    shift, positions = 0.5 * options["align_corners"], _positions(options, x, size)
    return resize.resample(
        x, {axis: resize.nearest(x.shape[axis], np.floor(at + shift)) for axis, at in positions}
    )


def _positions(options: Table, x: Value, size: Value) -> Iterator[tuple[int, Array]]:
    """Returns where each output lies in the input. In float32, whose rounding decides ties in LiteRT."""
    old_sizes, new_sizes = image_size(x.type), integers(size, "size")
    if len(new_sizes) != 2 or not 0 < min(*old_sizes, *new_sizes) <= max(new_sizes) <= MAX_ATTRIBUTE_LENGTH:
        raise ShapeError(f"{x.type} cannot be resized to {new_sizes}")
    for axis, old, new in zip((1, 2), old_sizes, new_sizes, strict=True):
        corner = int(options["align_corners"] and new > 1)
        scale = np.float32(old - corner) / np.float32(new - corner)
        yield (
            axis,
            (x.tracer.counting(new, np.dtype(np.float32)) + 0.5 * options["half_pixel_centers"]) * scale,
        )


@operator("DEPTH_TO_SPACE", Options("DepthToSpaceOptions", 94, block_size="i"))
def depth_to_space(options: Table, x: Value) -> Value:
    return shapes.depth_to_space(x, options["block_size"])


@operator("SPACE_TO_DEPTH", Options("SpaceToDepthOptions", 19, block_size="i"))
def space_to_depth(options: Table, x: Value) -> Value:
    return shapes.space_to_depth(x, options["block_size"])


@operator("SPACE_TO_BATCH_ND")
def space_to_batch(options: Table, x: Value, block: Value, padding: Value) -> Value:
    steps = _block(x, block)
    count = len(steps)
    x = x.apply(Pad(((0, 0), *padding_widths(padding, count), *[(0, 0)] * (x.rank - 1 - count))))
    sizes, rest = [size // step for size, step in zip(x.shape[1:], steps, strict=False)], x.shape[1 + count :]
    tiled = x.reshape((x.shape[0], *(n for pair in zip(sizes, steps, strict=True) for n in pair), *rest))
    within, across = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    moved = tiled.transpose((*within, 0, *across, *range(2 * count + 1, tiled.rank)))
    return moved.reshape((prod(steps) * x.shape[0], *sizes, *rest))


@operator("BATCH_TO_SPACE_ND")
def batch_to_space(options: Table, x: Value, block: Value, crops: Value) -> Value:
    steps = _block(x, block)
    count, batch = len(steps), x.shape[0] // prod(steps)
    tiled = x.reshape((*steps, batch, *x.shape[1:]))
    pairs = (each for axis in range(count) for each in (count + 1 + axis, axis))
    moved = tiled.transpose((count, *pairs, *range(2 * count + 1, tiled.rank)))
    sizes = (size * step for size, step in zip(x.shape[1:], steps, strict=False))
    y = moved.reshape((batch, *sizes, *x.shape[1 + count :]))
    for axis, (before, after) in enumerate(padding_widths(crops, count), 1):
        y = shapes.take_range(y, axis, range(before, y.shape[axis] - after))
    return y


def _block(x: Value, block: Value) -> list[int]:
    steps = integers(block, "block shape")
    if not 0 < len(steps) < x.rank or min(steps) < 1:
        raise ShapeError(f"the block shape {steps} does not fit {x.type}")
    return steps
