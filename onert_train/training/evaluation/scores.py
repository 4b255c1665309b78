"""Adds up the results of batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from math import isnan, nan
from types import MappingProxyType
from typing import Any

import numpy as np

from onert_train.formats.state.checkpoint import Progress
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.losses import Loss
from onert_train.metrics.base import Metric, MetricList
from onert_train.metrics.streaming import NO_SCORES, TOTALS, Metrics, applies, check_name
from onert_train.runtime.executors.trainable import StepResult
from onert_train.training.loading.loaders import Batch


class Scores(dict[str, float]):
    confusion: Array | None = None  # [true, predicted], of the first output that has one, if asked for.
    samples, unit = 0, "sample"
    totals: Mapping[int, Metrics] = MappingProxyType({})  # By output, for those that had a metric by name.
    metrics: Sequence[Metric] = ()  # What `start` made of each metric object, once it has seen the data.


def score_name(name: str, output: int, losses: Sequence[Loss]) -> str:
    return name if len(losses) == 1 else f"{name}_{output}"


def term_names(losses: Sequence[Loss], at: int) -> list[str]:
    """Names the scores of one loss's terms."""
    terms = losses[at].terms
    return [score_name("loss" if len(terms) == 1 else f"loss_{term.name}", at, losses) for term in terms]


class Tally:
    """The loss and accuracy that all the samples so far would have had as one batch."""

    def __init__(self, losses: Sequence[Loss], progress: Progress | None = None) -> None:
        """Keeps its sums in `progress`, and goes on from those that it finds there."""
        self._losses, self._sums = losses, progress or Progress(0, {})
        self._firsts = list(accumulate((len(loss.terms) for loss in losses), initial=0))
        sums, terms = self._sums, [term for loss in losses for term in loss.terms]
        if not (sums.scored and len(sums.losses) == len(terms) and len(sums.hits) == len(losses)):
            sums.scored, sums.losses, sums.hits, sums.counts = 0, [0.0] * len(terms), [0.0] * len(losses), []
        if len(sums.counts) != len(terms) + len(losses):
            pers = [*(term.per for term in terms), *["sample"] * len(losses)]
            sums.counts = [0.0 if per == "batch" else sums.scored for per in pers]

    @property
    def samples(self) -> int:
        return self._sums.scored

    def add(self, result: StepResult, samples: int) -> None:
        sums = self._sums
        for at, count in enumerate(result.counts):
            sums.losses[at] += result.losses[at] * (count or 1)
            sums.counts[at] += count
        for at, (right, count) in result.correct.items():
            # The arg-max of NaNs is class 0, which would pass for a right answer.
            sums.hits[at] += nan if isnan(result.losses[self._firsts[at]]) else right
            sums.counts[self._firsts[-1] + at] += count
        sums.scored += samples

    def means(self) -> Scores:
        sums, losses = self._sums, self._losses
        means = [
            x / (count or 1) if sums.scored else nan
            for x, count in zip(sums.losses, sums.counts, strict=False)
        ]
        scores = Scores(loss=sum(means))
        for at, loss in enumerate(losses):
            scores.update(zip(term_names(losses, at), means[self._firsts[at] :], strict=False))
            derived = loss.derived(sum(means[self._firsts[at] : self._firsts[at + 1]]))
            scores.update({score_name(name, at, losses): x for name, x in derived.items()})
            if loss.kind in ("categorical", "binary"):
                count = sums.counts[self._firsts[-1] + at]
                scores[score_name("accuracy", at, losses)] = sums.hits[at] / (count or nan)
        return scores


class Scorer:
    """Evaluates batches. A metric object sees all predictions, and a name goes to the outputs that it suits."""

    def __init__(self, losses: Sequence[Loss], metrics: MetricList = ()) -> None:
        self._losses, self._tally = losses, Tally(losses)
        self._wanted: dict[int, list[str]] = {}
        self._measured: dict[int, Metrics] = {}
        if not isinstance(metrics, Sequence):
            raise OptionError(
                f"metrics must be a list of names such as ['f1'], or of Metric objects, not {metrics!r}"
            )
        metrics = [metrics] if isinstance(metrics, str) else metrics
        self._objects = [each.start() for each in metrics if isinstance(each, Metric)]
        for name in (str(each) for each in metrics if not isinstance(each, Metric)):
            outputs = [at for at, loss in enumerate(losses) if applies(name, loss.kind)]
            if not outputs and name != TOTALS:
                check_name(name, losses[0].kind)
            for output in outputs if name != "accuracy" else ():
                self._wanted.setdefault(output, []).append(name)
        for metric in self._objects:
            names = getattr(metric, "names", None)
            if not isinstance(names, list | tuple) or not hasattr(metric, "higher_is_better"):
                raise OptionError(
                    f"{type(metric).__name__} must set `names` to a list, and `higher_is_better`"
                )
        for name in (name for metric in self._objects for name in metric.names if self.names.count(name) > 1):
            raise OptionError(f"two scores are named {name!r}. Give the metric's score another name")

    @property
    def names(self) -> list[str]:
        """Those of the scores that it will give."""
        further = (
            (name, at) for at, names in self._wanted.items() for name in names if name not in NO_SCORES
        )
        own = (name for metric in self._objects for name in metric.names)
        return [*self._tally.means(), *(score_name(*each, self._losses) for each in further), *own]

    def add(self, batch: Batch) -> None:
        spec, predicts = batch.steps.spec, bool(self._wanted or self._objects)
        result = batch.steps.evaluate(batch.columns, batch.size, batch.sample_weights, predicts)
        self._tally.add(result, batch.size)
        if not predicts:
            return
        targets = [column[:] for column in batch.columns[len(spec.inputs) :]]
        for at, bound in enumerate(spec.objective.bound):
            if bound.loss.kind is None:
                continue
            (position,), (output,) = bound.targets, bound.outputs.values()
            if bound.loss.kind != "regression" and targets[position].dtype.kind == "f":
                laid_out = targets[position].reshape(-1, *output.shape)
                targets[position] = np.moveaxis(laid_out, output.class_axis, -1)
            if at in self._wanted:
                self._add_named(at, dict(result.predictions)[at], targets[position])
        for metric in self._objects:
            metric.add(_one_or_all([x for _, x in result.predictions]), _one_or_all(targets))

    def _add_named(self, at: int, predictions: Array, targets: Array) -> None:
        names, loss = self._wanted[at], self._losses[at]
        if targets.dtype.kind == "f" and targets.size != predictions.size:
            if names == [TOTALS]:
                return
            raise OptionError(f"{names[0]} needs targets of the output's own shape. Leave it out")
        if at not in self._measured:
            assert loss.kind is not None
            self._measured[at] = Metrics(names, loss.kind, predictions.shape[-1], loss.ignore_label)
        self._measured[at].add(predictions, targets)

    def result(self) -> Scores:
        scores = self._tally.means()
        scores.samples, scores.totals, scores.metrics = self._tally.samples, self._measured, self._objects
        for output, metrics in self._measured.items():
            scores.update({score_name(name, output, self._losses): x for name, x in metrics.result().items()})
            scores.confusion = metrics.confusion if scores.confusion is None else scores.confusion
        for metric in self._objects:
            if (found := metric.result()).keys() != set(metric.names):
                raise OptionError(f"{type(metric).__name__} must give {metric.names}, not {[*found]}")
            scores.update({name: float(x) for name, x in found.items()})
        return scores


def _one_or_all(arrays: list[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else arrays


def score(
    batches: Iterable[Batch],
    losses: Sequence[Loss],
    metrics: MetricList = (),
    lock: AbstractContextManager[object] | None = None,
) -> Scores:
    """Scores the batches. The lock is not held while a batch is awaited, since its maker may need the trainer."""
    scorer = Scorer(losses, metrics)
    for batch in batches:
        with lock or nullcontext():
            scorer.add(batch)
    return scorer.result()
