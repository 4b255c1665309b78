"""Fourier transforms as matmuls, which every backend runs fast and which have a gradient.

Complex numbers are floats with a last axis of 2: the real and the imaginary part.
"""

from __future__ import annotations

import numpy as np

from onert_train.ir.errors import ShapeError
from onert_train.ops.composites.shapes import move_axis, take_range
from onert_train.ops.value import Value

_TINY = 1e-36


def dft(x: Value, axis: int, length: int, is_onesided: bool = False, is_inverse: bool = False) -> Value:
    """Transforms an axis, cut or padded with zeros to `length`. A last axis of 1 stands for real numbers."""
    if not x.type.is_float or not 0 <= axis < x.rank - 1 or x.shape[-1] not in (1, 2) or length < 1:
        raise ShapeError(f"axis {axis} of {x.type} has no Fourier transform of length {length}")
    x = move_axis(take_range(x, axis, range(min(length, x.shape[axis]))), axis, x.rank - 2)
    *others, steps, parts = x.shape
    bins = length // 2 + 1 if is_onesided else length
    x.tracer.reserve_table(max(steps * parts * bins * 2, length))
    roots = np.exp((2j if is_inverse else -2j) * np.pi / length * np.arange(length))
    turned = np.outer([1, 1j][:parts], roots / (length if is_inverse else 1))
    pairs = np.stack([turned.real, turned.imag], -1).astype(x.dtype)
    table = np.empty((steps, parts, bins, 2), x.dtype)
    for step in range(steps):
        table[step] = pairs[:, step * np.arange(bins) % length]
    y = x.reshape((*others, steps * parts)) @ table.reshape(steps * parts, bins * 2)
    return move_axis(y.reshape((*others, bins, 2)), x.rank - 2, axis)


def real_inverse(x: Value, axis: int, length: int) -> Value:
    """Returns the real signal, with a last axis of 1, of a one-sided spectrum."""
    x = take_range(x, axis, range(min(length // 2 + 1, x.shape[axis])))
    bins = x.tracer.counting(x.shape[axis]).reshape(-1, *[1] * (x.rank - 1 - axis))
    # Each bin but the first and a middle one stands for its mirror image too.
    return dft(x * np.where((bins == 0) | (2 * bins == length), 1, 2), axis, length, is_inverse=True)[..., :1]


def magnitude(x: Value) -> Value:
    # Limited before the root, whose slope at zero is infinite.
    real, imaginary = x[..., 0], x[..., 1]
    return (real * real + imaginary * imaginary).clip(_TINY).sqrt()
