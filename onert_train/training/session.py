"""Inference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from threading import Lock
from typing import Any

import numpy as np

from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.compiler.options import Options
from onert_train.compiler.placement import refuse, unrunnable
from onert_train.data.batching import Port, Samples, port, samples_per_run
from onert_train.executors.linear import repeated
from onert_train.ir import Array, Graph
from onert_train.ir.model import Model
from onert_train.training.loading import require_model

_CACHED_PLANS = 8


def ports(graph: Graph, role: str, operands: Sequence[int]) -> list[Port]:
    samples = samples_per_run(graph)
    return [port(role, graph.operands[each].name, graph.operands[each].type, samples) for each in operands]


class Predictor:
    """Runs a graph on any number of samples."""

    def __init__(self, graph: Graph, factory: ExecutorFactory) -> None:
        self.inputs = ports(graph, "input", graph.inputs)
        self._outputs = ports(graph, "output", graph.outputs)
        self._is_scalar = [type.rank == 0 for type in graph.types(graph.outputs)]
        self._samples_per_run = samples_per_run(graph)
        self._executor = lru_cache(_CACHED_PLANS)(partial(factory.inference, graph))

    def run(self, samples: Samples, batch_size: int) -> list[Array]:
        per_run = self._samples_per_run
        runs_per_batch = -(-min(batch_size, samples.count) // per_run)
        executor = self._executor(runs_per_batch)
        batches = []
        for arrays, count in samples.batches(runs_per_batch * per_run):
            runs = -(-count // per_run)
            outputs = executor.run([repeated(array, count, runs * per_run) for array in arrays], runs)
            batches.append([out.reshape(runs * per_run, out.shape[1] // per_run)[:count] for out in outputs])
        joined = batches[0] if len(batches) == 1 else map(np.concatenate, zip(*batches, strict=True))
        return [
            output.reshape(()) if is_scalar and samples.count == 1 else each.stacked(output)
            for each, output, is_scalar in zip(self._outputs, joined, self._is_scalar, strict=True)
        ]


class Session:
    """Runs a model. Threads that share a session take turns."""

    def __init__(
        self,
        model: Model,
        *,
        backends: Sequence[str] | None = None,
        executor: str = "linear",
        threads: int | None = None,
    ) -> None:
        graph = require_model(model).graph
        options = Options.parse(backends, executor, threads)
        refuse(unrunnable(graph.pruned(), options), "run")
        self._predictor = Predictor(graph, ExecutorFactory(options))
        self._lock = Lock()

    def run(self, inputs: Any) -> list[Array]:
        """The model's outputs for a list of arrays, one for each input, with any number of samples."""
        samples = Samples((self._predictor.inputs, inputs))
        with self._lock:
            return self._predictor.run(samples, samples.count)
