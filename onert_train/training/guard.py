"""Decides whether a tuned model is worse than the original."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path

from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.model import Model
from onert_train.losses import Loss
from onert_train.training.evaluation import Evaluation
from onert_train.training.feeds import Batch
from onert_train.training.loading import load_export
from onert_train.training.metrics import higher_is_better
from onert_train.training.progress import shown_score
from onert_train.training.scores import Scorer, Scores, score_name


@dataclass(frozen=True)
class Comparison:
    before: Scores  # Of the model that the trainer was given.
    after: Scores
    deciding: Sequence[str]  # The scores of which none may be worse.

    def __post_init__(self) -> None:
        if any(isnan(self.before[name]) for name in self.deciding):
            raise DataError(
                f"even the original model has no {self.deciding[0]} on the validation data: it is NaN. Clean the data"
            )

    @property
    def is_worse(self) -> bool:
        def holds(name: str) -> bool:
            before, after = self.before[name], self.after[name]
            return after >= before if higher_is_better(name) else after <= before

        return not all(map(holds, self.deciding))

    def __str__(self) -> str:
        shown = ((x, shown_score(x, self.after[x]), shown_score(x, self.before[x])) for x in self.deciding)
        return "; ".join(f"{name} {after}, against {before} before training" for name, after, before in shown)


def deciding_scores(losses: Sequence[Loss], metrics: Sequence[str], monitor: str | None) -> list[str]:
    """Each output's accuracy or, where it has none or class weights trade some of it away, its loss."""
    if monitor is not None:
        known, name = Scorer(losses, metrics).names, str(monitor).removeprefix("val_")
        if name not in known:
            raise OptionError(f"there is no score {monitor!r} to monitor; choose from {', '.join(known)}")
        return [name]
    by_loss = [
        loss.kind == "regression" or getattr(loss, "class_weights", None) is not None for loss in losses
    ]
    return [score_name("loss" if each else "accuracy", at, losses) for at, each in enumerate(by_loss)]


def compare_export(
    model: Model,
    export: Path,
    batches: Iterable[Batch],
    evaluation_of: Callable[[Model], Evaluation],
    losses: Sequence[Loss],
    metrics: Sequence[str],
    monitor: str | None,
) -> Comparison:
    deciding = deciding_scores(losses, metrics, monitor)
    sides = [(evaluation_of(each), Scorer(losses, metrics)) for each in (model, load_export(export, model))]
    # In one pass, since an iterable may give other samples the next time.
    for batch in batches:
        for evaluation, scorer in sides:
            scorer.add(evaluation.adopt(batch))
    before, after = (scorer.result() for _, scorer in sides)
    return Comparison(before, after, deciding)
