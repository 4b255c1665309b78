"""Lowers elementwise functions, data movement and reductions to strided loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat
from math import prod
from typing import TypeAlias

import numpy as np

from onert_train.backends.native.commands import (
    ELEMENT_BYTES,
    MAX_TENSORS,
    Command,
    Level,
    Site,
    Tensor,
    integers,
    loop,
    lowers,
    merged,
    reals,
    strides,
)
from onert_train.backends.native.scalars import as_bits, scalar_command
from onert_train.ir import BOOL, FLOAT32, DType, Op, Shape
from onert_train.ops import comparison, elementwise, labels, maths, movement, reduction
from onert_train.ops.composites import cross_entropy

# Where a tensor's part starts, and its strides.
View: TypeAlias = tuple[Tensor, Sequence[int]]

FUNCTIONS: dict[type[Op], str] = {
    elementwise.Add: "add",
    elementwise.BiasAdd: "add",
    elementwise.Sub: "subtract",
    elementwise.Mul: "multiply",
    elementwise.Div: "divide",
    elementwise.Neg: "negate",
    elementwise.Abs: "absolute",
    elementwise.Sign: "sign",
    elementwise.Sqrt: "square_root",
    elementwise.Exp: "exponential",
    elementwise.Log: "logarithm",
    elementwise.Sigmoid: "sigmoid",
    elementwise.Softplus: "softplus",
    elementwise.Clip: "clip",
    elementwise.ClipGradient: "clip_gradient",
    maths.Tanh: "tanh",
    maths.Erf: "erf",
    maths.Sin: "sine",
    maths.Cos: "cosine",
    maths.Floor: "floor",
    maths.Round: "round",
    maths.Maximum: "maximum",
    maths.Minimum: "minimum",
    maths.Pow: "power",
    maths.PRelu: "prelu",
    maths.Atan2: "atan2",
    maths.Remainder: "modulo",
    maths.SwiGLU: "swiglu",
}
VARIANTS: dict[Op, str] = {maths.Remainder(truncates=True): "remainder"}
# What the scalar kernel does, for any of its element types that no vector kernel takes.
SCALAR_FUNCTIONS: dict[type[Op], str] = {
    elementwise.Cast: "copy",
    elementwise.Add: "add",
    elementwise.Sub: "subtract",
    elementwise.Mul: "multiply",
    maths.Minimum: "minimum",
    maths.Maximum: "maximum",
    comparison.Less: "less",
    comparison.LessEqual: "less_equal",
    comparison.Equal: "equal",
    comparison.And: "minimum",
    comparison.Or: "maximum",
    comparison.Not: "not",
}
_MANY_ROWS = 16  # Enough for threads to share a copy by whole rows.
NO_PARAMETERS = reals(0, 0) + integers(0)


def _map(
    kernel: str,
    shape: Shape,
    views: Sequence[View],
    parameters: bytes = NO_PARAMETERS,
) -> Command:
    """Calls a kernel of elementwise.h on views, each a start and strides. The first is the output."""
    return Command(kernel, [view[0] for view in views], parameters + loop(_levels(shape, views)), prod(shape))


def _levels(shape: Shape, views: Sequence[View]) -> list[Level]:
    steps = [*(view[1] for view in views), repeat(0), repeat(0)]
    return list(zip(shape, steps[0], steps[1], steps[2], strict=False))


def _scalar(
    function: str, shape: Shape, views: Sequence[View], dtypes: Sequence[DType], fill: int = 0
) -> Command:
    return scalar_command(function, [view[0] for view in views], dtypes, _levels(shape, views), fill)


def _side_by_side(out: Tensor, rows: int, stride: int, parts: Sequence[tuple[Tensor, int, int]]) -> Command:
    """Copies the rows of some parts, each a start, a length and a stride, next to each other."""
    parameters = integers(rows, stride, len(parts), *(size for part in parts for size in part[1:]))
    return Command(
        "concat", [out, *(part[0] for part in parts)], parameters, rows * sum(part[1] for part in parts)
    )


def _move(dtype: DType, shape: Shape, out: View, source: View) -> Command:
    if dtype.itemsize != ELEMENT_BYTES:
        return _scalar("copy", shape, [out, source], [as_bits(dtype)] * 2)
    *outer, (columns, out_step, in_stride, _) = merged(_levels(shape, [out, source]))
    if len(outer) == 1 and out_step == in_stride == 1 and outer[0][0] >= _MANY_ROWS:
        return _side_by_side(out[0], *outer[0][:2], [(source[0], columns, outer[0][2])])
    along = next((level for level in outer if level[2] == 1), None)
    if along is None or out_step != 1 or in_stride in (0, 1):
        return _map("copy", shape, [out, source])
    outer.remove(along)
    parameters = integers(along[0], columns, along[1], in_stride) + loop(outer)
    return Command("transpose", [out[0], source[0]], parameters, prod(shape))


def _dense(operand: int, shape: Shape, rank: int = 0) -> tuple[Tensor, list[int]]:
    return (operand, 0), strides(shape, rank)


def _part(operand: int, shape: Shape, ranges: Sequence[range]) -> tuple[Tensor, list[int]]:
    pairs = list(zip(ranges, strides(shape), strict=True))
    start = sum(taken.start * stride for taken, stride in pairs)
    return (operand, start), [taken.step * stride if len(taken) > 1 else 0 for taken, stride in pairs]


def copy(out: int, source: int, shape: Shape, dtype: DType) -> Command:
    return _move(dtype, shape, _dense(out, shape), _dense(source, shape))


def _broadcast(site: Site) -> list[View]:
    """Returns the output, then each input broadcast to it."""
    pairs = zip((site.out, *site.inputs), (site.out_shape, *site.shapes), strict=True)
    return [_dense(x, shape, len(site.out_shape)) for x, shape in pairs]


@lowers(movement.Copy, movement.BroadcastTo, elementwise.StopGradient)
def broadcast(op: Op, site: Site) -> Iterator[Command]:
    yield _move(site.dtype, site.out_shape, *_broadcast(site))


@lowers(comparison.Select)
def select(op: comparison.Select, site: Site) -> Iterator[Command]:
    (out, condition, a, b), bits = _broadcast(site), as_bits(site.out_dtype)
    yield _move(bits, site.out_shape, out, b)
    yield _scalar("copy_where", site.out_shape, [out, a, condition], [bits, bits, BOOL])


@lowers(*FUNCTIONS, *SCALAR_FUNCTIONS)
def function(op: Op, site: Site) -> Iterator[Command]:
    shape, parameters = site.out_shape, NO_PARAMETERS
    if isinstance(op, elementwise.Clip | elementwise.ClipGradient):
        parameters = reals(op.low, op.high) + integers(0)
    if type(op) in FUNCTIONS and site.dtype == FLOAT32:
        yield _map(VARIANTS.get(op) or FUNCTIONS[type(op)], shape, _broadcast(site), parameters)
    else:
        yield _scalar(SCALAR_FUNCTIONS[type(op)], shape, _broadcast(site), [site.out_dtype, *site.dtypes])


@lowers(movement.Transpose)
def transpose(op: movement.Transpose, site: Site) -> Iterator[Command]:
    start, steps = _dense(site.inputs[0], site.shapes[0])
    source = start, [steps[axis] for axis in op.order]
    yield _move(site.dtype, site.out_shape, _dense(site.out, site.out_shape), source)


@lowers(movement.Slice)
def take_slice(op: movement.Slice, site: Site) -> Iterator[Command]:
    source = _part(site.inputs[0], site.shapes[0], op.ranges)
    yield _move(site.dtype, site.out_shape, _dense(site.out, site.out_shape), source)


def _place(site: Site, position: int, ranges: Sequence[range]) -> Command:
    shape = site.shapes[position]
    return _move(
        site.dtype, shape, _part(site.out, site.out_shape, ranges), _dense(site.inputs[position], shape)
    )


def _fill(site: Site, ranges: Sequence[range], bits: int) -> Command:
    view, shape = _part(site.out, site.out_shape, ranges), tuple(map(len, ranges))
    if site.dtype.itemsize != ELEMENT_BYTES:
        return _scalar("fill", shape, [view], [as_bits(site.dtype)], bits)
    return _map("fill", shape, [view], reals(0, 0) + integers(bits))


@lowers(movement.SliceGradient)
def slice_gradient(op: movement.SliceGradient, site: Site) -> list[Command]:
    return [_fill(site, [range(size) for size in op.shape], 0), _place(site, 0, op.ranges)]


@lowers(movement.Pad)
def pad(op: movement.Pad, site: Site) -> Iterator[Command]:
    bits = int(np.array(op.fill).astype(site.dtype).view(as_bits(site.dtype)))
    ranges = [range(size) for size in site.out_shape]
    for axis, (before, after) in enumerate(op.widths):
        end = site.out_shape[axis] - after
        for border in filter(None, (range(before), range(end, end + after))):
            yield _fill(site, [*ranges[:axis], border, *ranges[axis + 1 :]], bits)
        ranges[axis] = range(before, end)
    yield _place(site, 0, ranges)


@lowers(movement.Concat)
def concatenate(op: movement.Concat, site: Site) -> Iterator[Command]:
    rows, stride = prod(site.out_shape[: op.axis]), prod(site.out_shape[op.axis :])
    if site.dtype.itemsize == ELEMENT_BYTES and len(site.inputs) < MAX_TENSORS and rows >= _MANY_ROWS:
        lengths = [prod(shape[op.axis :]) for shape in site.shapes]
        parts = list(zip(site.whole_inputs(), lengths, lengths, strict=True))
        yield _side_by_side((site.out, 0), rows, stride, parts)
        return
    ranges, start = [range(size) for size in site.out_shape], 0
    for position, shape in enumerate(site.shapes):
        ranges[op.axis] = range(start, start + shape[op.axis])
        yield _place(site, position, ranges)
        start += shape[op.axis]


@lowers(reduction.Sum, reduction.Mean, reduction.Max)
def reduce(op: reduction.Reduction, site: Site) -> Iterator[Command]:
    (shape,) = site.shapes
    # A summed axis is one with no stride in the output.
    *outer, (length, inner_kept, _, _) = merged(
        zip(shape, strides(site.out_shape), strides(shape), repeat(0))
    )
    kept: list[Level] = [level for level in outer if level[1]]
    summed: list[Level] = [level for level in outer if not level[1]]
    divisor = prod(shape[axis] for axis in op.axes) if isinstance(op, reduction.Mean) else 1
    parameters = b"".join([site.post_ops, reals(divisor), integers(length), loop(kept), loop(summed)])
    tensors = site.with_post_ops((site.inputs[0], 0))
    kernel = "max" if isinstance(op, reduction.Max) else "sum"
    yield Command(f"{kernel}_columns" if inner_kept else f"{kernel}_rows", tensors, parameters, prod(shape))


@lowers(reduction.Softmax, reduction.LogSoftmax)
def softmax(op: reduction.AlongAxis, site: Site) -> Iterator[Command]:
    shape, log = site.out_shape, isinstance(op, reduction.LogSoftmax)
    parameters = integers(prod(shape[: op.axis]), shape[op.axis], prod(shape[op.axis + 1 :]), log)
    yield Command("softmax", [(site.out, 0), *site.whole_inputs()], parameters, 4 * prod(shape))


@lowers(maths.SwiGLUGradient)
def swiglu_gradient(op: maths.SwiGLUGradient, site: Site) -> Iterator[Command]:
    tensors, size = [(x, 0) for x in (*site.outputs, *site.inputs)], prod(site.out_shape)
    yield Command("swiglu_gradient", tensors, integers(size), 2 * size, writes=2)


_LABEL_KERNELS = {
    labels.OneHot: "one_hot",
    labels.SameArgMax: "same_argmax",
    labels.IsArgMax: "is_argmax",
    cross_entropy.CrossEntropy: "cross_entropy",
    cross_entropy.CrossEntropyGradient: "cross_entropy_gradient",
}


@lowers(*_LABEL_KERNELS)
def label_rows(op: Op, site: Site) -> Iterator[Command]:
    shape = site.out_shape if type(op) is labels.OneHot else site.shapes[0]
    parameters = integers(prod(shape[:-1]), shape[-1])
    yield Command(
        _LABEL_KERNELS[type(op)], [(site.out, 0), *site.whole_inputs()], parameters, 4 * prod(shape)
    )
