"""Losses that are part of a model."""

from __future__ import annotations

from onert_train.formats.onnx.operators.attributes import choice
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import INT64
from onert_train.ops.comparison import Equal
from onert_train.ops.composites import lookups
from onert_train.ops.composites.activations import select
from onert_train.ops.reduction import LogSoftmax
from onert_train.ops.value import Value


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(node: Node, x: Value, labels: Value, weights: Value | None = None) -> Value:
    labels = labels.astype(INT64)
    ignored = node.int("ignore_index", None)
    is_ignored = labels.apply(Equal(), -(2**63) if ignored is None else ignored)
    classes = select(is_ignored, labels.lift(0), labels)
    picked = lookups.gather_elements(x, classes.reshape((*x.shape[:1], 1, *x.shape[2:])), x.axis(1))
    shares = x.lift(1) if weights is None else lookups.gather(weights, classes, 0)
    losses = select(is_ignored, x.lift(0), -picked.reshape(labels.shape) * shares)
    reduction = choice(node, "reduction", "mean", "sum", "none")
    if reduction == "mean":
        return losses.sum() / select(is_ignored, x.lift(0), shares).sum()
    return losses.sum() if reduction == "sum" else losses


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(node: Node, x: Value, labels: Value, weights: Value | None = None) -> tuple[Value, Value]:
    logarithms = x.apply(LogSoftmax(x.axis(1)))
    return negative_log_likelihood(node, logarithms, labels, weights), logarithms
