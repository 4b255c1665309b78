"""Softmax cross-entropy against class numbers, with no one-hot rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onert_train.ir import TensorType
from onert_train.ops.base import require_type
from onert_train.ops.comparison import And
from onert_train.ops.composite import Composite
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.lookups import gather_elements
from onert_train.ops.indexing import Gather
from onert_train.ops.labels import AgainstLabels, IsArgMax
from onert_train.ops.matmul import MatMul
from onert_train.ops.value import Value


class CrossEntropy(AgainstLabels, Composite):
    """(logits, labels): minus the log-probability of each row's label, or 0 where that is no class."""

    infer = AgainstLabels.infer

    def decompose(self, logits: Value, labels: Value) -> Value:
        return -at_labels(logits.log_softmax(), labels)

    def gradient(self, dy: Value, y: Value, logits: Value, labels: Value) -> tuple[Value, None]:
        return logits.apply(CrossEntropyGradient(), labels, dy), None


class CrossEntropyGradient(AgainstLabels):
    """(logits, labels, dy): dy times the softmax, less dy at the label; zeros where that is no class."""

    def infer(self, logits: TensorType, labels: TensorType, *dy: TensorType) -> TensorType:
        require_type(dy[0], super().infer(logits, labels), "gradient")
        return logits


@dataclass(frozen=True)
class LinearCrossEntropy(Composite):
    """(x, weight, labels): `CrossEntropy` and `IsArgMax` of the rows of x times the weight's transpose.

    If `trains`, a third output has the weight's rows averaged by each softmax, or zeros where the label is no class.
    The gradient then needs no second pass over the weight.
    """

    trains: bool
    differentiated = 1

    def decompose(self, x: Value, weight: Value, labels: Value) -> list[Value]:
        logits = x.apply(MatMul(transpose_b=True), weight)
        scores = [logits.apply(CrossEntropy(), labels), logits.apply(IsArgMax(), labels)]
        if not self.trains:
            return scores
        return [*scores, select(is_class(labels, weight.shape[0]), logits.softmax() @ weight, 0)]

    def gradient(self, dy: Value, *values: Any) -> tuple[Value, None, None]:
        *_, expected, _, weight, labels = values
        known = is_class(labels, weight.shape[0])
        wanted = weight.apply(Gather(0), select(known.reshape(labels.shape), labels, 0))
        return (expected - wanted) * select(known, dy, 0), None, None


def is_class(labels: Value, classes: int) -> Value:
    """Marks the labels that are class numbers, along a new last axis of size 1."""
    column = labels.reshape((*labels.shape, 1))
    return (column >= 0).apply(And(), column < classes)


def at_labels(rows: Value, labels: Value) -> Value:
    """Takes each row's element at its label, or 0 where that is no class. The last axis stays, with size 1."""
    known = is_class(labels, rows.shape[-1])
    safe = select(known, labels.reshape(known.shape), 0)
    return select(known, gather_elements(rows, safe, rows.rank - 1), 0)
