"""Adds up the results of batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import isnan, nan
from types import MappingProxyType

import numpy as np

from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.losses import Loss
from onert_train.metrics.streaming import NO_SCORES, TOTALS, Metrics, applies
from onert_train.runtime.executors.trainable import StepResult
from onert_train.training.loading.loaders import Batch


class Scores(dict[str, float]):
    confusion: Array | None = (
        None  # [true, predicted], of the first output that has one, if it was asked for.
    )
    samples = 0
    totals: Mapping[int, Metrics] = MappingProxyType({})  # By output, for those that had any metric.


def score_name(name: str, output: int, losses: Sequence[Loss]) -> str:
    return name if len(losses) == 1 else f"{name}_{output}"


class Tally:
    """The loss and accuracy that all the samples so far would have had as one batch."""

    def __init__(self, losses: Sequence[Loss]) -> None:
        self._losses = losses
        self.sums = [0.0] * len(losses)
        self.hits = [0.0] * len(losses)
        self.samples = 0

    def add(self, result: StepResult, samples: int) -> None:
        for output, loss in enumerate(result.losses):
            self.sums[output] += loss * samples if self._losses[output].reduction == "mean" else loss
        for output, accuracy in result.accuracies.items():
            # The arg-max of NaNs is class 0, which would pass for a right answer.
            self.hits[output] += nan if isnan(result.losses[output]) else accuracy * samples
        self.samples += samples

    def means(self) -> Scores:
        samples, losses = self.samples or nan, self._losses
        means = [
            x / samples if loss.reduction == "mean" else x for x, loss in zip(self.sums, losses, strict=True)
        ]
        scores = Scores(loss=sum(means))
        for output, loss in enumerate(losses):
            scores[score_name("loss", output, losses)] = means[output]
            if loss.kind != "regression":
                scores[score_name("accuracy", output, losses)] = self.hits[output] / samples
        return scores


class Scorer:
    """Evaluates batches, with the metrics that are named. Each goes to the outputs for which it has a meaning."""

    def __init__(self, losses: Sequence[Loss], metrics: Sequence[str] = ()) -> None:
        self._losses, self._tally = losses, Tally(losses)
        self._wanted: dict[int, list[str]] = {}
        self._measured: dict[int, Metrics] = {}
        if not isinstance(metrics, Sequence):
            raise OptionError(f"metrics must be a list of names such as ['f1'], not {metrics!r}")
        for name in [metrics] if isinstance(metrics, str) else metrics:
            outputs = [at for at, loss in enumerate(losses) if applies(str(name), loss.kind)]
            if not outputs:
                Metrics([str(name)], losses[0].kind, 2)  # It explains.
            for output in outputs if name != "accuracy" else ():
                self._wanted.setdefault(output, []).append(name)

    @property
    def names(self) -> list[str]:
        """Those of the scores that it will give."""
        further = (
            (name, at) for at, names in self._wanted.items() for name in names if name not in NO_SCORES
        )
        return [*self._tally.means(), *(score_name(*each, self._losses) for each in further)]

    def add(self, batch: Batch) -> None:
        result = batch.steps.evaluator(bool(self._wanted)).step(
            batch.columns, batch.size, batch.sample_weights
        )
        self._tally.add(result, batch.size)
        for output, names in self._wanted.items():
            readout, targets = result.readouts[output], batch.columns[output - len(self._losses)][:]
            objective = batch.steps.spec.objective
            if objective.outputs and (axis := objective.outputs[output].class_axis) != -1:
                # Metrics take the classes last, and a categorical loss has moved its readout's already.
                layout, kind = (-1, *objective.sample_shapes[output]), self._losses[output].kind
                if kind != "regression" and targets.dtype.kind == "f":
                    targets = np.moveaxis(targets.reshape(layout), axis, -1)
                if kind == "binary":
                    readout = np.moveaxis(readout.reshape(layout), axis, -1)
            shape = readout.shape if targets.dtype.kind == "f" else readout.shape[:-1]
            if targets.dtype.kind == "f" and targets.size != readout.size:
                if names == [TOTALS]:
                    continue
                raise OptionError(f"{names[0]} needs targets of the output's own shape. Leave it out")
            if output not in self._measured:
                self._measured[output] = Metrics(names, self._losses[output].kind, readout.shape[-1])
            self._measured[output].add(readout, targets.reshape(shape))

    def result(self) -> Scores:
        scores = self._tally.means()
        scores.samples, scores.totals = self._tally.samples, self._measured
        for output, metrics in self._measured.items():
            scores.update({score_name(name, output, self._losses): x for name, x in metrics.result().items()})
            scores.confusion = metrics.confusion if scores.confusion is None else scores.confusion
        return scores


def score(
    batches: Iterable[Batch],
    losses: Sequence[Loss],
    metrics: Sequence[str] = (),
    lock: AbstractContextManager[object] | None = None,
) -> Scores:
    """The lock is not held while a batch is awaited, since its maker may need the trainer."""
    scorer = Scorer(losses, metrics)
    for batch in batches:
        with lock or nullcontext():
            scorer.add(batch)
    return scorer.result()
