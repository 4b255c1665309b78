"""Sparse tensors: a tree with a level for each axis, and then for each axis of a block. A level is dense or CSR."""

from __future__ import annotations

import numpy as np

from onert_train.formats.tflite.parsing.schema import INDEX_VECTORS
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import INT64, Array, Shape
from onert_train.ir.errors import FileError

# A few bytes must not be able to ask for any amount of memory.
_SMALL, _MOST_ELEMENTS_PER_VALUE = 2**22, 1000


def stored_positions(sparsity: Table, shape: Shape, count: float) -> Array:
    """Returns the flat position of each of the `count` stored values."""
    order, blocked, levels = sparsity["traversal_order"], sparsity["block_map"], sparsity["dim_metadata"]
    rank, most = len(shape), max(_SMALL, _MOST_ELEMENTS_PER_VALUE * count)
    if (
        sorted(order) != list(range(rank + len(blocked)))
        or len(levels) != len(order)
        or len(set(blocked).intersection(range(rank))) != len(blocked)
        or not 0 < np.prod(shape, dtype=float) <= most
    ):
        raise FileError(f"a sparse tensor's description does not fit its shape {list(shape)}")
    sizes, strides = list(shape), [int(np.prod(shape[axis + 1 :])) for axis in range(rank)]
    for at, axis in enumerate(blocked):
        block = levels[order.index(rank + at)]["dense_size"]
        if block < 1 or shape[axis] % block:
            raise FileError(f"blocks of {block} do not fit a sparse tensor of shape {list(shape)}")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = shape[axis] // block, strides[axis] * block
    positions: Array = np.zeros(1, INT64)
    for axis, level in zip(order, levels, strict=True):
        if level["format"]:
            positions = _compressed(level, positions, sizes[axis], strides[axis])
        else:
            positions = (positions[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
    if len(positions) != count:
        raise FileError(f"a sparse tensor has {len(positions):,} positions, and {count:,.0f} values")
    return positions


def _compressed(level: Table, parents: Array, size: int, stride: int) -> Array:
    segments, indices = _vector(level, "array_segments"), _vector(level, "array_indices")
    lengths = np.diff(segments)
    if (
        len(segments) != len(parents) + 1
        or (segments[0], segments[-1]) != (0, len(indices))
        or ((lengths < 0) | (lengths > size)).any()
        or ((indices < 0) | (indices >= size)).any()
    ):
        raise FileError("a sparse tensor's segments and indices do not fit its shape")
    return np.asarray(np.repeat(parents, lengths) + indices * stride)


def _vector(level: Table, name: str) -> Array:
    if (layout := INDEX_VECTORS.get(level[f"{name}_type"])) is None:
        raise FileError(f"a sparse tensor lacks its {name}")
    return np.array(level.union(name, layout)["values"], INT64)
