"""Integer layers. Their sums are taken by the float kernels in float64, which holds every int32."""

from __future__ import annotations

from typing import Any

import numpy as np

from onert_train.backends.reference.registry import KERNELS, ArrayLibrary, kernel
from onert_train.backends.reference.windows import max_pool, window_sums
from onert_train.ir import FLOAT32, FLOAT64, INT32, Array
from onert_train.ops import integer
from onert_train.ops.pooling import MaxPool2D


def _stored(steps: Array, levels: integer.Levels) -> Any:
    return np.clip(np.rint(steps) + levels.zero_point, levels.low, levels.high).astype(np.uint8)


@kernel(integer.IntegerConv2D, integer.IntegerDepthwiseConv2D, numpy_only=True)
def convolve(
    xp: ArrayLibrary, op: integer.IntegerLayer, x: Array, w: Array, bias: Array, scales: Array
) -> Any:
    factors = np.subtract(x, op.input_zero, dtype=FLOAT64), np.subtract(w, op.weight_zero, dtype=FLOAT64)
    sums = KERNELS[type(op.in_floats)](xp, op.in_floats, *factors)
    return _stored((sums + bias).astype(FLOAT32) * scales.astype(FLOAT32), op.output)


@kernel(integer.IntegerMaxPool2D, numpy_only=True)
def largest(xp: ArrayLibrary, op: integer.IntegerMaxPool2D, x: Array) -> Any:
    return _stored(max_pool(xp, MaxPool2D(op.window), x.astype(FLOAT32)) - op.output.zero_point, op.output)


@kernel(integer.IntegerAveragePool2D, numpy_only=True)
def average(xp: ArrayLibrary, op: integer.IntegerAveragePool2D, x: Array) -> Any:
    sums = window_sums(op.window, x.astype(INT32) - op.input_zero).astype(FLOAT32)
    counts = window_sums(op.window, np.ones((1, *x.shape[1:3], 1), FLOAT32))
    if op.ties_away:
        sums += np.sign(sums) / 4
    return _stored(sums * (np.float32(op.scale) / counts), op.output)


@kernel(integer.IntegerAdd, numpy_only=True)
def add(xp: ArrayLibrary, op: integer.IntegerAdd, *inputs: Array) -> Any:
    a, b = (
        np.subtract(x, zero, dtype=FLOAT64) * (multiplier / 2**op.shift)
        for x, zero, multiplier in zip(inputs, op.zeros, op.multipliers, strict=True)
    )
    return _stored(np.floor(a + b + 0.5) if op.ties_up else a + b, op.output)
