"""Lowers the three passes of a convolution to GEMMs over an image with a border of zeros."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from onert_train.backends.native import winograd
from onert_train.backends.native.blocking import panel_width
from onert_train.backends.native.commands import Command, Site, Tensor, integers, lowers
from onert_train.backends.native.fused import Fused
from onert_train.backends.native.gemm import gemm, partial_sums_size
from onert_train.backends.native.library import Isa
from onert_train.backends.native.sweeps import Sweep, backward, forward
from onert_train.ir import Graph, Op, Operation, Shape
from onert_train.ir.types import round_up
from onert_train.ops.convolution import Conv2D, Conv2DFilterGradient, Conv2DInputGradient


class Bordered(NamedTuple):
    """An operation's first input, grown until every tap of its sweeps lies inside."""

    ys: list[Sweep]
    xs: list[Sweep]
    shape: Shape
    top: int
    left: int

    @staticmethod
    def of(op: Op, inputs: Sequence[Shape], output: Shape) -> Bordered:
        assert isinstance(op, Conv2D | Conv2DFilterGradient | Conv2DInputGradient)
        image = inputs[0]
        if isinstance(op, Conv2DInputGradient):
            ys, xs = map(backward, forward(op.window, output, image))
        else:
            y, x = forward(op.window, image, output if isinstance(op, Conv2D) else inputs[1])
            ys, xs = [y], [x]
        (top, height), (left, width) = _extent(ys), _extent(xs)
        return Bordered(ys, xs, (image[0], height, width, image[3]), top, left)

    @property
    def strides(self) -> tuple[int, int, int]:
        _, height, width, channels = self.shape
        return height * width * channels, width * channels, channels

    def fill(self, site: Site) -> Iterator[Command]:
        if site.scratch is not None and self.shape != site.shapes[0]:
            images, height, width, channels = site.shapes[0]
            rows = (images, height, self.top, self.shape[1])
            parameters = integers(*rows, width * channels, self.left * channels, self.shape[2] * channels)
            yield Command("pad_image", [(site.scratch, 0), (site.inputs[0], 0)], parameters, prod(self.shape))

    def start(self, site: Site, y: Sweep, x: Sweep) -> Tensor:
        _, row, pixel = self.strides
        operand = site.inputs[0] if site.scratch is None or self.shape == site.shapes[0] else site.scratch
        return operand, (self.top + y.origin) * row + (self.left + x.origin) * pixel


def _extent(sweeps: list[Sweep]) -> tuple[int, int]:
    """Returns the border before the image, and the size with both borders."""
    before, end = 0, sweeps[0].size
    for sweep in sweeps:
        if sweep.taps:
            before, end = max(before, -sweep.origin), max(end, sweep.end)
    return before, before + end


def bordered_size(graph: Graph, operation: Operation, isa: Isa, threads: int) -> int:
    """Counts the elements of scratch for an image with a border and partial sums, or for Winograd's planes."""
    op = operation.op
    if not isinstance(
        op.head if isinstance(op, Fused) else op, Conv2D | Conv2DFilterGradient | Conv2DInputGradient
    ):
        return 0
    if isinstance(op, Fused):
        inputs, output, op = op.inputs, op.natural, op.head
    else:
        inputs, (output,) = graph.types(operation.inputs), graph.types(operation.outputs)
    shapes = tuple([x.shape for x in inputs])
    padded = _padded_size(op, shapes, output.shape)
    plan = winograd.plan(op, shapes, output.shape, isa, threads, padded)
    return plan.scratch_size if plan else padded + partial_sums_size(op, shapes, output.shape, threads)


@lru_cache(256)
def _padded_size(op: Op, inputs: tuple[Shape, ...], output: Shape) -> int:
    shape = Bordered.of(op, inputs, output).shape
    return 0 if shape == inputs[0] else prod(shape)


def _winograd(op: Op, site: Site) -> winograd.Winograd | None:
    shapes = tuple(site.shapes), site.out_shape
    return winograd.plan(op, *shapes, site.isa, site.threads, _padded_size(op, *shapes))


@lowers(Conv2D)
def convolve(op: Conv2D, site: Site) -> Iterator[Command]:
    if plan := _winograd(op, site):
        yield from plan.commands(site)
        return
    bordered = Bordered.of(op, site.shapes, site.out_shape)
    (y,), (x,), (image, row, pixel) = bordered.ys, bordered.xs, bordered.strides
    images, height, width, channels = site.out_shape
    outputs, inputs = channels // op.groups, pixel // op.groups
    panel = panel_width(outputs, site.isa)
    packed_group = round_up(outputs, panel) * y.taps * x.taps * inputs
    loops = (
        [(op.groups, outputs, inputs, packed_group)],
        [
            (images, height * width * channels, image, 0),
            (height, width * channels, y.step * row, 0),
            (width, channels, x.step * pixel, 0),
        ],
        [(outputs, 1, 0, 0)],
        [(y.taps, 0, y.tap_step * row, 0), (x.taps, 0, x.tap_step * pixel, 0), (inputs, 0, 1, 0)],
    )
    yield from bordered.fill(site)
    yield from gemm(site, bordered.start(site, y, x), (site.inputs[1], 0), loops, bias_step=outputs)


@lowers(Conv2DInputGradient)
def input_gradient(op: Conv2DInputGradient, site: Site) -> Iterator[Command]:
    if plan := _winograd(op, site):
        yield from plan.commands(site)
        return
    bordered = Bordered.of(op, site.shapes, site.out_shape)
    image, row, pixel = bordered.strides
    images, height, width, channels = site.out_shape
    _, filter_height, filter_width, inputs = site.shapes[1]
    outputs, filter_size = pixel // op.groups, filter_height * filter_width * inputs
    yield from bordered.fill(site)
    for y in bordered.ys:
        for x in bordered.xs:
            loops = (
                [(op.groups, inputs, outputs, outputs * filter_size)],
                [
                    (images, height * width * channels, image, 0),
                    (y.positions, y.spacing * width * channels, row, 0),
                    (x.positions, x.spacing * channels, pixel, 0),
                ],
                [(inputs, 1, 0, 1)],
                [
                    (y.taps, 0, y.tap_step * row, y.weight_step * filter_width * inputs),
                    (x.taps, 0, x.tap_step * pixel, x.weight_step * inputs),
                    (outputs, 0, 1, filter_size),
                ],
            )
            weights = site.inputs[1], (y.first_weight * filter_width + x.first_weight) * inputs
            at = (y.first * width + x.first) * channels
            yield from gemm(site, bordered.start(site, y, x), weights, loops, at=at, bias_step=inputs)


@lowers(Conv2DFilterGradient)
def filter_gradient(op: Conv2DFilterGradient, site: Site) -> Iterator[Command]:
    if plan := _winograd(op, site):
        yield from plan.commands(site)
        return
    bordered = Bordered.of(op, site.shapes, site.out_shape)
    (y,), (x,), (image, row, pixel) = bordered.ys, bordered.xs, bordered.strides
    images, height, width, channels = site.shapes[1]
    outputs, inputs = channels // op.groups, pixel // op.groups
    filter_size = y.taps * x.taps * inputs
    loops = (
        [(op.groups, outputs * filter_size, outputs, inputs)],
        [(outputs, filter_size, 1, 0)],
        [
            (y.taps, x.taps * inputs, 0, y.tap_step * row),
            (x.taps, inputs, 0, x.tap_step * pixel),
            (inputs, 1, 0, 1),
        ],
        [
            (images, 0, height * width * channels, image),
            (height, 0, width * channels, y.step * row),
            (width, 0, channels, x.step * pixel),
        ],
    )
    yield from bordered.fill(site)
    sums = None
    if site.scratch is not None and partial_sums_size(op, site.shapes, site.out_shape, site.threads):
        sums = site.scratch, _padded_size(op, tuple(site.shapes), site.out_shape)
    start = bordered.start(site, y, x)
    yield from gemm(site, (site.inputs[1], 0), start, loops, reversible=True, partial_sums=sums)
