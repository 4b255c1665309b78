"""Rows for `onert_train.ops.convolution`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from onert_train.ops import convolution as ops
from onert_train.ops.window import Window
from tests.ops.case import OpCase, Sample, integers, normal

SAME_3X3 = Window((3, 3), padding=((1, 1), (1, 1)))
POINT = Window((1, 1))


def convolve(window, groups, x, w):
    return lax.conv_general_dilated(
        x,
        w,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
        feature_group_count=groups,
    )


def depthwise(window, x, w):
    return convolve(window, x.shape[3], x, jnp.swapaxes(w, 0, 3))


def transposed(linear, shape, dy):
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, dy.dtype))(dy)[0]


class Layer(NamedTuple):
    """One geometry, for a convolution and both its gradients."""

    image: tuple[int, int, int, int]
    outputs: int
    window: Window
    groups: int = 1

    @property
    def x(self):
        return normal(*self.image)

    @property
    def w(self):
        return normal(self.outputs, *self.window.size, self.image[3] // self.groups)

    @property
    def depthwise_w(self):
        return normal(1, *self.window.size, self.outputs)

    @property
    def dy(self):
        return normal(*self.window.output(self.x.type, self.outputs).shape)


DENSE = [
    Layer((2, 7, 6, 5), 19, SAME_3X3),
    Layer((2, 5, 3, 17), 33, POINT),
    Layer((1, 8, 8, 3), 8, Window((3, 3), (2, 2), padding=((0, 1), (0, 1)))),
    Layer((2, 13, 6, 1), 7, Window((10, 4), (2, 1), padding=((4, 5), (1, 2)))),
    Layer((2, 9, 8, 16), 5, Window((1, 2), (3, 4))),  # The stride skips pixels, and the last ones are unused.
    Layer((1, 9, 11, 4), 6, Window((3, 2), (1, 2), (2, 3), ((2, 0), (1, 3)))),
    Layer((3, 2, 1, 2), 1, Window((5, 5), padding=((2, 2), (2, 2)))),  # The window is wider than the image.
    Layer((1, 3, 3, 2), 3, Window((2, 2), padding=((3, 0), (0, 2)))),  # Some windows hold only padding.
    Layer((2, 5, 6, 6), 9, SAME_3X3, groups=3),
    Layer((0, 4, 4, 2), 3, SAME_3X3),
    Layer((3, 14, 13, 40), 35, SAME_3X3),  # Worth several threads.
]
DEPTHWISE = [
    Layer((2, 7, 6, 19), 19, SAME_3X3),
    Layer((1, 8, 8, 8), 8, Window((3, 3), (2, 2), padding=((0, 1), (0, 1)))),
    Layer((2, 5, 6, 3), 9, Window((2, 3), (1, 2), padding=((0, 1), (1, 1)))),
    Layer((1, 5, 4, 1), 17, SAME_3X3),
    Layer((2, 9, 8, 5), 5, Window((1, 2), (3, 4))),
    Layer((1, 9, 11, 4), 8, Window((3, 2), (2, 1), (2, 3), ((2, 0), (1, 3)))),
    Layer((2, 2, 1, 33), 33, Window((5, 5), padding=((2, 2), (2, 2)))),
    Layer((0, 4, 4, 2), 2, SAME_3X3),
    Layer((3, 27, 25, 37), 37, SAME_3X3),
]

IMAGE, FILTER = normal(1, 4, 4, 2), normal(3, 1, 1, 2)

ROWS = [
    OpCase(
        ops.Conv2D,
        lambda op, x, w: convolve(op.window, op.groups, x, w),
        [Sample(ops.Conv2D(layer.window, layer.groups), layer.x, layer.w) for layer in DENSE],
        rejects=[
            (Sample(ops.Conv2D(POINT), normal(4, 4, 2), FILTER), "the image must have rank 4"),
            (Sample(ops.Conv2D(POINT), IMAGE, normal(3, 2)), "the filter must have rank 4"),
            (Sample(ops.Conv2D(POINT), IMAGE, integers(3, 1, 1, 2)), "one element type"),
            (Sample(ops.Conv2D(POINT), IMAGE, normal(3, 1, 1, 5)), "does not fit the channels"),
            (Sample(ops.Conv2D(POINT, 2), IMAGE, normal(3, 1, 1, 1)), "in 2 group(s)"),
            (Sample(ops.Conv2D(POINT, 0), IMAGE, FILTER), "in 0 group(s)"),
            (Sample(ops.Conv2D(SAME_3X3), IMAGE, FILTER), "does not match a window of [3, 3]"),
            (Sample(ops.Conv2D(POINT), normal(1, 0, 4, 2), FILTER), "is empty"),
            (Sample(ops.Conv2D(Window((5, 1))), IMAGE, normal(3, 5, 1, 2)), "a window of 5x1 does not fit"),
            (Sample(ops.Conv2D(Window((1, 1), (0, 1))), IMAGE, FILTER), "must be positive"),
            (Sample(ops.Conv2D(Window((1, 1), padding=((-1, 0), (0, 0)))), IMAGE, FILTER), "not negative"),
            (Sample(ops.Conv2D(Window((1, 1), padding=((2**31, 0), (0, 0)))), IMAGE, FILTER), "more than"),
        ],
    ),
    OpCase(
        ops.Conv2DInputGradient,
        lambda op, dy, w: transposed(
            lambda x: convolve(op.window, op.groups, x, w), (len(dy), *op.image, w.shape[3] * op.groups), dy
        ),
        [
            Sample(ops.Conv2DInputGradient(layer.window, layer.image[1:3], layer.groups), layer.dy, layer.w)
            for layer in DENSE
        ],
        rejects=[
            (
                Sample(ops.Conv2DInputGradient(POINT, (4, 5)), normal(1, 4, 4, 3), FILTER),
                "the gradient must be float32[1, 4, 5, 3]",
            )
        ],
    ),
    OpCase(
        ops.Conv2DFilterGradient,
        lambda op, x, dy: transposed(
            lambda w: convolve(op.window, op.groups, x, w),
            (dy.shape[3], *op.window.size, x.shape[3] // op.groups),
            dy,
        ),
        [Sample(ops.Conv2DFilterGradient(layer.window, layer.groups), layer.x, layer.dy) for layer in DENSE],
        rejects=[
            (
                Sample(ops.Conv2DFilterGradient(POINT), IMAGE, normal(2, 4, 4, 3)),
                "must be float32[1, 4, 4, 3]",
            ),
            (Sample(ops.Conv2DFilterGradient(POINT), IMAGE, normal(3)), "the gradient must have rank 4"),
        ],
    ),
    OpCase(
        ops.DepthwiseConv2D,
        lambda op, x, w: depthwise(op.window, x, w),
        [Sample(ops.DepthwiseConv2D(layer.window), layer.x, layer.depthwise_w) for layer in DEPTHWISE],
        rejects=[
            (Sample(ops.DepthwiseConv2D(POINT), IMAGE, normal(1, 1, 1, 3)), "a multiple of the channels"),
            (Sample(ops.DepthwiseConv2D(POINT), IMAGE, FILTER), "must be [1, height, width"),
            (Sample(ops.DepthwiseConv2D(POINT), normal(1, 4, 4, 0), normal(1, 1, 1, 2)), "is empty"),
        ],
    ),
    OpCase(
        ops.DepthwiseConv2DInputGradient,
        lambda op, dy, w: transposed(lambda x: depthwise(op.window, x, w), op.shape, dy),
        [
            Sample(ops.DepthwiseConv2DInputGradient(layer.window, layer.image), layer.dy, layer.depthwise_w)
            for layer in DEPTHWISE
        ],
        rejects=[
            (
                Sample(ops.DepthwiseConv2DInputGradient(POINT, (1, 4, 5, 2)), IMAGE, normal(1, 1, 1, 2)),
                "the gradient must be float32[1, 4, 5, 2]",
            )
        ],
    ),
    OpCase(
        ops.DepthwiseConv2DFilterGradient,
        lambda op, x, dy: transposed(
            lambda w: depthwise(op.window, x, w), (1, *op.window.size, dy.shape[3]), dy
        ),
        [Sample(ops.DepthwiseConv2DFilterGradient(layer.window), layer.x, layer.dy) for layer in DEPTHWISE],
        rejects=[
            (
                Sample(ops.DepthwiseConv2DFilterGradient(POINT), IMAGE, normal(1, 4, 3, 2)),
                "the gradient must be float32[1, 4, 4, 2]",
            )
        ],
    ),
]
