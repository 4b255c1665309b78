"""Accuracy as operations of the step, where it costs next to nothing. Each gives a score for every row."""

from __future__ import annotations

from onert_train.ops.labels import IsArgMax, SameArgMax
from onert_train.ops.value import Value


def categorical_accuracy(scores: Value, targets: Value) -> Value:
    """Takes class numbers, or rows like those of `scores`."""
    return scores.apply(SameArgMax() if targets.type.is_float else IsArgMax(), targets)


def binary_accuracy(scores: Value, threshold: float, targets: Value) -> Value:
    def above(x: Value, limit: float) -> Value:
        return (x - limit).sign().clip(0)

    return (1 - abs(above(scores, threshold) - above(targets, 0.5))).mean([-1], keepdims=True)
