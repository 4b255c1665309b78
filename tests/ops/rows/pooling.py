"""Rows for `onert_train.ops.pooling`."""

import jax
import jax.numpy as jnp
from jax import lax

from onert_train.ir import FLOAT32
from onert_train.ops.pooling import AveragePool2D, AveragePool2DGradient, MaxPool2D, MaxPool2DGradient
from onert_train.ops.window import Window
from tests.ops.case import OpCase, Sample, integers, normal

HALVE = Window((2, 2), (2, 2))
OVERLAP = Window((3, 3), (2, 2), padding=((1, 1), (0, 1)))
GEOMETRIES = [
    (HALVE, (2, 6, 4, 16)),
    (HALVE, (1, 7, 5, 3)),  # The last row and column are unused.
    (OVERLAP, (2, 7, 6, 19)),
    (Window((3, 2), padding=((2, 1), (0, 1))), (1, 4, 5, 1)),
    (Window((1, 2), (3, 4)), (2, 8, 9, 5)),
    (Window((5, 3), (5, 3)), (3, 5, 3, 37)),  # Global.
    (Window((2, 3), (1, 2), (3, 2), ((1, 0), (1, 2))), (1, 7, 8, 4)),
    (HALVE, (0, 4, 4, 2)),
    (OVERLAP, (3, 27, 26, 37)),
]
TIES = [
    (HALVE, integers(2, 6, 4, 19, low=0, high=1, dtype=FLOAT32)),
    (OVERLAP, integers(2, 7, 6, 19, low=-2, high=-1, dtype=FLOAT32)),  # Padding with zeros would win.
]


def pool(window, x, start, combine):
    size, stride, dilation = ((1, *pair, 1) for pair in (window.size, window.stride, window.dilation))
    padding = ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(x, start, combine, size, stride, padding, window_dilation=dilation)


def max_pool(op, x):
    if op.window.dilation == (1, 1):
        return pool(op.window, x, -jnp.inf, lax.max)
    # JAX cannot differentiate a dilated maximum, but it can one over patches.
    padded = jnp.pad(x, ((0, 0), *op.window.padding, (0, 0)), constant_values=-1e30)
    patches = lax.conv_general_dilated_patches(
        padded,
        op.window.size,
        op.window.stride,
        "VALID",
        rhs_dilation=op.window.dilation,
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
    )
    return patches.reshape(*patches.shape[:3], x.shape[3], -1).max(-1)


def average_pool(op, x):
    return pool(op.window, x, 0.0, lax.add) / pool(op.window, jnp.ones_like(x), 0.0, lax.add)


def dy_for(window, x):
    return normal(*window.output(x.type, x.type.shape[3]).shape)


def rejections(kind):
    image = normal(1, 4, 4, 2)
    return [
        (Sample(kind(HALVE), normal(4, 4, 2)), "the image must have rank 4"),
        (Sample(kind(HALVE), integers(1, 4, 4, 2)), "needs floating-point numbers"),
        (Sample(kind(Window((5, 2))), image), "a window of 5x2 does not fit"),
        (Sample(kind(Window((0, 2))), image), "must be positive"),
        (Sample(kind(Window((2, 2), padding=((0, 0), (0, 2)))), image), "nothing but padding"),
        # The two taps fall on either side of the image.
        (Sample(kind(Window((2, 1), (1, 1), (5, 1), ((1, 1), (0, 0)))), image), "nothing but padding"),
    ]


IMAGES = [(window, normal(*shape)) for window, shape in GEOMETRIES]

ROWS = [
    OpCase(
        MaxPool2D,
        max_pool,
        [
            *(Sample(MaxPool2D(window), x) for window, x in IMAGES),
            *(Sample(MaxPool2D(window), x, smooth=False) for window, x in TIES),
        ],
        rejections(MaxPool2D),
    ),
    OpCase(
        MaxPool2DGradient,
        lambda op, dy, x: jax.vjp(lambda x: max_pool(op, x), x)[1](dy),
        [Sample(MaxPool2DGradient(window), dy_for(window, x), x) for window, x in IMAGES + TIES],
        rejects=[
            (
                Sample(MaxPool2DGradient(HALVE), normal(1, 4, 4, 2), normal(1, 4, 4, 2)),
                "the gradient must be float32[1, 2, 2, 2]",
            )
        ],
    ),
    OpCase(
        AveragePool2D,
        average_pool,
        [Sample(AveragePool2D(window), x) for window, x in IMAGES],
        rejections(AveragePool2D),
    ),
    OpCase(
        AveragePool2DGradient,
        lambda op, dy: jax.vjp(lambda x: average_pool(op, x), jnp.zeros(op.shape, dy.dtype))[1](dy),
        [Sample(AveragePool2DGradient(window, x.type.shape), dy_for(window, x)) for window, x in IMAGES],
        rejects=[
            (
                Sample(AveragePool2DGradient(HALVE, (1, 4, 4, 2)), normal(1, 4, 4, 2)),
                "the gradient must be float32[1, 2, 2, 2]",
            )
        ],
    ),
]
