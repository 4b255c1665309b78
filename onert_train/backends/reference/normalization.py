"""Normalisations and dropout."""

from __future__ import annotations

from typing import Any

from onert_train.backends.reference.registry import ArrayLibrary, kernel
from onert_train.ir import Array
from onert_train.ops import normalization


def _normalized(xp: ArrayLibrary, x: Array, epsilon: float, centers: bool) -> tuple[Any, Any]:
    centred = x - x.mean(-1, keepdims=True) if centers else x
    deviation = xp.sqrt((centred * centred).mean(-1, keepdims=True) + epsilon)
    return centred / deviation, deviation


@kernel(normalization.Normalize)
def normalize(xp: ArrayLibrary, op: normalization.Normalize, x: Array) -> Any:
    return _normalized(xp, x, op.epsilon, op.centers)[0]


@kernel(normalization.NormalizeGradient)
def normalize_gradient(xp: ArrayLibrary, op: normalization.NormalizeGradient, dy: Array, x: Array) -> Any:
    y, deviation = _normalized(xp, x, op.epsilon, op.centers)
    along_y = dy - y * (dy * y).mean(-1, keepdims=True)
    return (along_y - dy.mean(-1, keepdims=True) if op.centers else along_y) / deviation


def _mix(xp: ArrayLibrary, h: Any) -> Any:
    h = (h ^ (h >> 16)) * xp.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * xp.uint32(0xC2B2AE35)
    return h ^ (h >> 16)


@kernel(normalization.DropoutMask)
def dropout_mask(xp: ArrayLibrary, op: normalization.DropoutMask, keys: Array) -> Any:
    streams = _mix(xp, keys.view(xp.uint32) + xp.uint32(op.salt))
    draws = _mix(xp, streams[:, None] ^ xp.arange(op.size, dtype=xp.uint32)) >> 8
    return xp.where(draws < int(op.rate * 2**24), 0, 1 / (1 - op.rate))


@kernel(normalization.BatchNorm)
def batch_norm(
    xp: ArrayLibrary,
    op: normalization.BatchNorm,
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
) -> Any:
    if op.always_measures:
        mean, variance = x.mean(others := tuple(range(x.ndim - 1))), x.var(others)
    return (x - mean) / xp.sqrt(variance + op.epsilon) * scale + offset


@kernel(normalization.Dropout)
def dropout(xp: ArrayLibrary, op: normalization.Dropout, x: Array) -> Array:
    return x
