"""Stored weights: matrices that stay as their file has them, and the operation that decodes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onert_train.ir import FLOAT32, Array, Graph, Stage, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ir.types import ceil_div
from onert_train.ops.base import Differentiable
from onert_train.ops.storage_types import STORAGE_TYPES


@dataclass(frozen=True)
class Decode(Differentiable):
    """(bytes, [scales, [zero points]]): the float32 [rows, columns] that a matrix of stored rows stands for.

    Only an affine type has the other inputs, and gives (integer - zero point) * scale. Each of their elements
    serves a `group` of so many rows and columns. `zero_point` applies if there is no tensor of them.
    """

    storage: str  # A key of `STORAGE_TYPES`.
    columns: int  # A row may end in padding.
    group: tuple[int, int] = (1, 1)
    zero_point: int = 0
    preserves_values = True
    # Any earlier, and the weight would stay in memory as floats.
    earliest_stage = Stage.BODY

    def infer(self, data: TensorType, *parameters: TensorType) -> TensorType:
        if (storage := STORAGE_TYPES.get(self.storage)) is None:
            raise ShapeError(f"there is no storage type {self.storage}; there are {', '.join(STORAGE_TYPES)}")
        row_bytes = storage.row_bytes(self.columns)
        if data.rank != 2 or not 0 < row_bytes <= data.shape[1] * data.dtype.itemsize:
            raise ShapeError(f"{data} does not hold rows of {self.columns} numbers in {self.storage}")
        if len(parameters) not in ((1, 2) if storage.is_affine else (0,)):
            raise ShapeError(
                f"{self.storage} cannot have {len(parameters)} tensors of scales and zero points"
            )
        if min(self.group) < 1:
            raise ShapeError(f"a scale cannot serve a group of {list(self.group)}")
        shape = (data.shape[0], self.columns)
        groups = tuple(map(ceil_div, shape, self.group))
        for x in parameters:
            if (x.shape or (1, 1)) != groups:
                raise ShapeError(f"the scales and zero points must have the shape {list(groups)}, not {x}")
        return TensorType(FLOAT32, shape)

    def streamed(self, inputs: Sequence[int]) -> Sequence[int]:
        return inputs

    def rows(self, data: Array, *parameters: Array, start: int = 0, stop: int | None = None) -> Array:
        """Decodes a range of the rows."""
        storage, (height, width) = STORAGE_TYPES[self.storage], self.group
        blocks = data[start:stop].view(np.uint8)[:, : storage.row_bytes(self.columns)]
        values = storage.decode(blocks)[:, : self.columns]
        if not parameters:
            return values
        rows, columns = np.arange(start, start + len(values)) // height, np.arange(self.columns) // width
        scales, *zero_points = (np.atleast_2d(x)[rows].astype(FLOAT32)[:, columns] for x in parameters)
        return np.asarray((values - (zero_points[0] if zero_points else self.zero_point)) * scales)


class StoredWeight(NamedTuple):
    """A constant that a `Decode` reads, with all that it takes to decode it."""

    op: Decode
    arrays: tuple[Array, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.arrays[0]), self.op.columns

    def rows(self, start: int = 0, stop: int | None = None) -> Array:
        return self.op.rows(*self.arrays, start=start, stop=stop)


def stored_weights(graph: Graph) -> dict[int, StoredWeight]:
    """Finds the stored weights, by the operands that hold their bytes."""
    found = {}
    for operation in graph.operations:
        if isinstance(operation.op, Decode):
            arrays = [data for x in operation.inputs if (data := graph.operands[x].data) is not None]
            if len(arrays) == len(operation.inputs):
                found[operation.inputs[0]] = StoredWeight(operation.op, tuple(arrays))
    return found
