"""Operators that move elements, and those that compute with shapes."""

from __future__ import annotations

import numpy as np

from onert_train.formats.importing.tracing import integers, known_shape, scalar
from onert_train.formats.tflite.operators.registry import activate, integer, operator
from onert_train.formats.tflite.parsing.schema import SHARED_TYPES, Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import INT32, INT64
from onert_train.ir.errors import FileError, ShapeError
from onert_train.ops.movement import Concat, Pad, Slice
from onert_train.ops.value import Value


@operator("SHAPE", Options("ShapeOptions", 55, out_type="b"))
def shape(options: Table, x: Value) -> Value:
    dtype = INT64 if SHARED_TYPES.get(options["out_type"]) == "INT64" else INT32
    return x.tracer.constant(np.array(known_shape(x), dtype))


@operator("RESHAPE", Options("ReshapeOptions", 17, new_shape="[i]"))
def reshape(options: Table, x: Value, sizes: Value | None = None) -> Value:
    if sizes is not None and sizes.rank == 1:
        return x.reshape(integers(sizes, "shape"))
    # Old converters wrote a scalar's shape as [0].
    return x.reshape(() if options["new_shape"] == (0,) else options["new_shape"])


@operator("SQUEEZE", Options("SqueezeOptions", 30, squeeze_dims="[i]"))
def squeeze(options: Table, x: Value) -> Value:
    ones = {axis for axis, size in enumerate(x.shape) if size == 1}
    axes = set(map(x.axis, options["squeeze_dims"])) or ones
    if not axes <= ones:
        raise ShapeError(f"the axes {sorted(axes)} of {x.type} do not all have size 1")
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in axes)


@operator("EXPAND_DIMS")
def expand_dims(options: Table, x: Value, axis: Value) -> Value:
    return _with_new_axis(x, integer(axis, "axis"))


@operator("TRANSPOSE")
def transpose(options: Table, x: Value, order: Value) -> Value:
    return x.transpose(integers(order, "order of axes"))


@operator("CONCATENATION", Options("ConcatenationOptions", 10, axis="i", fused_activation_function="b"))
def concatenation(options: Table, first: Value, *rest: Value) -> Value:
    return activate(options, first.apply(Concat(first.axis(options["axis"])), *rest))


@operator("PACK", Options("PackOptions", 59, values_count="i", axis="i"))
def pack(options: Table, first: Value, *rest: Value) -> Value:
    if options["values_count"] != 1 + len(rest):
        raise FileError(f"it has {1 + len(rest)} input(s), but its options say {options['values_count']}")
    if any(x.shape != first.shape for x in rest):
        raise ShapeError(f"the inputs must all have the shape of the first, {first.type}")
    head, *tail = (_with_new_axis(x, options["axis"]) for x in (first, *rest))
    return head.apply(Concat(head.axis(options["axis"])), *tail)


@operator("PAD")
@operator("PADV2")
def pad(options: Table, x: Value, padding: Value, fill: Value | None = None) -> Value:
    if fill is not None and fill.dtype != x.dtype:
        raise ShapeError(f"{x.type} cannot be padded with {fill.type}")
    widths = padding_widths(padding, x.rank)
    return x.apply(Pad(widths, 0.0 if fill is None else scalar(fill, "padding value")))


def padding_widths(padding: Value, axes: int) -> tuple[tuple[int, int], ...]:
    if padding.shape != (axes, 2):
        raise ShapeError(f"the padding must have shape [{axes}, 2], but is {padding.type}")
    widths = integers(padding, "padding")
    return tuple(zip(widths[::2], widths[1::2], strict=True))


@operator("SLICE")
def slice_(options: Table, x: Value, begin: Value, size: Value) -> Value:
    starts, sizes = integers(begin, "start"), integers(size, "size")
    if not len(starts) == len(sizes) == x.rank or min(sizes, default=0) < -1:
        raise ShapeError(f"the start {starts} and the size {sizes} do not fit {x.type}")
    spans = zip(starts, sizes, x.shape, strict=True)
    return x.apply(
        Slice(tuple(range(at, whole if count == -1 else at + count) for at, count, whole in spans))
    )


STRIDED_SLICE = Options(
    "StridedSliceOptions",
    32,
    begin_mask="i",
    end_mask="i",
    ellipsis_mask="i",
    new_axis_mask="i",
    shrink_axis_mask="i",
    offset="?",
)


@operator("STRIDED_SLICE", STRIDED_SLICE)
def strided_slice(options: Table, x: Value, begin: Value, end: Value, strides: Value) -> Value:
    starts, stops, steps = integers(begin, "start"), integers(end, "end"), integers(strides, "stride")
    if not len(starts) == len(stops) == len(steps):
        raise ShapeError(f"start, end and stride differ in length: {begin.type}, {end.type}, {strides.type}")

    def entries(mask: str) -> set[int]:
        return {entry for entry in range(len(starts)) if options[mask] >> entry & 1}

    ellipsis, shrunk = entries("ellipsis_mask"), entries("shrink_axis_mask")
    new, open_start, open_stop = (
        entries("new_axis_mask") - ellipsis,
        entries("begin_mask"),
        entries("end_mask"),
    )
    unmentioned = x.rank - (len(starts) - len(new) - len(ellipsis))
    if unmentioned < 0 or len(ellipsis) > 1:
        raise ShapeError(f"{len(starts)} indices, {len(ellipsis)} of them ellipses, do not fit {x.type}")
    ranges = [range(size) for size in x.shape]
    sizes: list[int] = []
    axis = 0
    for entry, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if entry in ellipsis:
            sizes += x.shape[axis : axis + unmentioned]
            axis += unmentioned
            continue
        if entry in new:
            sizes.append(1)
            continue
        if step == 0:
            raise ShapeError(f"the strides {steps} include zero")
        first = None if entry in open_start else start
        if entry in shrunk:
            ranges[axis] = _single(ranges[axis], first or 0)
        else:
            last = None if entry in open_stop else stop + start * options["offset"]
            ranges[axis] = ranges[axis][first:last:step]
            sizes.append(len(ranges[axis]))
        axis += 1
    return x.apply(Slice(tuple(ranges))).reshape((*sizes, *x.shape[axis:]))


def _single(whole: range, index: int) -> range:
    if not -len(whole) <= index < len(whole):
        raise ShapeError(f"index {index} is outside an axis of size {len(whole)}")
    return range(whole[index], whole[index] + 1)


def _with_new_axis(x: Value, axis: int) -> Value:
    if not -x.rank - 1 <= axis <= x.rank:
        raise ShapeError(f"a new axis of {x.type} cannot stand at {axis}")
    at = axis % (x.rank + 1)
    return x.reshape((*x.shape[:at], 1, *x.shape[at:]))
