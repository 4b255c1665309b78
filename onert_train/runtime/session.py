"""Inference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from threading import Lock
from typing import Any, Unpack

import numpy as np

from onert_train.compiler.lowering.placement import check_placement, refuse, unrunnable
from onert_train.compiler.memory.limit import within_limit
from onert_train.compiler.target import RuntimeArguments, Target
from onert_train.data.batching import Samples, with_names
from onert_train.ir import Array
from onert_train.ir.errors import DataError
from onert_train.ir.types import LazyBatch, ceil_div
from onert_train.model.model import Model, require_model
from onert_train.ops.quantization import FakeQuantize
from onert_train.ops.subgraphs import flattened
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.executors.base import Executor, repeated
from onert_train.runtime.specializations import Specialization, Specializations
from onert_train.runtime.stateful import Stream, threaded

_LARGEST_BATCH = 128


class Predictor:
    """Runs a graph on any number of samples."""

    def __init__(self, specialization: Specialization, factory: ExecutorFactory) -> None:
        graph = specialization.graph
        self.inputs = specialization.tensor_specs("input", graph.inputs)
        self._outputs = specialization.tensor_specs("output", graph.outputs)
        self._input_types = graph.types(graph.inputs)
        self._is_scalar = [type.rank == 0 for type in graph.types(graph.outputs)]
        self._is_dynamic = any(type.is_dynamic for type in graph.types(graph.outputs))
        self._is_quantized = any(isinstance(each.op, FakeQuantize) for each in graph.operations)
        self._model_batch_size = specialization.model_batch_size
        self._executor = cache(partial(factory.inference, graph))

    def run(self, samples: Samples, batch_size: int) -> list[Array]:
        if self._is_dynamic:
            return self._run_once(samples)
        return self.run_columns(samples.columns(), samples.count, batch_size)

    def executor_for(self, batch_size: int) -> Executor:
        return self._executor(self._most_invocations(batch_size))

    def _most_invocations(self, batch_size: int) -> int:
        return ceil_div(min(batch_size, _LARGEST_BATCH), self._model_batch_size)

    def run_columns(
        self, columns: Sequence[LazyBatch], total: int, batch_size: int, one_plan: bool = False
    ) -> list[Array]:
        """Runs lazy batches. With `one_plan`, a sample's result is rounded alike whatever the number of samples."""
        model_batch_size, most = self._model_batch_size, self._most_invocations(batch_size)
        joined: list[Array] = []
        start = 0
        while start < total:
            invocations = min(ceil_div(total - start, model_batch_size), most)
            if not one_plan:
                # Batches of a power of two: any number of samples then needs few plans, and no padding.
                invocations = 1 << invocations.bit_length() - 1
            executor = self._executor(most if one_plan else invocations)
            if executor.program.stages_inputs:
                invocations = min(
                    invocations, executor.program.replicas * executor.program.invocations_per_micro_batch
                )
            count = min(invocations * model_batch_size, total - start)
            arrays = [
                repeated(column[start : start + count], count, invocations * model_batch_size)
                for column in columns
            ]
            parts = [
                out.reshape(invocations * model_batch_size, out.shape[1] // model_batch_size)[:count]
                for out in executor.run(arrays, invocations)
            ]
            if self._is_quantized:
                _restore_nan(parts, arrays, invocations * model_batch_size)
            if count == total:
                joined = parts
            else:
                joined = joined or [np.empty((total, part.shape[1]), part.dtype) for part in parts]
                for whole, part in zip(joined, parts, strict=True):
                    whole[start : start + count] = part
            start += count
        return [
            output.reshape(()) if is_scalar and total == 1 else each.stacked(output)
            for each, output, is_scalar in zip(self._outputs, joined, self._is_scalar, strict=True)
        ]

    def _run_once(self, samples: Samples) -> list[Array]:
        if samples.count != self._model_batch_size:
            raise DataError(
                f"the shapes of the model's outputs depend on its data, so {samples.count} runs cannot be joined. "
                f"Call it for each, with {', '.join(map(str, self._input_types))}"
            )
        pairs = zip(samples.take(), self._input_types, strict=True)
        return self._executor(1).run_once(*[array.reshape(type.shape) for array, type in pairs])


def _restore_nan(outputs: Sequence[Array], inputs: Sequence[Array], samples: int) -> None:
    """Gives NaN for each sample that holds one, which integer layers have turned into some number."""
    for x in inputs:
        if x.dtype.kind == "f" and x.size and np.isnan(x.min()):
            is_spoilt = np.isnan(x.reshape(samples, -1).min(axis=1))
            for y in (y for y in outputs if y.dtype.kind == "f"):
                y[is_spoilt[: len(y)]] = np.nan


class Session:
    """Runs a model, and keeps its variables from call to call. Threads that share a session take turns.

    Without `keep_state`, every sample starts from the variables' initial values, as in training.
    """

    def __init__(self, model: Model, *, keep_state: bool = True, **runtime: Unpack[RuntimeArguments]) -> None:
        graph = flattened(threaded(require_model(model).graph))
        factory = ExecutorFactory(within_limit(Target.parse(**runtime), graph))
        refuse(unrunnable(graph, factory.target), "run")
        check_placement(graph, model.layers, factory.target)
        self._predictors = Specializations(model, partial(_predictor, model, factory, keep_state), factory)
        self._model = model
        self._state: list[Array] | None = None
        self._lock = Lock()

    def run(self, inputs: Any) -> list[Array]:
        """Returns the model's outputs for a list of arrays, one for each input, with any number of samples.

        For a model with variables, the samples are consecutive runs.
        """
        with self._lock:
            predictor = self._predictors.for_inputs(inputs)
            samples = Samples((with_names(predictor.inputs, self._model), inputs))
            if isinstance(predictor, Predictor):
                return predictor.run(samples, samples.count)
            outputs, self._state = predictor.run(samples, self._state)
            return outputs

    def reset(self) -> None:
        """Gives the model's variables their initial values again."""
        with self._lock:
            self._state = None


def _predictor(
    model: Model, factory: ExecutorFactory, keep_state: bool, specialization: Specialization
) -> Predictor | Stream:
    if not (keep_state and specialization.graph.state):
        return Predictor(specialization, factory)
    shapes = [type.shape for type in specialization.graph.types(specialization.graph.inputs)]
    return Stream(specialization, model.graph_at(shapes), factory)
