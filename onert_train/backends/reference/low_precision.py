"""16-bit activations and 8-bit moments."""

from __future__ import annotations

from typing import Any

import numpy as np

from onert_train.backends.reference.registry import ArrayLibrary, kernel
from onert_train.backends.reference.step import adam
from onert_train.ir import Array
from onert_train.ops.low_precision import BLOCK, Adam8BitUpdate, From16Bits, To16Bits

_TINY = float(np.finfo(np.float32).tiny)
_LEAST_CODE = 5
_BFLOAT16_NAN = 0x7FC0


@kernel(To16Bits)
def to_16_bits(xp: ArrayLibrary, op: To16Bits, x: Array) -> Any:
    x = xp.where((x > op.low) & (x < op.high), xp.clip(x, *op.innermost), x).astype(np.float32)
    if op.format == "float16":
        return x.astype(np.float16).view(np.uint16)
    bits = x.view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return xp.where(xp.isnan(x), _BFLOAT16_NAN, nearest_even).astype(np.uint16)


@kernel(From16Bits)
def from_16_bits(xp: ArrayLibrary, op: From16Bits, bits: Array) -> Any:
    if op.format == "float16":
        return bits.view(np.float16).astype(np.float32)
    return (bits.astype(np.uint32) << 16).view(np.float32)


def dither(xp: ArrayLibrary, first: int, count: int, t: Array) -> tuple[Any, Any]:
    """Returns two numbers in [0, 1) for each position, which differ from one update to the next."""
    bits = xp.arange(first, first + count, dtype=np.uint32) + t.reshape(1).astype(np.uint32) * np.uint32(
        0x9E3779B9
    )
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = bits * np.uint32(factor)
        bits = bits ^ bits >> 15
    return (bits >> 16).astype(np.float32) / 2**16, (bits & 0xFFFF).astype(np.float32) / 2**16


@kernel(Adam8BitUpdate)
def adam_8_bit(
    xp: ArrayLibrary,
    op: Adam8BitUpdate,
    w: Array,
    m: Array,
    v: Array,
    scales: Array,
    g: Array,
    rate: Array,
    t: Array,
) -> Any:
    def blocks(x: Array) -> Any:
        return xp.pad(x.reshape(-1), (0, -w.size % BLOCK)).reshape(-1, BLOCK).astype(w.dtype)

    def whole(x: Array, like: Array) -> Any:
        return x.reshape(-1)[: w.size].reshape(w.shape).astype(like.dtype)

    def encode(sizes: Array, top: int, noise: Array) -> tuple[Any, Any]:
        scale = sizes.max(axis=1, keepdims=True)
        codes = top * xp.sqrt(sizes / xp.maximum(scale, _TINY))
        return xp.minimum(xp.floor(codes + blocks(noise)), top), scale

    mean = scales[:, :1] * (blocks(m) / 127) * xp.abs(blocks(m) / 127)
    root = scales[:, 1:] * (blocks(v) / 255) ** 2
    weight, mean, square = adam(xp, op.exact, blocks(w), mean, root * root, blocks(g), rate, t)
    m_noise, v_noise = dither(xp, op.position, w.size, t)
    m_codes, m_scale = encode(xp.abs(mean), 127, m_noise)
    v_codes, v_scale = encode(xp.sqrt(square), 255, v_noise)
    return (
        whole(weight, w),
        whole(xp.sign(mean) * m_codes, m),
        whole(xp.maximum(v_codes, _LEAST_CODE * xp.sign(square)), v),
        xp.concatenate([m_scale, v_scale], axis=1),
    )
