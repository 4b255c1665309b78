"""Operators that cut, repeat, mirror and make tensors."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, isfinite

import numpy as np

from onert_train.formats.importing.tracing import integers, known_shape, scalar
from onert_train.formats.tflite.operators.movement import padding_widths
from onert_train.formats.tflite.operators.registry import Site, integer, operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import INT32
from onert_train.ir.errors import FileError, ShapeError
from onert_train.ops.base import broadcast_shape
from onert_train.ops.composites import shapes
from onert_train.ops.value import Value

_MIRRORS = {0: "reflect", 1: "symmetric"}


@operator("SPLIT")
def split(options: Table, axis: Value, x: Value, *, site: Site) -> Sequence[Value]:
    at, count = x.axis(integer(axis, "axis")), len(site.outputs)
    return shapes.split(x, at, [x.shape[at] // max(count, 1)] * count)


@operator("SPLIT_V")
def split_v(options: Table, x: Value, sizes: Value, axis: Value) -> Sequence[Value]:
    at, given = x.axis(integer(axis, "axis")), integers(sizes, "sizes")
    if given.count(-1) == 1:
        given[given.index(-1)] = x.shape[at] - sum(given) - 1
    return shapes.split(x, at, given)


@operator("UNPACK", Options("UnpackOptions", 64, num="i", axis="i"))
def unpack(options: Table, x: Value, *, site: Site) -> Sequence[Value]:
    axis = x.axis(options["axis"])
    if x.shape[axis] != len(site.outputs):
        raise ShapeError(f"axis {axis} of {x.type} does not have {len(site.outputs)} elements")
    return shapes.unstack(x, axis)


@operator("TILE")
def tile(options: Table, x: Value, repeats: Value) -> Value:
    return shapes.tile(x, integers(repeats, "repeats"))


@operator("REVERSE_V2")
def reverse(options: Table, x: Value, axes: Value) -> Value:
    for axis in sorted(set(map(x.axis, integers(axes, "axes")))):
        x = shapes.reverse(x, axis)
    return x


@operator("MIRROR_PAD", Options("MirrorPadOptions", 77, mode="b"))
def mirror_pad(options: Table, x: Value, padding: Value) -> Value:
    if options["mode"] not in _MIRRORS:
        raise FileError(f"there is no mode {options['mode']}")
    return shapes.pad_with_self(x, padding_widths(padding, x.rank), _MIRRORS[options["mode"]])


@operator("BROADCAST_TO")
def broadcast_to(options: Table, x: Value, shape: Value) -> Value:
    return x.broadcast_to(tuple(integers(shape, "shape")))


@operator("BROADCAST_ARGS")
def broadcast_args(options: Table, a: Value, b: Value) -> Value:
    return a.lift(np.array(broadcast_shape(tuple(integers(a, "shape")), tuple(integers(b, "shape")))))


@operator("FILL")
def fill(options: Table, shape: Value, value: Value) -> Value:
    return value.reshape(()).broadcast_to(tuple(integers(shape, "shape")))


@operator("ZEROS_LIKE")
def zeros_like(options: Table, x: Value) -> Value:
    return x.lift(0).broadcast_to(known_shape(x))


@operator("RANK")
def rank(options: Table, x: Value) -> Value:
    return x.tracer.constant(np.array(len(known_shape(x)), INT32))


@operator("RANGE")
def range_(options: Table, start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "step")
    # In the operator's own precision, which decides whether the last element is there.
    steps = float(start.dtype.type(last - first) / start.dtype.type(step)) if step else -1.0
    if not isfinite(steps) or steps < 0:
        raise ShapeError(f"steps of {step:g} do not lead from {first:g} to {last:g}")
    return start.lift(first + step * start.tracer.counting(ceil(steps)))
