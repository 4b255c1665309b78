"""Runs training steps: forward, loss, backward and update, over the slices of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onert_train.executors.base import Executor, repeated
from onert_train.ir import Array, DType


@dataclass(frozen=True)
class StepInterface:
    """What a trainable graph's inputs and outputs mean.

    Its inputs are the model's, the targets, one weight per sample for each of `reductions`, and `keep`.
    Its outputs are the losses, the counts of right answers, and the gradients.
    """

    samples_per_slice: int
    reductions: tuple[str, ...]
    losses: int  # How many.
    hits: tuple[int, ...]  # The positions of the model's outputs that have a count.
    gradients: tuple[str, ...]  # The weights' names.


class StepResult(NamedTuple):
    losses: list[float]  # By output, from before the update.
    accuracies: dict[int, float]
    gradients: dict[str, Array]


class TrainableExecutor:
    def __init__(self, executor: Executor, interface: StepInterface) -> None:
        self._executor = executor
        self._interface = interface

    def step(self, arrays: Sequence[Array], samples: int) -> StepResult:
        """Runs on the model's inputs followed by the targets: contiguous arrays of `samples` samples each."""
        interface, program = self._interface, self._executor.program
        slices = max(-(-samples // interface.samples_per_slice), program.lanes)
        padded = slices * interface.samples_per_slice
        dtype = program.graph.operands[program.graph.inputs[-1]].type.dtype
        inputs = [
            *(repeated(array, samples, padded) for array in arrays),
            *(_sample_weights(reduction, samples, padded, dtype) for reduction in interface.reductions),
            _keep(slices, program.lanes, dtype),
        ]
        self._executor.run_slices(inputs, slices)
        results = map(program.memory.array, program.graph.outputs)
        return StepResult(
            [next(results).item() for _ in range(interface.losses)],
            {output: next(results).item() / samples for output in interface.hits},
            {name: next(results).copy() for name in interface.gradients},
        )


@lru_cache(maxsize=32)
def _sample_weights(reduction: str, samples: int, padded: int, dtype: DType) -> Array:
    """The loss's denominator covers the whole batch, and padding counts for nothing."""
    weights = np.zeros(padded, dtype)
    weights[:samples] = 1 / samples if reduction == "mean" else 1
    return weights


@lru_cache(maxsize=32)
def _keep(slices: int, lanes: int, dtype: DType) -> Array:
    return (np.arange(slices) >= lanes).astype(dtype)
