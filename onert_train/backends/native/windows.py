"""Lowers depthwise convolution and pooling."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod

from onert_train.backends.native.commands import Command, Site, integers, lowers
from onert_train.backends.native.sweeps import Sweep, backward, forward
from onert_train.ir import Shape
from onert_train.ops import convolution, pooling
from onert_train.ops.window import Window

# In elements: the largest image that can wait in the cache, and a stride that falls on few of its sets.
_SMALL_IMAGE, _ALIASING_STRIDE = 2**14, 256


def slides_down(window: Window, image: Shape) -> bool:
    """Tells whether depthwise_3x3.h should swap the axes, as it has a cost for starting each row."""
    _, height, width, channels = image
    is_narrow = 2 * width <= min(height, 14) and width * channels % _ALIASING_STRIDE != 0
    return is_narrow and prod(image[1:]) <= _SMALL_IMAGE and window == Window((3, 3)).same((height, width))


def _command(
    kernel: str, site: Site, window: Window, image: Shape, result: Shape, *phases: tuple[Sweep, Sweep]
) -> Command:
    """Calls a kernel of window.h, whose taps lie on `image` and whose positions lie on `result`."""
    (images, _, _, channels), filter_width = image, window.size[1]
    parameters, work = b"", 0
    for y, x in phases:
        down = image[2], y.spacing * result[2], y.weight_step * filter_width
        axes = [
            integers(*y[:6], *(channels * each for each in down)),
            integers(*x[:6], channels, x.spacing * channels, x.weight_step * channels),
        ]
        parameters += site.post_ops + integers(
            *(len(phases), images, channels, prod(image[1:]), prod(result[1:])),
            (y.first * result[2] + x.first) * channels,
            (y.first_weight * filter_width + x.first_weight) * channels,
        )
        parameters += b"".join(axes[::-1] if kernel == "depthwise" and slides_down(window, image) else axes)
        work += images * y.positions * x.positions * channels * (1 + y.taps * x.taps // 2)
    a, *b = site.whole_inputs()
    return Command(kernel, site.with_post_ops(a, b[0] if b else None), parameters, work)


FORWARD = {
    convolution.DepthwiseConv2D: "depthwise",
    pooling.MaxPool2D: "max_pool",
    pooling.AveragePool2D: "average_pool",
}


@lowers(*FORWARD)
def slide(op: convolution.DepthwiseConv2D | pooling.Pool2D, site: Site) -> Iterator[Command]:
    x, y = site.shapes[0], site.out_shape
    yield _command(FORWARD[type(op)], site, op.window, x, y, forward(op.window, x, y))


@lowers(convolution.DepthwiseConv2DInputGradient)
def input_gradient(op: convolution.DepthwiseConv2DInputGradient, site: Site) -> Iterator[Command]:
    dy, dx = site.shapes[0], site.out_shape
    ys, xs = map(backward, forward(op.window, dx, dy))
    yield _command("depthwise", site, op.window, dy, dx, *product(ys, xs))


@lowers(convolution.DepthwiseConv2DFilterGradient)
def filter_gradient(op: convolution.DepthwiseConv2DFilterGradient, site: Site) -> Iterator[Command]:
    x, dy = site.shapes
    yield _command("depthwise_filter_gradient", site, op.window, x, dy, forward(op.window, x, dy))


@lowers(pooling.MaxPool2DGradient, pooling.AveragePool2DGradient)
def pool_gradient(
    op: pooling.MaxPool2DGradient | pooling.AveragePool2DGradient, site: Site
) -> Iterator[Command]:
    kernel = "max_pool_gradient" if isinstance(op, pooling.MaxPool2DGradient) else "average_pool_gradient"
    dy, dx = site.shapes[0], site.out_shape
    yield _command(kernel, site, op.window, dx, dy, forward(op.window, dx, dy))
