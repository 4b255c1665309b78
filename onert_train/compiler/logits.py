"""Finds the logits behind an output that is made of probabilities."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from onert_train.ir import Graph
from onert_train.ops.elementwise import Cast, Sigmoid
from onert_train.ops.movement import Copy, Reshape
from onert_train.ops.reduction import Softmax


class Logits(NamedTuple):
    activation: str  # "softmax" or "sigmoid".
    operand: int
    classes: int | None  # How many consecutive elements a softmax normalises; None if they lie apart.


def find_logits(graph: Graph, output: int) -> Logits | None:
    operation = graph.definition(output)
    while operation is not None and isinstance(operation.op, (Reshape, Cast, Copy)):
        operation = graph.definition(operation.inputs[0])
    if operation is None:
        return None
    if isinstance(operation.op, Sigmoid):
        return Logits("sigmoid", operation.inputs[0], None)
    if isinstance(operation.op, Softmax):
        classes, *inner = graph.operands[operation.inputs[0]].type.shape[operation.op.axis :]
        return Logits("softmax", operation.inputs[0], classes if prod(inner) == 1 else None)
    return None


def output_activation(graph: Graph, output: int) -> str | None:
    logits = find_logits(graph, output)
    return logits.activation if logits else None
