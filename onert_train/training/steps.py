"""The plans that a trainer compiles for one specialization of its model, each when it is first needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from onert_train.compiler.artifact import Plan
from onert_train.compiler.memory.allowance import Allowance
from onert_train.compiler.observer import Observer
from onert_train.compiler.pipeline import Batch, split_frozen
from onert_train.compiler.training.objective import Objective
from onert_train.compiler.training.updates import Update
from onert_train.ir import Array, Graph
from onert_train.ir.caching import cached_method
from onert_train.ir.errors import BudgetError, NonFiniteError
from onert_train.ir.types import LazyBatch, ceil_div
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.executors.trainable import StepResult, TrainableExecutor
from onert_train.runtime.session import Predictor
from onert_train.training.dropout import dropout_keys
from onert_train.training.spec import TrainingSpec

_CACHED_STEPS = 8


class CachedSteps(NamedTuple):
    """Steps that start from the frozen layers' outputs."""

    frozen: Predictor
    rest: CompiledSteps
    batch_size: int
    reserved_bytes: int  # For one batch of those outputs.

    def run_frozen(self, inputs: Sequence[LazyBatch], count: int) -> list[Array]:
        return self.frozen.run_columns(inputs, count, self.batch_size, one_plan=True)


class CompiledSteps:
    def __init__(
        self,
        spec: TrainingSpec,
        factory: ExecutorFactory,
        batch_size: int,
        dropout: bool = False,
        saved_activations: str = "float32",
        update: Update | None = None,
    ) -> None:
        """Prepares to compile. `update` is the one that needs most memory."""
        self.spec, self._factory, self._dropout, self._update = spec, factory, dropout, update
        self._objective = replace(spec.objective, saved_activations=saved_activations)
        self._batch_size = spec.model_batch_size if spec.specialization.is_whole else batch_size
        self._trainer = cached_method(self._compile_training, _CACHED_STEPS)
        self._evaluator = cached_method(self._compile_evaluation, _CACHED_STEPS)

    @property
    def plan(self) -> Plan:
        return self._trainer(self._update, self._batch_size)[1]

    def train(
        self,
        update: Update | None,
        arrays: Sequence[LazyBatch],
        count: int,
        key: tuple[int, int],
        sample_weights: Array | None = None,
    ) -> StepResult:
        """Returns the gradients if there is no update. `key` is the seed and the step, for dropout."""
        # These cover a batch as it is, so then each size has its own plan and nothing is padded.
        is_whole = self.spec.statistics or self._objective.relates_samples
        executor, _ = self._trainer(update, count if is_whole else self._batch_size)
        if executor.takes_dropout_keys:
            inputs = len(self.spec.inputs)
            arrays = [*arrays[:inputs], dropout_keys(*key, count), *arrays[inputs:]]
        return executor.step(arrays, count, sample_weights)

    def evaluate(
        self, arrays: Sequence[LazyBatch], count: int, sample_weights: Array | None, predicts: bool
    ) -> StepResult:
        """Scores a batch. With `predicts`, the result has what metrics need."""
        size = count if self._objective.relates_samples else self._batch_size
        try:
            return self._evaluator(predicts, size).step(arrays, count, sample_weights)
        except NonFiniteError:
            raise NonFiniteError(
                "NaN reaches a quantized layer, so no score can be measured. Clean the data"
            ) from None

    @cached_property
    def from_features(self) -> CachedSteps | None:
        """Compiles the frozen backbone and the trainable tail apart, if a feature cache between them pays."""
        spec, target = self.spec, self._factory.target
        # Observers expect to see every layer, and a graph that was traced for a whole batch may mix its samples.
        if target.is_watched or spec.specialization.is_whole:
            return None
        halves = split_frozen(spec.graph, target, self._batch(self._batch_size), spec.objective.inputs)
        if halves is None:
            return None
        nbytes = sum(type.nbytes for type in halves.rest.types(halves.rest.inputs))
        invocations = ceil_div(self._batch_size, spec.model_batch_size)
        reserved, left = Allowance(target.memory_budget).reserve_features(nbytes * invocations)
        factory, format = self._factory.beside(memory_budget=left), self._objective.saved_activations
        rest = CompiledSteps(
            spec.from_within(halves.rest), factory, self._batch_size, self._dropout, format, self._update
        )
        frozen = Predictor(spec.specialization._replace(graph=halves.frozen), factory)
        try:
            _ = rest.plan, frozen.executor_for(self._batch_size)
        except BudgetError:
            return None
        if rest.plan.written_bytes and rest.plan.written_bytes > self.plan.written_bytes:
            return None  # Saving the frozen layers' work is not worth more wear.
        return CachedSteps(frozen, rest, self._batch_size, reserved)

    def _compile_evaluation(self, predicts: bool, count: int) -> TrainableExecutor:
        spec, objective = self.spec, replace(self.spec.objective, weights=(), predicts=predicts)
        return self._factory.trainable(spec.graph, objective, Batch(count, spec.model_batch_size))[0]

    def watched_by(self, observer: Observer) -> CompiledSteps:
        factory = self._factory.beside(observers=(observer,), executor="linear")
        return CompiledSteps(self.spec, factory, self._batch_size, self._dropout)

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.spec.specialization._replace(graph=self.spec.graph), self._factory)

    def _compile_training(self, update: Update | None, count: int) -> tuple[TrainableExecutor, Plan]:
        return self._factory.trainable(*self.job(update, count))

    def job(self, update: Update | None, count: int) -> tuple[Graph, Objective, Batch]:
        """Returns what `compile` needs for a training step on `count` samples."""
        return self.spec.graph, replace(self._objective, update=update), self._batch(count)

    def _batch(self, count: int) -> Batch:
        return Batch(count, self.spec.model_batch_size, self._dropout, self.spec.statistics)
