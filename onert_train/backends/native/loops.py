"""Lowers elementwise functions, data movement and reductions to strided loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from math import prod

import numpy as np

from onert_train.backends.native.commands import (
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
from onert_train.ir import INT32, Op, Shape
from onert_train.ops import elementwise, labels, movement, reduction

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
    movement.Copy: "copy",
    movement.BroadcastTo: "copy",
}
NO_PARAMETERS = reals(0, 0) + integers(0)


def _map(
    kernel: str,
    shape: Shape,
    views: Sequence[tuple[Tensor, Iterable[int]]],
    parameters: bytes = NO_PARAMETERS,
) -> Command:
    """A kernel of elementwise.h on views, each a start and strides. The first is the output."""
    steps = [*(view[1] for view in views), repeat(0), repeat(0)]
    levels = zip(shape, steps[0], steps[1], steps[2], strict=False)
    return Command(kernel, [view[0] for view in views], parameters + loop(levels), prod(shape))


def _dense(operand: int, shape: Shape, rank: int = 0) -> tuple[Tensor, list[int]]:
    return (operand, 0), strides(shape, rank)


def _part(operand: int, shape: Shape, ranges: Sequence[range]) -> tuple[Tensor, list[int]]:
    pairs = list(zip(ranges, strides(shape), strict=True))
    start = sum(taken.start * stride for taken, stride in pairs)
    return (operand, start), [taken.step * stride if len(taken) > 1 else 0 for taken, stride in pairs]


def copy(out: int, source: int, shape: Shape) -> Command:
    return _map("copy", shape, [_dense(out, shape), _dense(source, shape)])


@lowers(*FUNCTIONS)
def function(op: Op, site: Site) -> Iterator[Command]:
    shape, parameters = site.out_shape, NO_PARAMETERS
    if isinstance(op, elementwise.Clip | elementwise.ClipGradient):
        parameters = reals(op.low, op.high) + integers(0)
    inputs = [_dense(x, own, len(shape)) for x, own in zip(site.inputs, site.shapes, strict=True)]
    yield _map(FUNCTIONS[type(op)], shape, [_dense(site.out, shape), *inputs], parameters)


@lowers(movement.Transpose)
def transpose(op: movement.Transpose, site: Site) -> Iterator[Command]:
    start, steps = _dense(site.inputs[0], site.shapes[0])
    source = start, [steps[axis] for axis in op.order]
    yield _map("copy", site.out_shape, [_dense(site.out, site.out_shape), source])


@lowers(movement.Slice)
def take_slice(op: movement.Slice, site: Site) -> Iterator[Command]:
    source = _part(site.inputs[0], site.shapes[0], op.ranges)
    yield _map("copy", site.out_shape, [_dense(site.out, site.out_shape), source])


def _place(site: Site, position: int, ranges: Sequence[range]) -> Command:
    shape = site.shapes[position]
    return _map(
        "copy", shape, [_part(site.out, site.out_shape, ranges), _dense(site.inputs[position], shape)]
    )


def _fill(site: Site, ranges: Sequence[range], bits: int) -> Command:
    view = _part(site.out, site.out_shape, ranges)
    return _map("fill", tuple(map(len, ranges)), [view], reals(0, 0) + integers(bits))


@lowers(movement.SliceGradient)
def slice_gradient(op: movement.SliceGradient, site: Site) -> list[Command]:
    return [_fill(site, [range(size) for size in op.shape], 0), _place(site, 0, op.ranges)]


@lowers(movement.Pad)
def pad(op: movement.Pad, site: Site) -> Iterator[Command]:
    bits = int(np.array(op.fill).astype(site.dtype).view(INT32))
    ranges = [range(size) for size in site.out_shape]
    for axis, (before, after) in enumerate(op.widths):
        end = site.out_shape[axis] - after
        for border in filter(None, (range(before), range(end, end + after))):
            yield _fill(site, [*ranges[:axis], border, *ranges[axis + 1 :]], bits)
        ranges[axis] = range(before, end)
    yield _place(site, 0, ranges)


@lowers(movement.Concat)
def concatenate(op: movement.Concat, site: Site) -> Iterator[Command]:
    ranges, start = [range(size) for size in site.out_shape], 0
    for position, shape in enumerate(site.shapes):
        ranges[op.axis] = range(start, start + shape[op.axis])
        yield _place(site, position, ranges)
        start += shape[op.axis]


@lowers(reduction.Sum, reduction.Mean)
def reduce(op: reduction.Reduction, site: Site) -> Iterator[Command]:
    (shape,) = site.shapes
    # A summed axis is one with no stride in the output.
    *outer, (length, inner_kept, _, _) = merged(
        zip(shape, strides(site.out_shape), strides(shape), repeat(0))
    )
    kept: list[Level] = [level for level in outer if level[1]]
    summed: list[Level] = [level for level in outer if not level[1]]
    divisor = prod(shape[axis] for axis in op.axes) if isinstance(op, reduction.Mean) else 1
    parameters = b"".join([site.finish, reals(divisor), integers(length), loop(kept), loop(summed)])
    tensors = site.finishing((site.inputs[0], 0))
    yield Command("sum_columns" if inner_kept else "sum_rows", tensors, parameters, prod(shape))


@lowers(reduction.Softmax, reduction.LogSoftmax)
def softmax(op: reduction.AlongAxis, site: Site) -> Iterator[Command]:
    shape, log = site.out_shape, isinstance(op, reduction.LogSoftmax)
    parameters = integers(prod(shape[: op.axis]), shape[op.axis], prod(shape[op.axis + 1 :]), log)
    yield Command("softmax", [(site.out, 0), *site.whole_inputs()], parameters, 4 * prod(shape))


@lowers(labels.OneHot, labels.SameArgMax)
def label_rows(op: Op, site: Site) -> Iterator[Command]:
    kernel, shape = (
        ("one_hot", site.out_shape) if type(op) is labels.OneHot else ("same_argmax", site.shapes[0])
    )
    parameters = integers(prod(shape[:-1]), shape[-1])
    yield Command(kernel, [(site.out, 0), *site.whole_inputs()], parameters, prod(shape))
