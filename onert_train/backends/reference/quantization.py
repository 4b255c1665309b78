"""Quantization, real and simulated."""

from __future__ import annotations

from typing import Any

import numpy as np

from onert_train.backends.reference.registry import ArrayLibrary, kernel
from onert_train.ir import Array
from onert_train.ir.errors import NonFiniteError
from onert_train.ops.quantization import (
    FLOAT16_MAX,
    Dequantize,
    FakeHalf,
    FakeQuantize,
    FakeQuantizeGradient,
    Quantize,
)
from onert_train.ops.stored import Decode


@kernel(Quantize)
def quantize(xp: ArrayLibrary, op: Quantize, x: Array, scale: Array, zero_point: Array) -> Any:
    limits = np.iinfo(op.dtype)
    if op.refuses_nan and xp.isnan(x).any():
        raise NonFiniteError
    return xp.clip(xp.rint(x / scale) + zero_point, limits.min, limits.max).astype(op.dtype)


@kernel(Dequantize)
def dequantize(xp: ArrayLibrary, op: Dequantize, stored: Array, scale: Array, zero_point: Array) -> Any:
    return (stored.astype(scale.dtype) - zero_point) * scale


@kernel(Decode, numpy_only=True)
def decode(xp: ArrayLibrary, op: Decode, *inputs: Array) -> Any:
    return op.rows(*inputs)


@kernel(FakeQuantize)
def fake_quantize(xp: ArrayLibrary, op: FakeQuantize, x: Array, scale: Array, zero_point: Array) -> Any:
    return xp.clip(xp.rint(x / scale), op.low - zero_point, op.high - zero_point) * scale


@kernel(FakeQuantizeGradient)
def fake_quantize_gradient(
    xp: ArrayLibrary, op: FakeQuantizeGradient, dy: Array, x: Array, scale: Array, zero_point: Array
) -> Any:
    level = xp.rint(x / scale) + zero_point
    return xp.where((level >= op.low) & (level <= op.high), dy, 0)


@kernel(FakeHalf)
def fake_half(xp: ArrayLibrary, op: FakeHalf, x: Array) -> Any:
    # Not two casts, which XLA may cancel. float16 has 11 significant bits, and steps of at least 2^-24.
    x = xp.clip(x, -FLOAT16_MAX, FLOAT16_MAX)
    step = xp.ldexp(xp.ones_like(x), xp.maximum(xp.frexp(x)[1] - 11, -24))
    return xp.rint(x / step) * step
