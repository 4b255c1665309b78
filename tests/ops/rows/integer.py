"""Rows for `onert_train.ops.integer`."""

import jax.numpy as jnp
from jax import lax

from onert_train.ops import integer as ops
from onert_train.ops.window import Window
from tests.ops.case import OpCase, Sample, given, integers
from tests.ops.rows.convolution import SAME_3X3, convolve, depthwise

LEVELS, HALVING = ops.Levels(7, 3, 250), Window((2, 2), (2, 2), padding=((0, 1), (0, 1)))
IMAGE = integers(1, 5, 5, 4, low=0, high=255, dtype="uint8")
BIAS, SCALES = integers(4, low=-999, high=999), given([2**-8, 2**-9, 2**-10, 2**-1])


def sample(op, *inputs):
    return Sample(op, *inputs, refused_by=["xla"])


def weights(*shape):
    return integers(*shape, low=-128, high=127, dtype="int8")


def stored(op, steps):
    return jnp.clip(steps + op.output.zero_point, op.output.low, op.output.high).astype("uint8")


def layer(op, x, w, bias, scales):
    x, w = x.astype(float) - op.input_zero, w.astype(float) - op.weight_zero
    is_dense = isinstance(op, ops.IntegerConv2D)
    sums = convolve(op.window, op.groups, x, w) if is_dense else depthwise(op.window, x, w)
    return stored(op, jnp.round((sums + bias) * scales))


def pooled(window, x, function):
    padding = ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(
        x.astype(float), 0.0, function, (1, *window.size, 1), (1, *window.stride, 1), padding
    )


def average(op, x):
    mean = pooled(op.window, x, lax.add) / pooled(op.window, jnp.ones(x.shape), lax.add)
    steps = (mean - op.input_zero) * op.scale
    return stored(op, lax.round(steps) if op.ties_away else jnp.round(steps))


def add(op, a, b):
    total = sum((x.astype(int) - z) * m for x, z, m in zip((a, b), op.zeros, op.multipliers, strict=True))
    half = 1 << op.shift - 1
    return stored(op, (total + half) >> op.shift if op.ties_up else jnp.round(total / (2 * half)))


ROWS = [
    OpCase(
        ops.IntegerConv2D,
        layer,
        [sample(ops.IntegerConv2D(SAME_3X3, 120, -3, LEVELS, 2), IMAGE, weights(4, 3, 3, 2), BIAS, SCALES)],
        rejects=[
            (
                sample(ops.IntegerConv2D(SAME_3X3, 0, 0, LEVELS), IMAGE, integers(4, 3, 3, 4), BIAS, SCALES),
                "must be int8 or uint8",
            )
        ],
    ),
    OpCase(
        ops.IntegerDepthwiseConv2D,
        layer,
        [
            sample(
                ops.IntegerDepthwiseConv2D(SAME_3X3, 120, 0, LEVELS), IMAGE, weights(1, 3, 3, 4), BIAS, SCALES
            )
        ],
    ),
    OpCase(
        ops.IntegerMaxPool2D,
        lambda op, x: stored(op, pooled(op.window, x, lax.max) - op.output.zero_point),
        [sample(ops.IntegerMaxPool2D(HALVING, LEVELS), IMAGE)],
    ),
    OpCase(
        ops.IntegerAveragePool2D,
        average,
        [
            sample(ops.IntegerAveragePool2D(HALVING, ops.Levels(128), 128, 1, away), IMAGE)
            for away in (False, True)
        ],
    ),
    OpCase(
        ops.IntegerAdd,
        add,
        [
            sample(ops.IntegerAdd((3, 200), (2**20, -(2**19)), 21, LEVELS, up), IMAGE, IMAGE)
            for up in (False, True)
        ],
    ),
]
