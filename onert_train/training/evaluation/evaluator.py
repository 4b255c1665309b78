"""Runs a model without training it: for a trainer, for the export guard, and for a file as it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from onert_train.compiler.memory.allowance import Allowance
from onert_train.data.batching import Samples
from onert_train.ir import Array
from onert_train.losses import Loss, Losses
from onert_train.metrics.base import MetricList
from onert_train.metrics.streaming import is_share
from onert_train.model.model import Model
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.specializations import Specializations
from onert_train.training.evaluation.scores import Scores, score
from onert_train.training.loading.loaders import Batch, DataLoader, make_loader
from onert_train.training.spec import TrainingSpec
from onert_train.training.steps import CompiledSteps


@dataclass(frozen=True)
class Evaluator:
    """Scores and predicts with the weights that `steps` read. `lock` is held for one batch at a time."""

    model: Model
    steps: Specializations[CompiledSteps]
    losses: Sequence[Loss]
    batch_size: int
    allowance: Allowance
    lock: AbstractContextManager[object] = field(default_factory=nullcontext)

    @staticmethod
    def of(model: Model, loss: Losses, factory: ExecutorFactory, batch_size: int) -> Evaluator:
        """Makes one for a model as it is, which need not be trainable."""
        spec = TrainingSpec(model, loss, (), factory.target, trains=False)
        steps = Specializations(
            model, lambda each: CompiledSteps(spec.at(each), factory, batch_size), factory
        )
        allowance = Allowance(factory.target.memory_budget)
        return Evaluator(model, steps, spec.objective.losses, batch_size, allowance)

    def loader(self, x: Any, y: Any = None, sample_weights: Any = None) -> DataLoader:
        return make_loader(self.steps, self.batch_size, self.allowance, x, y, sample_weights)

    def evaluate(
        self, x: Any, y: Any = None, *, sample_weights: Any = None, metrics: MetricList = ()
    ) -> Scores:
        return self.score(self.loader(x, y, sample_weights).tracked("scoring"), metrics)

    def score(self, batches: Iterable[Batch], metrics: MetricList = ()) -> Scores:
        return score(batches, self.losses, metrics, self.lock)

    def predict(self, x: Any) -> list[Array]:
        steps = self.steps.for_inputs(x)
        samples = Samples((steps.spec.inputs, x))
        with self.lock:
            return steps.predictor.run(samples, self.batch_size)

    def adopt(self, batch: Batch) -> Batch:
        """Takes over a batch that was loaded for another model with the same inputs and outputs."""
        return batch._replace(steps=self.steps.like(batch.steps.spec.specialization))


def shown_score(name: str, value: float) -> str:
    return f"{value:.2%}" if is_share(name) else f"{value:#.4g}"
