"""The keys behind dropout masks. An exported C library computes the same, in driver.h."""

from __future__ import annotations

from zlib import crc32

import numpy as np

from onert_train.ir import INT32, Array

# Large and odd, so that nearby steps, samples and the small salts of masks never meet. A mask mixes its key.
_STEP_STRIDE, _SAMPLE_STRIDE = 0x9E3779B1, 0x85EBCA77


def first_key(seed: int) -> int:
    return crc32(str(seed).encode())


def dropout_keys(seed: int, step: int, samples: int) -> Array:
    start = np.uint32((first_key(seed) + step * _STEP_STRIDE) % 2**32)
    return (np.arange(samples, dtype=np.uint32) * np.uint32(_SAMPLE_STRIDE) + start).view(INT32)
