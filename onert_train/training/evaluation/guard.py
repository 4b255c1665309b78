"""Decides whether a tuned model is fit to ship: no worse than the original, and better than guessing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import isnan, sqrt

import numpy as np

from onert_train.ir import Array
from onert_train.ir.errors import DataError, OptionError
from onert_train.losses import Loss
from onert_train.metrics.base import MetricList
from onert_train.metrics.streaming import TOTALS, higher_is_better
from onert_train.training.evaluation.evaluator import Evaluator, shown_score
from onert_train.training.evaluation.scores import Scorer, Scores, score_name
from onert_train.training.loading.loaders import Batch

_ONE_SIDED, _TWO_SIDED = 1.645, 1.96  # Standard deviations, for 95% confidence.
_ENOUGH_TO_TEST = 20  # With fewer samples, even a good model may not be told from guessing.


@dataclass(frozen=True)
class Comparison:
    """The scores of a model before and after training, on the same data."""

    before: Scores  # Of the model that the trainer was given.
    after: Scores
    deciding: Sequence[str]  # The scores of which none may be worse.
    classes: Sequence[str] = ()
    other_faults: Sequence[str] = ()  # What a task has found by its own tests.

    def __post_init__(self) -> None:
        if any(isnan(self.before[name]) for name in self.deciding):
            raise DataError(
                f"even the original model has no {self.deciding[0]} on the validation data: it is NaN. Clean the data"
            )

    @property
    def is_worse(self) -> bool:
        """Tells whether the tuned model scores worse, has forgotten a class, or is no better than guessing."""

        def holds(name: str) -> bool:
            before, after = self.before[name], self.after[name]
            return after >= before if higher_is_better(name, self.after.metrics) else after <= before

        return not all(map(holds, self.deciding)) or bool(self.faults)

    @property
    def faults(self) -> list[str]:
        """Lists what is wrong with the tuned model, whatever the deciding scores say."""
        found, is_testable = list(self.other_faults), self.after.samples >= _ENOUGH_TO_TEST
        for output, totals in self.after.totals.items():
            it = "it" if len(self.after.totals) == 1 else f"output {output}"
            if (counts := totals.by_class) is None:
                if is_testable and totals.unexplained >= 1:
                    found.append(f"{it} is no better than always answering the mean")
                continue
            if np.count_nonzero(counts[1]) > 1 and _lead_over_chance(counts) <= _ONE_SIDED * is_testable:
                is_constant, commonest = np.count_nonzero(counts[2]) == 1, counts[1].max() / counts[1].sum()
                how = "gives one class for everything" if is_constant else "cannot be told from chance"
                found.append(f"{it} {how} (guessing the commonest class scores {commonest:.0%})")
            if output in self.before.totals and (old := self.before.totals[output].by_class) is not None:
                for at in _forgotten(old, counts)[:3]:
                    change = f"{counts[0, at]} of {old[1, at]} are right, where {old[0, at]} were"
                    found.append(f"{it} has forgotten {self._name(at)}: {change}")
        return found

    @property
    def interval(self) -> tuple[float, float] | None:
        """Returns the accuracy's 95% confidence interval: Wilson (1927)."""
        if isnan(share := self.after.get("accuracy", float("nan"))) or not self.after.samples:
            return None
        if "mean_iou" in self.deciding:  # An image's pixels are neither one trial nor independent ones.
            return None
        slack = _TWO_SIDED**2 / self.after.samples
        half = sqrt(slack * share * (1 - share) + slack**2 / 4)
        return (share + slack / 2 - half) / (1 + slack), (share + slack / 2 + half) / (1 + slack)

    def _name(self, number: int) -> str:
        return f"the class {self.classes[number]!r}" if number < len(self.classes) else f"class {number}"

    def __str__(self) -> str:
        shown = ((x, shown_score(x, self.after[x]), shown_score(x, self.before[x])) for x in self.deciding)
        scores = (f"{name} {after}, against {before} before training" for name, after, before in shown)
        return "; ".join([*scores, *self.faults])


def _lead_over_chance(counts: Array) -> float:
    """Measures in standard deviations how far the mean recall exceeds that of the same predictions, shuffled."""
    correct, true, chosen = counts[:, counts[1] > 0]
    shares = chosen / true.sum()
    spread = sqrt((shares * (1 - shares) / true).sum())
    return float((correct / true - shares).sum() / spread) if spread else 0


def _forgotten(before: Array, after: Array) -> list[int]:
    """Finds the classes that the original knew, and whose recall has fallen by half and by more than chance."""
    if _lead_over_chance(before) <= _ONE_SIDED:
        return []
    (old, true, chosen), new = before, after[0]
    was_known = 4 * old > true + chosen  # An F1 above a half.
    return list(np.flatnonzero(was_known & (2 * new <= old) & (old - new > _ONE_SIDED * np.sqrt(old + new))))


def deciding_scores(losses: Sequence[Loss], metrics: MetricList, monitor: str | None) -> list[str]:
    """Names `monitor`, or each output's accuracy, or its loss for a regression or under class weights."""
    if monitor is not None:
        known, name = Scorer(losses, metrics).names, str(monitor).removeprefix("val_")
        if name not in known:
            raise OptionError(f"there is no score {monitor!r} to monitor; choose from {', '.join(known)}")
        return [name]
    if any(loss.kind is None for loss in losses):
        return ["loss"]
    by_loss = [
        loss.kind == "regression" or getattr(loss, "class_weights", None) is not None for loss in losses
    ]
    return [score_name("loss" if each else "accuracy", at, losses) for at, each in enumerate(by_loss)]


def compare(
    original: Evaluator,
    tuned: Evaluator,
    batches: Iterable[Batch],
    metrics: MetricList,
    monitor: str | None,
) -> Comparison:
    """Scores two models in one pass over the batches, since an iterable may give other samples the next time."""
    deciding = deciding_scores(original.losses, metrics, monitor)
    metrics = [metrics] if isinstance(metrics, str) else metrics
    sides = [(each, Scorer(each.losses, [*metrics, TOTALS])) for each in (original, tuned)]
    for batch in batches:
        for evaluator, scorer in sides:
            scorer.add(evaluator.adopt(batch))
    before, after = (scorer.result() for _, scorer in sides)
    return Comparison(before, after, deciding, original.model.classes)
