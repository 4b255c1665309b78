"""The contrastive loss, and nearest-neighbour accuracy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import nan

import numpy as np

from onert_train.data.rows import Spool, stretches, take
from onert_train.ir import FLOAT32, INT32, Array
from onert_train.ir.types import ceil_div
from onert_train.losses.base import Loss, Output, OutputSpec, Target, Term
from onert_train.metrics.base import Metric
from onert_train.ops.value import Value

ACCURACY = "neighbour_accuracy"
_TEMPERATURE = 0.05
_MOST_QUERIES, _BLOCK = 2048, 64


class Contrastive(Loss):
    """Khosla et al., "Supervised Contrastive Learning" (2020), on cosines.

    A sample counts if its batch has another of its class. An output of [tokens, features] is averaged first.
    """

    relates_samples, reads_logits, samples_per_class = True, False, 2

    def __init__(self, is_sequence: bool = False, mask: str | None = None) -> None:
        self._is_sequence, self.inputs = is_sequence, (mask,) if mask else ()
        self.terms = (Term("loss", lambda classes: np.count_nonzero(has_mate(classes))),)

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        return [Target("class", (), "int32")]

    def predictions(self, outputs: Sequence[Output], inputs: Sequence[Value]) -> Sequence[Value]:
        x = outputs[0].value
        if self._is_sequence:  # A sum points the same way as the mean.
            x = (x * inputs[0].astype(x.dtype)[..., None] if inputs else x).sum(1)
        x = x.reshape((x.shape[0], -1))
        return [x / ((x * x).sum(-1, keepdims=True) + 1e-12).sqrt()]

    def emit(
        self, outputs: Sequence[Output], targets: Sequence[Value], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        [vectors], [classes] = self.predictions(outputs, inputs), targets
        itself = np.eye(vectors.shape[0])
        log_p = (vectors @ vectors.transpose((1, 0)) / _TEMPERATURE - 1e4 * itself).log_softmax()
        mates = classes[:, None].equal(classes).astype(vectors.dtype) - itself
        return [-(log_p * mates).sum(1) / mates.sum(1).clip(1)]


class NeighbourAccuracy(Metric):
    """How often a sample's nearest neighbour is of its class, in an index that holds one other sample of each class.

    It is the exact mean over all such indexes, which is far steadier on few samples than a single search.
    """

    names, higher_is_better = (ACCURACY,), True

    def __init__(self) -> None:
        self._vectors, self._classes = Spool(FLOAT32), Spool(INT32)

    def start(self) -> NeighbourAccuracy:
        return NeighbourAccuracy()

    def add(self, predictions: Array, targets: Array) -> None:
        self._vectors.append(predictions)
        self._classes.append(targets)

    def result(self) -> Mapping[str, float]:
        classes = self._classes.array()
        vectors, asked = self._vectors.array().reshape(len(classes), -1), np.flatnonzero(has_mate(classes))
        asked, found = asked[:: ceil_div(len(asked), _MOST_QUERIES) or 1], []
        for start in range(0, len(asked), _BLOCK):
            queries = take(vectors, rows := asked[start : start + _BLOCK], FLOAT32)
            cosines = np.hstack([queries @ take(vectors, x, FLOAT32).T for x in stretches(vectors.shape)])
            for row, own in zip(rows, cosines, strict=True):
                found.append(_chance(np.delete(own, row), np.delete(classes, row), classes[row]))
        return {ACCURACY: float(np.mean(found)) if found else nan}


def _chance(cosines: Array, classes: Array, wanted: int) -> float:
    """Returns the chance that a random sample of the wanted class is nearer than a random one of each other."""
    ranked = classes[np.lexsort((classes == wanted, -cosines))]  # A tie is a miss.
    by_class, left = np.argsort(ranked, kind="stable"), np.empty(len(ranked))
    # How many of each sample's class are no nearer than it.
    left[by_class] = ranked[by_class].searchsorted(ranked[by_class], "right") - np.arange(len(ranked))
    unbeaten = np.cumprod(np.where(ranked == wanted, 1, 1 - 1 / left))
    return float(unbeaten[ranked == wanted].mean()) if np.isfinite(cosines).all() else nan


def has_mate(classes: Array) -> Array:
    _, inverse, counts = np.unique(classes, return_inverse=True, return_counts=True)
    return np.asarray(counts[inverse] > 1)
