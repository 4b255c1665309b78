"""Evaluates a model as it is. That needs no gradients, so the model need not be trainable."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from onert_train.losses import Losses
from onert_train.model.model import Model
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.specializations import MAX_SPECIALIZATIONS, Specialization, Specializations
from onert_train.training.evaluation.scores import Scores, score
from onert_train.training.fit.loaders import Batch, feed
from onert_train.training.spec import TrainingSpec
from onert_train.training.steps import CompiledSteps


class Evaluation:
    def __init__(self, model: Model, loss: Losses, factory: ExecutorFactory, batch_size: int) -> None:
        self._model, self._factory, self._batch_size = model, factory, batch_size
        self._spec = TrainingSpec(model, loss, (), factory.options, trains=False)
        self._specializations = Specializations(model, self._steps)
        self._twin = lru_cache(MAX_SPECIALIZATIONS)(self._steps_like)

    def scores(self, data: Any, metrics: Sequence[str] = ()) -> Scores:
        batches = feed(self._specializations, self._batch_size, data)
        batches.prepare(passes=1, is_training=False)
        return score(batches.read(), self._spec.objective.losses, metrics)

    def batch_scores(self, x: Any, y: Any) -> Scores:
        return score([Batch.whole(self._specializations, x, y)], self._spec.objective.losses)

    def adopt(self, batch: Batch) -> Batch:
        """A batch that was checked for another model with the same inputs and outputs."""
        return batch._replace(steps=self._twin(batch.steps))

    def _steps(self, specialization: Specialization) -> CompiledSteps:
        return CompiledSteps(self._spec.at(specialization), self._factory, self._batch_size)

    def _steps_like(self, other: CompiledSteps) -> CompiledSteps:
        graph, _, is_whole = other.spec.specialization
        shapes = [type.shape for type in graph.types(graph.inputs)]
        return self._steps(Specialization.of(self._model.graph_at(shapes), is_whole))
