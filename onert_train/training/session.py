"""Inference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from threading import Lock
from typing import Any, Unpack

import numpy as np

from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.compiler.options import Options, RuntimeArguments
from onert_train.compiler.placement import check_placement, refuse, unrunnable
from onert_train.data.batching import Port, Samples, port
from onert_train.executors.base import repeated
from onert_train.ir import Array, Graph
from onert_train.ir.model import Model
from onert_train.ops.batching import samples_per_run
from onert_train.training.loading import require_model

_LARGEST_BATCH = 128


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
        self._executor = cache(partial(factory.inference, graph))

    def run(self, samples: Samples, batch_size: int) -> list[Array]:
        per_run = self._samples_per_run
        most_runs = -(-min(batch_size, _LARGEST_BATCH) // per_run)
        batches, start = [], 0
        while start < samples.count:
            # Batches of a power of two: any number of samples then needs few plans, and no padding.
            runs = 1 << min(-(-(samples.count - start) // per_run), most_runs).bit_length() - 1
            count = min(runs * per_run, samples.count - start)
            arrays = [
                repeated(array, count, runs * per_run) for array in samples.take(slice(start, start + count))
            ]
            outputs = self._executor(runs).run(arrays, runs)
            batches.append([out.reshape(runs * per_run, out.shape[1] // per_run)[:count] for out in outputs])
            start += count
        joined = batches[0] if len(batches) == 1 else map(np.concatenate, zip(*batches, strict=True))
        return [
            output.reshape(()) if is_scalar and samples.count == 1 else each.stacked(output)
            for each, output, is_scalar in zip(self._outputs, joined, self._is_scalar, strict=True)
        ]


class Session:
    """Runs a model. Threads that share a session take turns."""

    def __init__(self, model: Model, **runtime: Unpack[RuntimeArguments]) -> None:
        graph = require_model(model).graph.pruned()
        factory = ExecutorFactory(Options.parse(**runtime))
        refuse(unrunnable(graph, factory.options), "run")
        check_placement(graph, model.layers, factory.options)
        self._predictor = Predictor(graph, factory)
        self._lock = Lock()

    def run(self, inputs: Any) -> list[Array]:
        """The model's outputs for a list of arrays, one for each input, with any number of samples."""
        samples = Samples((self._predictor.inputs, inputs))
        with self._lock:
            return self._predictor.run(samples, samples.count)
