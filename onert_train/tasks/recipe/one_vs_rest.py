"""Trains a new head that ends in a sigmoid, so that each class's score is its own probability.

A cross-entropy over the classes would fix only the scores' ratios, and leave the application's thresholds to chance.
"""

from __future__ import annotations

import numpy as np

from onert_train.losses import SparseCategoricalCrossentropy
from onert_train.losses.base import Output
from onert_train.ops.value import Value
from onert_train.tasks.recipe.pieces import Pieces


class OneVsRest(SparseCategoricalCrossentropy):
    """The sum of each class's binary cross-entropy, for targets that are class numbers."""

    name = "one_vs_rest"
    activation = "sigmoid"

    def rows(self, output: Output, target: Value) -> Value:
        logits, classes = self.logits(output), output.spec.classes
        assert logits is not None
        hot = target.reshape((*logits.shape[:-1], 1)).equal(np.arange(classes)).astype(logits.dtype)
        rows = (logits.softplus() - self.smoothed(hot, classes) * logits).sum(-1)
        weights = self.weights_for(classes)
        return rows if weights is None else rows * (hot * weights).sum(-1)


def sigmoid_offset(logits: Pieces) -> float:
    """Finds what to add to a softmax's logits, so that their sigmoids sum to one on average. The order stays."""
    low, high = -max(float(x.max()) for _, x in logits) - 20, -min(float(x.min()) for _, x in logits) + 20
    for _ in range(40):
        middle = (low + high) / 2
        total = sum(float((1 + np.tanh((x + middle) / 2)).sum()) for _, x in logits) / logits.size / 2
        low, high = (middle, high) if total < 1 else (low, middle)
    return low
