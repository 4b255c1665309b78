"""The contrastive loss, and nearest-neighbour accuracy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import nan

import numpy as np

from onert_train.data.rows import Spool, take
from onert_train.ir import FLOAT32, INT32, Array
from onert_train.losses.base import Loss, Output, OutputSpec, Target, Term
from onert_train.metrics.base import Metric
from onert_train.ops.value import Value

ACCURACY = "neighbour_accuracy"
_TEMPERATURE = 0.05
_BLOCK = 1024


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
    """The share of samples whose nearest other sample is of their class. One alone in its class is not asked."""

    names, higher_is_better = (ACCURACY,), True

    def start(self) -> NeighbourAccuracy:
        fresh = NeighbourAccuracy()
        fresh._vectors, fresh._classes = Spool(FLOAT32), Spool(INT32)
        return fresh

    _vectors: Spool
    _classes: Spool

    def add(self, predictions: Array, targets: Array) -> None:
        self._vectors.append(predictions)
        self._classes.append(targets)

    def result(self) -> Mapping[str, float]:
        classes = self._classes.array()
        found, cosines = nearest(self._vectors.array().reshape(len(classes), -1))
        is_asked = has_mate(classes)
        is_sound = is_asked.any() and np.isfinite(cosines).all()
        return {ACCURACY: float((classes[found] == classes)[is_asked].mean()) if is_sound else nan}


def has_mate(classes: Array) -> Array:
    _, inverse, counts = np.unique(classes, return_inverse=True, return_counts=True)
    return np.asarray(counts[inverse] > 1)


def nearest(vectors: Array) -> tuple[Array, Array]:
    """Returns each unit vector's nearest other one, and their cosine. Works a block at a time."""
    found, best = np.zeros(len(vectors), np.int64), np.full(len(vectors), -np.inf, FLOAT32)
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(vectors), _BLOCK)]
    for ours in blocks:
        queries = take(vectors, ours, FLOAT32)
        for theirs in blocks:
            cosines = queries @ take(vectors, theirs, FLOAT32).T
            if ours == theirs:
                np.fill_diagonal(cosines, -np.inf)
            is_nearer = cosines.max(1) > best[ours]
            found[ours] = np.where(is_nearer, cosines.argmax(1) + theirs.start, found[ours])
            best[ours] = np.maximum(best[ours], cosines.max(1))
    return found, best
