"""Scores a model as its file has it, and keeps a worse one from being written."""

from __future__ import annotations

from collections.abc import Iterable
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.ir.model import Model
from onert_train.losses import Losses
from onert_train.training.feeds import feed
from onert_train.training.loading import load
from onert_train.training.problem import Problem
from onert_train.training.progress import shown_score
from onert_train.training.scores import Scores, score
from onert_train.training.steps import Steps
from onert_train.training.variants import Variants


class Comparison(NamedTuple):
    before: Scores  # Of the model that the trainer was given.
    after: Scores  # Of the exported file, opened again.

    @property
    def is_worse(self) -> bool:
        """By any output's accuracy or, where there is none, by the loss."""
        gains = [self.after[name] - self.before[name] for name in self._deciding]
        is_lost = any(isnan(self.after[name]) for name in self._deciding)
        return is_lost or any(gain > 0 if self._deciding == ["loss"] else gain < 0 for gain in gains)

    @property
    def _deciding(self) -> list[str]:
        return [name for name in self.after if name.startswith("accuracy")] or ["loss"]

    def __str__(self) -> str:
        before, after = (
            {name: shown_score(name, scores[name]) for name in self._deciding} for scores in self
        )
        return "; ".join(f"{name} {after[name]}, against {before[name]} before training" for name in after)


def score_model(
    model: Model,
    loss: Losses,
    data: Any,
    factory: ExecutorFactory,
    batch_size: int,
    metrics: Iterable[str] = (),
) -> Scores:
    """It needs no gradients, so the model need not be trainable."""
    problem = Problem(model, loss, (), factory.options, trains=False)
    variants = Variants(model, lambda variant: Steps(problem.at(variant), factory, batch_size))
    batches = feed(variants, batch_size, data)
    batches.prepare(passes=1)
    return score(batches.read(), problem.objective.losses, metrics)


def reopened(path: Path, like: Model) -> Model:
    """An export of `like`, with the same entry point and outputs."""
    shapes = [type.shape for type in like.graph.types(like.graph.inputs)] if like.open_shapes else None
    model = load(path, signature=like.signature, shapes=shapes)
    for outputs in like.redirections:
        model = model.with_outputs(outputs)
    return model
