"""Finds the logits behind an output that is made of probabilities."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from onert_train.compiler.passes.simplify import simplify
from onert_train.ir import Graph, Operation, Shape
from onert_train.ops.composite import outlined
from onert_train.ops.elementwise import Clip, Exp, Log, Sigmoid
from onert_train.ops.movement import Copy, Reshape, Transpose
from onert_train.ops.outputs import OutputInfo, describe_output
from onert_train.ops.reduction import LogSoftmax, Softmax
from onert_train.ops.rewriting import (
    converts,
    walk_back,
)

# A clip this close to 0 and 1 only guards a later logarithm.
_GUARD = 1e-6


class Logits(NamedTuple):
    activation: str  # "softmax" or "sigmoid".
    operand: int
    axis: int = 0  # A softmax's.
    moves: tuple[Reshape | Transpose, ...] = ()  # What rearranges the activation's result into the output.

    def makes_rows(self, shape: Shape, classes: int) -> bool:
        """Tells whether logits of this shape, once moved, have each softmax's classes in a row of `classes`."""
        if self.activation != "softmax":
            return True
        before, size, after = prod(shape[: self.axis]), shape[self.axis], prod(shape[self.axis + 1 :])
        # Numbers each element by the softmax that it belongs to, and moves the numbers as the output was moved.
        groups = np.arange(before * after).reshape(-1, 1, after).repeat(size, 1).reshape(shape)
        for move in self.moves:
            groups = (
                groups.transpose(move.order) if isinstance(move, Transpose) else groups.reshape(move.shape)
            )
        rows = groups.reshape(-1, classes)
        return size == classes and bool((rows == rows[:, :1]).all())


def find_logits(graph: Graph, output: int) -> Logits | None:
    """Finds the one softmax or sigmoid that makes an output, through reshapes, transposes, casts and quantization."""
    output, passed = walk_back(graph, output, _keeps_probabilities)
    moves = tuple(each.op for each in passed if isinstance(each.op, Reshape | Transpose))
    if (last := graph.definition(output)) is None:
        return None
    if isinstance(last.op, Sigmoid):
        return Logits("sigmoid", last.inputs[0], moves=moves)
    kind: type[Softmax | LogSoftmax] = LogSoftmax if isinstance(last.op, Exp) else Softmax
    softmax = graph.definition(last.inputs[0]) if isinstance(last.op, Exp | Log) else last
    if softmax and isinstance(softmax.op, kind):
        return Logits("softmax", softmax.inputs[0], softmax.op.axis, moves)
    return None


def _keeps_probabilities(operation: Operation) -> bool:
    op = operation.op
    is_guard = isinstance(op, Clip) and op.low <= _GUARD and op.high >= 1 - _GUARD
    return is_guard or isinstance(op, Reshape | Transpose | Copy) or converts(operation)


def output_info(graph: Graph, output: int) -> OutputInfo:
    """Describes an output as the file spells it or, failing that, with its formulas recognised."""
    info = describe_output(graph, output)
    if info.values == "unknown":
        return describe_output(simplify(outlined(graph)), output)._replace(class_axis=info.class_axis)
    return info


def output_activation(graph: Graph, output: int) -> str | None:
    """Returns "softmax" or "sigmoid" for an output of probabilities that come from one."""
    info = output_info(graph, output)
    return info.activation if info.values == "probabilities" else None
