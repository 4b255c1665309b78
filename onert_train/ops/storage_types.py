"""The table of storage types: how the rows of a frozen weight lie in a file, as blocks of bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onert_train.ir import FLOAT32, Array
from onert_train.ir.types import ceil_div

# IQ4_NL and IQ4_XS index these levels, which lie closer together near zero.
NONLINEAR_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32
)
# bitsandbytes' two sets of levels: quantiles of a normal distribution, and 4-bit floats. The high nibble is first.
_NORMAL_LEVELS = np.array(
    [
        *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ],
    FLOAT32,
)
_FLOAT_LEVELS = np.outer([1, -1], np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12).astype(FLOAT32).ravel()


class StorageType(NamedTuple):
    """One way to store numbers. Its functions map [blocks, block_bytes] to [blocks, block_size] and back."""

    name: str
    block_size: int
    block_bytes: int
    decode_blocks: Callable[[Array], Array]
    encode_blocks: Callable[[Array], Array] | None = None
    is_affine: bool = False  # It holds plain levels, whose scales and zero points are other tensors.

    def row_bytes(self, columns: int) -> int:
        return ceil_div(columns, self.block_size) * self.block_bytes

    def decode(self, data: Array) -> Array:
        """Turns uint8 [..., row bytes] into float32 [..., columns]."""
        blocks = np.ascontiguousarray(data).reshape(-1, self.block_bytes)
        with np.errstate(all="ignore"):
            values = np.asarray(self.decode_blocks(blocks), FLOAT32)
        return values.reshape(*data.shape[:-1], data.shape[-1] // self.block_bytes * self.block_size)

    def encode(self, values: Array) -> Array:
        """Turns [..., columns], in whole blocks, into uint8 [..., row bytes]. What is too large becomes infinite."""
        assert self.encode_blocks and values.shape[-1] % self.block_size == 0
        with np.errstate(all="ignore"):
            blocks = self.encode_blocks(np.ascontiguousarray(values, FLOAT32).reshape(-1, self.block_size))
        return blocks.view(np.uint8).reshape(*values.shape[:-1], self.row_bytes(values.shape[-1]))


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view("<f2").astype(FLOAT32)


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Unpacks each `run` bytes into their lowest fields of `bits` bits, then their next lowest, and so on."""
    count, length = packed.shape
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (packed.reshape(count, length // run, 1, run) >> shifts) & (2**bits - 1)
    return np.asarray(fields.reshape(count, length * 8 // bits).view(np.int8))


def _scaled(levels: Array, scales: Array, minima: Array | None = None) -> Array:
    """Scales each of a block's equal groups, and subtracts its minimum."""
    count, groups = scales.shape
    values = levels.reshape(count, groups, levels.shape[1] // groups) * scales[..., None]
    return values if minima is None else values - minima[..., None]


def _five_bits(blocks: Array, at: int) -> Array:
    return np.asarray(_fields(blocks[:, at + 4 :], 4, 16) + 16 * _fields(blocks[:, at : at + 4], 1, 1))


def _q2_k(blocks: Array) -> Array:
    scales, minima = _half(blocks, 80) * (blocks[:, :16] & 15), _half(blocks, 82) * (blocks[:, :16] >> 4)
    return _scaled(_fields(blocks[:, 16:80], 2, 32), scales, minima)


def _q3_k(blocks: Array) -> Array:
    scales = _fields(blocks[:, 96:104], 4, 8) + 16 * _fields(blocks[:, 104:108], 2, 4) - 32
    levels = _fields(blocks[:, 32:96], 2, 32) + 4 * _fields(blocks[:, :32], 1, 32) - 4
    return _scaled(levels, _half(blocks, 108) * scales)


def _with_six_bit_scales(blocks: Array, levels: Array) -> Array:
    """Applies the eight scales and minima of Q4_K and Q5_K. The last four of each borrow bits of the first four."""
    first = blocks[:, 4:12]
    last = _fields(blocks[:, 12:16], 4, 4) + 16 * (first >> 6)
    scales, minima = (np.hstack([first[:, at : at + 4] & 63, last[:, at : at + 4]]) for at in (0, 4))
    return _scaled(levels, _half(blocks, 0) * scales, _half(blocks, 2) * minima)


def _q5_k(blocks: Array) -> Array:
    levels = _fields(blocks[:, 48:], 4, 32) + 16 * _fields(blocks[:, 16:48], 1, 32)
    return _with_six_bit_scales(blocks, levels)


def _q6_k(blocks: Array) -> Array:
    levels = _fields(blocks[:, :128], 4, 64) + 16 * _fields(blocks[:, 128:192], 2, 32) - 32
    return _scaled(levels, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: Array) -> Array:
    scales = _fields(blocks[:, 4:8], 4, 1) + 16 * _fields(blocks[:, 2:4], 2, 1) - 32
    return _scaled(NONLINEAR_LEVELS[_fields(blocks[:, 8:], 4, 16)], _half(blocks, 0) * scales)


def _to_bfloat16(values: Array) -> Array:
    bits = values.view(np.uint32)
    to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, to_even).astype("<u2")


def _to_q8_0(values: Array) -> Array:
    scales = (np.abs(values).max(axis=1, keepdims=True) / 127).astype("<f2")
    # Dividing by the scale as it is stored keeps its rounding out of the error.
    levels = np.rint(np.nan_to_num(values / scales, posinf=0, neginf=0)).clip(-127, 127)
    return np.hstack([scales.view(np.uint8), levels.astype(np.int8).view(np.uint8)])


def _to_nibbles(levels: Array) -> Array:
    low, high = (levels.astype(np.int8).view(np.uint8) & 15).T
    return np.asarray(low | (high << 4))


# In the order of the native backend's decoders.h. Those that GGUF has bear its names.
_TYPES = (
    StorageType("F32", 1, 4, lambda x: x.view("<f4"), lambda x: x.astype("<f4")),
    StorageType("F16", 1, 2, lambda x: x.view("<f2"), lambda x: x.astype("<f2")),
    StorageType("BF16", 1, 2, lambda x: (x.view("<u2").astype(np.uint32) << 16).view(FLOAT32), _to_bfloat16),
    StorageType("I8", 1, 1, lambda x: x.view(np.int8), lambda x: x.astype(np.int8), is_affine=True),
    StorageType("U8", 1, 1, lambda x: x, lambda x: x.astype(np.uint8), is_affine=True),
    StorageType("NF4", 2, 1, lambda x: _NORMAL_LEVELS[_fields(x, 4, 1)[:, ::-1]], is_affine=True),
    StorageType("FP4", 2, 1, lambda x: _FLOAT_LEVELS[_fields(x, 4, 1)[:, ::-1]], is_affine=True),
    StorageType("I4", 2, 1, lambda x: (_fields(x, 4, 1) ^ 8) - 8, _to_nibbles, is_affine=True),
    StorageType("U4", 2, 1, lambda x: _fields(x, 4, 1), _to_nibbles, is_affine=True),
    StorageType("Q8_0", 32, 34, lambda x: _half(x, 0) * x[:, 2:].view(np.int8), _to_q8_0),
    StorageType("Q4_0", 32, 18, lambda x: _half(x, 0) * (_fields(x[:, 2:], 4, 16) - 8)),
    StorageType("Q4_1", 32, 20, lambda x: _half(x, 0) * _fields(x[:, 4:], 4, 16) + _half(x, 2)),
    StorageType("Q5_0", 32, 22, lambda x: _half(x, 0) * (_five_bits(x, 2) - 16)),
    StorageType("Q5_1", 32, 24, lambda x: _half(x, 0) * _five_bits(x, 4) + _half(x, 2)),
    StorageType("IQ4_NL", 32, 18, lambda x: _half(x, 0) * NONLINEAR_LEVELS[_fields(x[:, 2:], 4, 16)]),
    StorageType("Q2_K", 256, 84, _q2_k),
    StorageType("Q3_K", 256, 110, _q3_k),
    StorageType("Q4_K", 256, 144, lambda x: _with_six_bit_scales(x, _fields(x[:, 16:], 4, 32))),
    StorageType("Q5_K", 256, 176, _q5_k),
    StorageType("Q6_K", 256, 210, _q6_k),
    StorageType("IQ4_XS", 256, 136, _iq4_xs),
)
STORAGE_TYPES = {each.name: each for each in _TYPES}
