"""Finds the logits behind an output that is made of probabilities."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from onert_train.compiler.passes.simplify import simplify
from onert_train.ir import Graph
from onert_train.ops.elementwise import Clip, Elementwise, Exp, Sigmoid
from onert_train.ops.movement import Concat, Copy, Reshape, Slice, Transpose
from onert_train.ops.reduction import LogSoftmax, Softmax
from onert_train.ops.value import Value

# A clip this close to 0 and 1 only guards a later logarithm.
_GUARD = 1e-6


class Logits(NamedTuple):
    activation: str  # "softmax" or "sigmoid".
    operand: int | None = None  # None if the output is only some, or several, of the activation's results.
    axis: int = 0  # A softmax's.
    moves: tuple[Reshape | Transpose, ...] = ()  # What rearranges the activation's result into the output.

    def arranged(self, logits: Value, classes: int) -> Value | None:
        """The logits laid out as the output is, unless a softmax's classes do not then make rows of `classes`."""
        if self.activation == "softmax":
            before, size = logits.shape[: self.axis], logits.shape[self.axis]
            after = prod(logits.shape[self.axis + 1 :])
            # Numbers each element by the softmax that it belongs to, and moves the numbers as the output was moved.
            groups = (
                np.arange(prod(before) * after).reshape(-1, 1, after).repeat(size, 1).reshape(logits.shape)
            )
            for move in self.moves:
                groups = (
                    groups.transpose(move.order)
                    if isinstance(move, Transpose)
                    else groups.reshape(move.shape)
                )
            rows = groups.reshape(-1, classes)
            if size != classes or (rows != rows[:, :1]).any():
                return None
        for move in self.moves:
            logits = logits.apply(move)
        return logits


def find_logits(graph: Graph, output: int) -> Logits | None:
    """Sees through reshapes, transposes, casts and quantization."""
    moves: list[Reshape | Transpose] = []
    while (operation := graph.definition(output)) is not None:
        op, output = operation.op, operation.inputs[0] if operation.inputs else -1
        if isinstance(op, Sigmoid):
            return Logits("sigmoid", output, moves=tuple(moves))
        if isinstance(op, Softmax):
            return Logits("softmax", output, op.axis, tuple(moves))
        if isinstance(op, Exp) and (inner := graph.definition(output)) and isinstance(inner.op, LogSoftmax):
            return Logits("softmax", inner.inputs[0], inner.op.axis, tuple(moves))
        if isinstance(op, Clip) and op.low <= _GUARD and op.high >= 1 - _GUARD:
            continue
        if isinstance(op, Concat | Slice):
            parts = {
                found and found.activation for found in (find_logits(graph, x) for x in operation.inputs)
            }
            return Logits(activation) if len(parts) == 1 and (activation := parts.pop()) else None
        if isinstance(op, Reshape | Transpose):
            moves.insert(0, op)
        elif not (isinstance(op, Copy) or (isinstance(op, Elementwise) and op.rearranges)):
            break
    return None


def output_activation(graph: Graph, output: int) -> str | None:
    logits = find_logits(simplify(graph), output)
    return logits.activation if logits else None
