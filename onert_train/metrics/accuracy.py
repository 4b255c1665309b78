"""Accuracy, as operations. Each function gives a share of right answers for every row."""

from __future__ import annotations

from onert_train.ops.labels import SameArgMax
from onert_train.ops.value import Value


def categorical_accuracy(scores: Value, targets: Value) -> Value:
    return scores.apply(SameArgMax(), targets)


def binary_accuracy(scores: Value, threshold: float, targets: Value) -> Value:
    def above(x: Value, limit: float) -> Value:
        return (x - limit).sign().clip(0)

    return (1 - abs(above(scores, threshold) - above(targets, 0.5))).mean([-1], keepdims=True)
