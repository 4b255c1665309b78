"""Gathers, scatters and rankings."""

from __future__ import annotations

from typing import Any

import numpy as np

from onert_train.backends.reference.registry import ArrayLibrary, kernel, kernels
from onert_train.ir import Array
from onert_train.ops import indexing

kernels({indexing.ArgMax: lambda xp, op, x: x.argmax(op.axis, keepdims=True)})


def _checked(indices: Array, size: int) -> Array:
    wrong = (indices < -size) | (indices >= size)
    if wrong.any():
        raise indexing.out_of_range(int(indices[wrong][0]), size)
    return indices.astype(np.intp)


@kernel(indexing.Gather, numpy_only=True)
def gather(xp: ArrayLibrary, op: indexing.Gather, x: Array, indices: Array) -> Any:
    where: Any = (*[slice(None)] * op.axis, _checked(indices, x.shape[op.axis]))
    return x[where]


@kernel(indexing.ScatterAdd, numpy_only=True)
def scatter_add(xp: ArrayLibrary, op: indexing.ScatterAdd, updates: Array, indices: Array) -> Array:
    shape = (*updates.shape[: op.axis], op.size, *updates.shape[op.axis + indices.ndim :])
    result: Any = np.zeros(shape, updates.dtype)
    where: Any = (*[slice(None)] * op.axis, _checked(indices, op.size))
    np.add.at(result, where, updates)
    return np.asarray(result)


@kernel(indexing.ArgSort)
def arg_sort(xp: ArrayLibrary, op: indexing.ArgSort, x: Array) -> Any:
    # Sorting the reversed axis upwards and reversing the result keeps ties in their first order.
    upwards = xp.argsort(xp.flip(x, op.axis), axis=op.axis, stable=True)
    return x.shape[op.axis] - 1 - xp.flip(upwards, op.axis)
