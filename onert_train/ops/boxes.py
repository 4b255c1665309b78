"""Arithmetic on arrays of boxes, each (top, left, bottom, right)."""

from __future__ import annotations

import numpy as np

from onert_train.ir import Array


def iou(a: Array, b: Array) -> Array:
    """Returns the intersection over union of each of `a` with each of `b`. An empty box overlaps nothing."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    both = sides.clip(min=0).prod(-1)
    either = (a[:, 2:] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:] - b[:, :2]).prod(-1) - both
    return np.asarray(both / np.where(both > 0, either, 1))


def non_max_suppression(
    boxes: Array, scores: Array, most_iou: float, most: int, classes: Array | None = None
) -> Array:
    """Returns the positions of at most `most` boxes, best first, that overlap no better one by over `most_iou`.

    With `classes`, only boxes of one class suppress each other.
    """
    left, kept = np.argsort(-scores, kind="stable"), list[int]()
    while left.size and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        is_covered = iou(boxes[best, None], boxes[left])[0] > most_iou
        left = left[~(is_covered if classes is None else is_covered & (classes[left] == classes[best]))]
    return np.array(kept, np.intp)
