"""Runs a model whose variables keep their values from one run to the next."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onert_train.data.batching import Samples
from onert_train.ir import Array, Graph, Storage
from onert_train.ir.errors import DataError
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.specializations import Specialization


def threaded(graph: Graph) -> Graph:
    """Returns the graph with its state as further inputs and outputs."""
    operands = list(graph.operands)
    for before, _ in graph.state:
        operands[before] = operands[before]._replace(storage=Storage.INPUT, data=None)
    inputs = (*graph.inputs, *(before for before, _ in graph.state))
    outputs = (*graph.outputs, *(after for _, after in graph.state))
    return replace(graph, operands=tuple(operands), inputs=inputs, outputs=outputs, state=()).pruned()


class Stream:
    """Takes the samples as consecutive runs, each starting from the state that the last one left."""

    def __init__(self, specialization: Specialization, whole: Graph, factory: ExecutorFactory) -> None:
        """Compiles `whole`, the specialization's graph with the operations that only the state needs."""
        self.inputs = specialization.tensor_specs("input", whole.inputs)
        self._types = whole.types(whole.inputs)
        self._per_run = specialization.model_batch_size
        self._initial = [np.asarray(whole.operands[before].data) for before, _ in whole.state]
        self._output_count = len(whole.outputs)
        self._executor = factory.inference(threaded(whole), 1)

    def run(self, samples: Samples, state: list[Array] | None) -> tuple[list[Array], list[Array]]:
        """Returns the outputs, and the state after them. None stands for the initial state."""
        if samples.count % self._per_run:
            raise DataError(
                f"the model keeps a state for each of {self._per_run} samples, so it takes a multiple of "
                f"{self._per_run}, not {samples.count}"
            )
        state, invocations = self._initial if state is None else state, []
        for columns, _ in samples.batches(self._per_run):
            batch = [column[:] for column in columns]
            inputs = [array.reshape(type.shape) for array, type in zip(batch, self._types, strict=True)]
            results = self._executor.run_once(*inputs, *state)
            invocations.append(results[: self._output_count])
            state = results[self._output_count :]
        return invocations[0] if len(invocations) == 1 else list(
            map(_joined, zip(*invocations, strict=True))
        ), state


def _joined(parts: tuple[Array, ...]) -> Array:
    if any(part.shape != parts[0].shape for part in parts):
        raise DataError("the shapes of the model's outputs depend on its data. Call it for each sample")
    return np.concatenate(list(map(np.atleast_1d, parts)))
