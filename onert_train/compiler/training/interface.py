"""The names of a step's inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from onert_train.ir import Array, DType, Graph
from onert_train.ir.errors import UnsupportedError
from onert_train.losses.base import Per


class Role(Enum):
    """What an input or an output of a step is for."""

    INPUT = "input"  # The model's own.
    DROPOUT_KEYS = "dropout keys"
    TARGET = "target"
    SHARE = "share"  # What each sample counts for in a sum over the batch.
    KEEP = "keep"  # The accumulate flag: zero in each replica's first micro-batch.
    LOSS = "loss"  # One for each term.
    CORRECT = "correct"  # A count of right answers.
    GRADIENT = "gradient"
    PREDICTION = "prediction"


class Denominator(NamedTuple):
    """What a sum over the batch is divided by. The host knows it before the step."""

    per: Per
    targets: tuple[int, ...] = ()  # The positions of those that a function counts in.


class Slot(NamedTuple):
    role: Role
    name: str  # Unique within its role.
    # Of a term and of its shares, or what a count of right answers is out of. Shares without one are all 1.
    denominator: Denominator | None = None
    loss: int = 0  # The position of the loss whose count of right answers or prediction it is.


@dataclass(frozen=True)
class StepInterface:
    """Names a trainable graph's inputs and outputs, in their order, which lowering keeps."""

    micro_batch_size: int
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    is_one_micro_batch: bool = False  # The step takes no more than one.

    def slots(self, graph: Graph, role: Role) -> list[tuple[Slot, int]]:
        """Lists the inputs or outputs that have a role, with their operands. `graph` is the step at any stage."""
        ends = zip((*self.inputs, *self.outputs), (*graph.inputs, *graph.outputs), strict=True)
        return [(slot, operand) for slot, operand in ends if slot.role is role]

    def operands(self, graph: Graph, role: Role) -> dict[str, int]:
        """Returns the operands that have a role, by name."""
        return {slot.name: operand for slot, operand in self.slots(graph, role)}

    def fixed_shares(self, samples: int, dtype: DType) -> dict[str, Array]:
        """Returns each SHARE input, for a micro-batch of any batch of `samples` samples."""
        if any(x.denominator and callable(x.denominator.per) for x in self.outputs):
            raise UnsupportedError(
                "the loss counts in its targets, as for `ignore_label`, and an exported step cannot. "
                "Use a loss that averages over the samples or adds them up"
            )
        factors = {Denominator("sample"): 1 / samples, Denominator("batch"): 1, None: 1}
        shares = (slot for slot in self.inputs if slot.role is Role.SHARE)
        return {x.name: np.full(self.micro_batch_size, factors[x.denominator], dtype) for x in shares}
