"""Runs training steps: forward, loss, backward and update, over the micro-batches of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

import numpy as np

from onert_train.compiler.training.interface import Denominator, Role, StepInterface
from onert_train.ir import Array, DType
from onert_train.ir.errors import DataError
from onert_train.ir.types import LazyBatch, ceil_div
from onert_train.runtime.executors.base import Executor, repeated


class StepResult(NamedTuple):
    losses: list[float]  # By term, from before the update.
    counts: list[float]  # What each term was divided by. 0 stands for no division.
    correct: dict[int, tuple[float, float]]  # By loss: the right answers, and what they are out of.
    gradients: dict[str, Array]
    predictions: list[tuple[int, Array]]  # Each with the position of its loss.


class TrainableExecutor:
    def __init__(self, executor: Executor, interface: StepInterface) -> None:
        self._executor, self._interface = executor, interface
        graph = executor.program.graph
        self._terms, self._correct, self._gradients, self._predictions, self._shares, self._targets = (
            interface.slots(graph, role)
            for role in (Role.LOSS, Role.CORRECT, Role.GRADIENT, Role.PREDICTION, Role.SHARE, Role.TARGET)
        )
        self.takes_dropout_keys = bool(interface.slots(graph, Role.DROPOUT_KEYS))
        self._denominators = {slot.denominator for slot in interface.outputs if slot.denominator}
        self._predicted = graph.types([x for _, x in self._predictions])
        self._dtype = graph.operands[self._terms[0][1]].type.dtype

    def step(
        self, columns: Sequence[LazyBatch], samples: int, sample_weights: Array | None = None
    ) -> StepResult:
        """Runs on the model's inputs followed by the targets, of `samples` samples each."""
        interface, program, dtype = self._interface, self._executor.program, self._dtype
        micro_batches = max(ceil_div(samples, interface.micro_batch_size), program.replicas)
        if interface.is_one_micro_batch and micro_batches > 1:
            raise DataError(
                f"to fit the memory budget, a step takes at most its batch_size of {interface.micro_batch_size} "
                f"samples, but was given {samples}"
            )
        at_once = program.replicas if program.stages_inputs else micro_batches
        rounds, size = ceil_div(micro_batches, at_once), at_once * interface.micro_batch_size
        padded = rounds * size

        counts: dict[Denominator | None, float] = {None: 0}
        for each in self._denominators:
            counts[each] = self._count(each, columns, samples, size)
        shares = []
        for slot, _ in self._shares:
            share = _shares(counts[slot.denominator], samples, padded, dtype)
            if sample_weights is not None and slot.denominator:
                share = share * np.resize(sample_weights, padded).astype(dtype)
            shares.append(share)
        predictions = [np.empty((padded, *type.shape[1:]), type.dtype) for type in self._predicted]
        keep = _keep(rounds * at_once, program.replicas, dtype)

        def arrays_of(round: int) -> list[Array]:
            start, stop = round * size, min((round + 1) * size, samples)
            arrays = [repeated(column[start:stop], stop - start, size) for column in columns]
            if rounds == 1:
                return [*arrays, *shares, keep, *predictions]
            return [
                *arrays,
                *(each[start : start + size] for each in shares),
                keep[round * at_once : (round + 1) * at_once],
                *(each[start : start + size] for each in predictions),
            ]

        self._executor.run_rounds(arrays_of, rounds, at_once)
        read = program.memory.array
        return StepResult(
            [read(x).item() for _, x in self._terms],
            [counts[slot.denominator] for slot, _ in self._terms],
            {slot.loss: (read(x).item(), counts[slot.denominator]) for slot, x in self._correct},
            {slot.name: read(x).copy() for slot, x in self._gradients},
            [(slot.loss, x[:samples]) for (slot, _), x in zip(self._predictions, predictions, strict=True)],
        )

    def _count(
        self, denominator: Denominator, columns: Sequence[LazyBatch], samples: int, size: int
    ) -> float:
        """Counts `size` samples at a time, since under a budget no batch is held whole."""
        if isinstance(per := denominator.per, str):
            return samples if per == "sample" else 0
        targets = [columns[at - len(self._targets)] for at in denominator.targets]
        count = sum(float(per(*(x[at : at + size] for x in targets))) for at in range(0, samples, size))
        if not 0 <= count < inf:
            raise DataError(
                f"a term of the loss counted {count} in the targets, but a count must be 0 or more"
            )
        return count


@lru_cache(maxsize=32)
def _shares(count: float, samples: int, padded: int, dtype: DType) -> Array:
    """Gives each sample's factor. The count covers the whole batch, and padding counts for nothing."""
    shares = np.zeros(padded, dtype)
    shares[:samples] = 1 / (count or 1)
    return shares


@lru_cache(maxsize=32)
def _keep(micro_batches: int, replicas: int, dtype: DType) -> Array:
    return (np.arange(micro_batches) >= replicas).astype(dtype)
