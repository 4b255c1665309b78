"""COCO's average precision, for detectors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from onert_train.ir import Array
from onert_train.metrics.base import Metric
from onert_train.ops.boxes import iou

_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_DETECTIONS = 100  # Of each class in each image.


class AveragePrecision(Metric):
    """COCO's AP, the mean over overlaps from 0.5 to 0.95, and AP50, each over the classes that have boxes.

    `decode` turns a batch of predictions into rows of (class, top, left, bottom, right, score) for each image.
    The targets, or the first of them, are such rows without the score. Rows of a negative class are padding.
    """

    names = ("AP", "AP50")
    higher_is_better = True

    def __init__(self, decode: Callable[[Any], Iterable[Array]] = iter) -> None:
        self._decode = decode
        self._wanted: dict[int, int] = defaultdict(int)
        # For each class, float32 pairs: a detection's score, and a bit for each overlap at which it is a hit.
        self._found: dict[int, bytearray] = defaultdict(bytearray)

    def start(self) -> Self:
        return type(self)(self._decode)

    def add(self, predictions: Any, targets: Any) -> None:
        targets = targets[0] if isinstance(targets, list) else targets
        for found, wanted in zip(self._decode(predictions), targets, strict=True):
            found = found[np.argsort(-found[:, 5], kind="stable")].astype(np.float64)
            for number in {int(each) for each in (*found[:, 0], *wanted[:, 0]) if each >= 0}:
                ours, theirs = found[found[:, 0] == number][:_MOST_DETECTIONS], wanted[wanted[:, 0] == number]
                hits = _hits(iou(ours[:, 1:5], theirs[:, 1:].astype(np.float64)))
                self._wanted[number] += len(theirs)
                bits = hits @ (1 << np.arange(len(_OVERLAPS)))
                self._found[number] += np.column_stack([ours[:, 5], bits]).astype(np.float32).tobytes()

    def by_class(self) -> dict[int, Array]:
        """Returns the average precision at each overlap, for each class that has boxes."""
        return {
            number: _precisions(np.frombuffer(self._found[number], np.float32).reshape(-1, 2), wanted)
            for number, wanted in sorted(self._wanted.items())
            if wanted
        }

    def result(self) -> Mapping[str, float]:
        table = np.array(list(self.by_class().values()) or [np.zeros(len(_OVERLAPS))])
        return {"AP": float(table.mean()), "AP50": float(table[:, 0].mean())}


def _hits(overlaps: Array) -> Array:
    """Gives each detection in turn the free box that it overlaps most. Returns [detections, overlaps]."""
    hits = np.zeros((len(overlaps), len(_OVERLAPS)), bool)
    is_free = np.ones((len(_OVERLAPS), overlaps.shape[1]), bool)
    for at in np.flatnonzero(overlaps.max(axis=1, initial=0) >= _OVERLAPS[0]):
        free = overlaps[at, ::-1] * is_free  # Backwards, since COCO gives a tie to the last box.
        hits[at] = free.max(axis=1) >= _OVERLAPS
        is_free[hits[at], free.argmax(axis=1)[hits[at]]] = False
    return hits


def _precisions(found: Array, wanted: int) -> Array:
    bits = found[np.argsort(-found[:, 0], kind="stable"), 1].astype(int)
    means = []
    for overlap in range(len(_OVERLAPS)):
        hits = np.cumsum(bits >> overlap & 1)
        precision = np.append(hits / np.arange(1, len(hits) + 1), 0)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        means.append(best_from_here[np.searchsorted(hits / wanted, _RECALLS)].mean())
    return np.array(means)
