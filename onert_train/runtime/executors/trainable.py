"""Runs training steps: forward, loss, backward and update, over the slices of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onert_train.compiler.training.interface import Role, StepInterface, shares
from onert_train.ir import Array, DType
from onert_train.ir.errors import DataError
from onert_train.ir.types import LazyBatch
from onert_train.runtime.executors.base import Executor, repeated


class StepResult(NamedTuple):
    losses: list[float]  # By output, from before the update.
    accuracies: dict[int, float]
    gradients: dict[str, Array]
    readouts: list[Array]  # By output, as [samples, rows, last axis].


class TrainableExecutor:
    def __init__(self, executor: Executor, interface: StepInterface) -> None:
        self._executor = executor
        self._interface = interface
        self._ends = {role: interface.operands(executor.program.graph, role) for role in Role}
        self.takes_dropout_keys = bool(self._ends[Role.DROPOUT_KEYS])

    def step(
        self, columns: Sequence[LazyBatch], samples: int, sample_weights: Array | None = None
    ) -> StepResult:
        """Runs on the model's inputs followed by the targets, of `samples` samples each."""
        interface, program = self._interface, self._executor.program
        slices = max(-(-samples // interface.micro_batch_size), program.lanes)
        if interface.is_one_micro_batch and slices > 1:
            raise DataError(
                f"to fit the memory budget, a step takes at most its batch_size of {interface.micro_batch_size} "
                f"samples, but was given {samples}"
            )
        at_once = program.lanes if program.stages_inputs else slices
        rounds, size = -(-slices // at_once), at_once * interface.micro_batch_size
        dtype = program.graph.operands[program.graph.inputs[-1]].type.dtype
        weights = [shares(each, samples, rounds * size, dtype) for each in self._ends[Role.SHARE]]
        if sample_weights is not None:
            factors = np.resize(sample_weights, rounds * size).astype(dtype)
            pairs = zip(self._ends[Role.SHARE], weights, strict=True)
            weights = [own if each == "count" else own * factors for each, own in pairs]
        returned = program.graph.types(list(self._ends[Role.PREDICTION].values()))
        readouts = [np.empty((rounds * size, *type.shape[1:]), type.dtype) for type in returned]
        keep = _keep(rounds * at_once, program.lanes, dtype)

        def arrays_of(round: int) -> list[Array]:
            start, stop = round * size, min((round + 1) * size, samples)
            return [
                *(repeated(column[start:stop], stop - start, size) for column in columns),
                *(each[start : start + size] for each in weights),
                keep[round * at_once : (round + 1) * at_once],
                *(each[start : start + size] for each in readouts),
            ]

        self._executor.run_rounds(arrays_of, rounds, at_once)
        read = program.memory.array
        return StepResult(
            [read(x).item() for x in self._ends[Role.LOSS].values()],
            {int(output): read(x).item() / samples for output, x in self._ends[Role.CORRECT].items()},
            {name: read(x).copy() for name, x in self._ends[Role.GRADIENT].items()},
            [each[:samples] for each in readouts],
        )


@lru_cache(maxsize=32)
def _keep(slices: int, lanes: int, dtype: DType) -> Array:
    return (np.arange(slices) >= lanes).astype(dtype)
