"""The operations that move tensors between the arena and a file, and their kernels.

They read and write a scratch file and never map it, so its pages are not the process's, and a failure is an error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from onert_train.backends.memory import Memory
from onert_train.files.scratch import ScratchFile
from onert_train.ir import Op, Operation, Shape, TensorType
from onert_train.ir.errors import ShapeError


class Extent(NamedTuple):
    """Some bytes of a paged tensor."""

    name: str  # A variable's, or one that the plan made up.
    start: int
    nbytes: int


@dataclass(frozen=True)
class PageIn(Op):
    extent: Extent
    type: TensorType
    ahead: tuple[Extent, ...] = ()  # What the system is asked to start reading, for later operations.

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True)
class PageOut(Op):
    extent: Extent

    def infer(self, x: TensorType) -> tuple[()]:
        if x.nbytes != self.extent.nbytes:
            raise ShapeError(f"{x} does not fill {self.extent.nbytes} bytes")
        return ()


@dataclass(frozen=True)
class Piece(Op):
    """Consecutive elements of a tensor, where they lie."""

    shape: Shape = ()
    part_at: int = 0
    is_view = True

    def infer(self, x: TensorType) -> TensorType:
        if self.part_at + prod(self.shape) * x.dtype.itemsize > x.nbytes:
            raise ShapeError(f"{x} has no {prod(self.shape)} elements from byte {self.part_at} on")
        return x.with_shape(self.shape)


def transfer(operation: Operation, memory: Memory) -> Callable[[int], None]:
    """Makes the function that runs a PageIn or a PageOut for a micro-batch."""
    op, (operand,) = operation.op, (*operation.inputs, *operation.outputs)
    assert isinstance(op, PageIn | PageOut)
    file, start = memory.slots[op.extent.name]

    def run(micro_batch: int) -> None:
        data = memory.array(operand, micro_batch).reshape(-1).view(np.uint8).data
        if isinstance(op, PageOut):
            assert isinstance(file, ScratchFile)
            file.write(data, start + op.extent.start)
            return
        for later in op.ahead:
            other, offset = memory.slots[later.name]
            other.read_ahead(offset + later.start, later.nbytes)
        file.read_into(data, start + op.extent.start)

    return run
