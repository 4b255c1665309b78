"""Adds up the results of batches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import isnan, nan
from typing import TYPE_CHECKING

from onert_train.executors.trainable import StepResult
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.losses import Loss
from onert_train.training.feeds import Batch

if TYPE_CHECKING:
    from onert_train.training.metrics import Metrics


class Scores(dict[str, float]):
    confusion: Array | None = (
        None  # [true, predicted], of the first output that has one, if it was asked for.
    )


class Tally:
    """The scores that all the samples so far would have had as one batch."""

    def __init__(self, losses: Sequence[Loss]) -> None:
        self._is_mean = [loss.reduction == "mean" for loss in losses]
        self._losses = [0.0] * len(losses)
        self._hits: dict[int, float] = {}
        self.samples = 0

    def add(self, result: StepResult, samples: int) -> None:
        for output, loss in enumerate(result.losses):
            self._losses[output] += loss * samples if self._is_mean[output] else loss
        for output, accuracy in result.accuracies.items():
            # The arg-max of NaNs is class 0, which would pass for a right answer.
            hits = nan if isnan(result.losses[output]) else accuracy * samples
            self._hits[output] = self._hits.get(output, 0.0) + hits
        self.samples += samples

    def means(self) -> Scores:
        losses = zip(self._losses, self._is_mean, strict=True)
        scores = Scores(loss=sum(loss / self.samples if is_mean else loss for loss, is_mean in losses))
        for output, hits in self._hits.items():
            scores[_named("accuracy", output, len(self._hits))] = hits / self.samples
        return scores


def _metrics_by_output(names: str | Iterable[str], losses: Sequence[Loss]) -> dict[int, list[str]]:
    """Each metric goes to the outputs for which it has a meaning."""
    if not isinstance(names, Iterable):
        raise OptionError(f"metrics must be a list of names such as ['f1'], not {names!r}")
    wanted: dict[int, list[str]] = {}
    for name in [names] if isinstance(names, str) else names:
        from onert_train.training.metrics import Metrics, applies

        if name == "accuracy" and any(loss.kind != "regression" for loss in losses):
            continue
        outputs = [at for at, loss in enumerate(losses) if isinstance(name, str) and applies(name, loss.kind)]
        if not outputs:
            Metrics([str(name)], losses[0].kind, 2)  # It explains.
        for output in outputs:
            wanted.setdefault(output, []).append(name)
    return wanted


def score_names(losses: Sequence[Loss], metrics: Iterable[str] = ()) -> list[str]:
    """What `score` will give."""
    classifiers = [at for at, loss in enumerate(losses) if loss.kind != "regression"]
    names = ["loss", *(_named("accuracy", at, len(classifiers)) for at in classifiers)]
    for output, its_names in _metrics_by_output(metrics, losses).items():
        names += [_named(name, output, len(losses)) for name in its_names if name != "confusion"]
    return names


def _named(name: str, output: int, outputs: int) -> str:
    return name if outputs == 1 else f"{name}_{output}"


def score(batches: Iterable[Batch], losses: Sequence[Loss], names: str | Iterable[str] = ()) -> Scores:
    tally, wanted = Tally(losses), _metrics_by_output(names, losses)
    measured: dict[int, Metrics] = {}
    for steps, columns, size, sample_weights in batches:
        result = steps.evaluator(bool(wanted)).step(columns, size, sample_weights)
        tally.add(result, size)
        for output, its_names in wanted.items():
            from onert_train.training.metrics import Metrics

            readout, targets = result.readouts[output], columns[output - len(losses)][:]
            if output not in measured:
                measured[output] = Metrics(its_names, losses[output].kind, readout.shape[-1])
            shape = readout.shape if targets.dtype.kind == "f" else readout.shape[:-1]
            if targets.size != readout.size and targets.dtype.kind == "f":
                raise OptionError(f"{its_names[0]} needs targets of the output's own shape. Leave it out")
            measured[output].add(readout, targets.reshape(shape))
    scores = tally.means()
    for output, metrics in measured.items():
        scores.update({_named(name, output, len(losses)): value for name, value in metrics.result().items()})
        scores.confusion = metrics.confusion if scores.confusion is None else scores.confusion
    return scores
