"""The reconstruction error as a loss and as a score, and how well that score tells abnormal samples."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.ir import Array
from onert_train.losses.base import Loss, Output, OutputLoss, OutputSpec, Target, Term, row_mean
from onert_train.metrics.base import Metric
from onert_train.metrics.streaming import Metrics
from onert_train.ops.value import Value


def errors(rebuilt: Array, x: Array) -> Array:
    """Returns each sample's score, as an application computes it: the mean squared difference."""
    return np.asarray(np.square(rebuilt.reshape(x.shape) - x).reshape(len(x), -1).mean(1))


class Reconstruction(Loss):
    """A loss between the output and the input, over the normal samples. Its predictions are the scores."""

    terms = (Term("loss", per=lambda is_abnormal: np.count_nonzero(is_abnormal == 0)),)
    inputs = (0,)
    relates_samples = False

    def __init__(self, distance: OutputLoss) -> None:
        self._distance, self.reads_logits = distance, distance.reads_logits
        self.name = f"reconstruction_{distance.name}"

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        return [Target("is_abnormal")]

    def emit(
        self, outputs: Sequence[Output], targets: Sequence[Value], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        rows = self._distance.rows(outputs[0], inputs[0].reshape(outputs[0].value.shape))
        return [row_mean(rows).reshape(targets[0].shape) * (1 - targets[0])]

    def predictions(self, outputs: Sequence[Output], inputs: Sequence[Value]) -> Sequence[Value]:
        error = outputs[0].value - inputs[0].reshape(outputs[0].value.shape)
        return [row_mean(error * error)]


class Separation(Metric):
    """ROC AUC: the chance that an abnormal sample scores higher than a normal one."""

    names = ("auc",)
    higher_is_better = True

    def __init__(self) -> None:
        self._ranking = Metrics(self.names, "binary", 1)

    def add(self, predictions: Array, targets: Array) -> None:
        self._ranking.add(predictions.reshape(-1, 1), targets.reshape(-1, 1))

    def result(self) -> dict[str, float]:
        return self._ranking.result()


class Alarms(Metric):
    """The share of the normal samples, or of the abnormal ones, that score above a threshold."""

    def __init__(self, threshold: float, of_abnormal: bool) -> None:
        self.names = ("recall" if of_abnormal else "false_alarms",)
        self.higher_is_better, self._threshold, self._alarms, self._samples = of_abnormal, threshold, 0, 0

    def add(self, predictions: Array, targets: Array) -> None:
        scores = predictions.ravel()[targets.ravel() == self.higher_is_better]
        self._alarms += int(np.count_nonzero(~(scores <= self._threshold)))
        self._samples += len(scores)

    def result(self) -> dict[str, float]:
        return {self.names[0]: self._alarms / max(self._samples, 1)}
