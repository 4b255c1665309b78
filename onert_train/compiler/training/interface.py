"""The names of a step's inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onert_train.ir import Array, DType, Graph


class Role(Enum):
    """What an input or an output of a step is for."""

    INPUT = "input"  # The model's own.
    DROPOUT_KEYS = "dropout keys"
    TARGET = "target"
    SHARE = "share"  # What each sample counts for in a sum over the batch.
    KEEP = "keep"  # The accumulate flag: zero in each replica's first micro-batch.
    LOSS = "loss"
    CORRECT = "correct"  # A count of right answers.
    GRADIENT = "gradient"
    PREDICTION = "prediction"


class Slot(NamedTuple):
    role: Role
    name: str  # Unique within its role.


@dataclass(frozen=True)
class StepInterface:
    """Names a trainable graph's inputs and outputs, in their order, which lowering keeps."""

    micro_batch_size: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    is_one_micro_batch: bool = False  # The step takes no more than one.

    def operands(self, graph: Graph, role: Role) -> dict[str, int]:
        """Returns the inputs or outputs that have a role, by name. `graph` is the step at any stage."""
        ends = zip((*self.inputs, *self.outputs), (*graph.inputs, *graph.outputs), strict=True)
        return {slot.name: operand for slot, operand in ends if slot.role is role}

    def fixed_shares(self, samples: int, dtype: DType) -> dict[str, Array]:
        """Returns each SHARE input, for a micro-batch of any batch of `samples` samples."""
        names = [slot.name for slot in self.inputs if slot.role is Role.SHARE]
        return {name: shares(name, samples, samples, dtype)[: self.micro_batch_size] for name in names}


@lru_cache(maxsize=32)
def shares(reduction: str, samples: int, padded: int, dtype: DType) -> Array:
    """The loss's denominator covers the whole batch, and padding counts for nothing."""
    weights = np.zeros(padded, dtype)
    weights[:samples] = 1 / samples if reduction == "mean" else 1
    return weights
