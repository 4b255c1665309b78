"""Brings the blocks of a transformer into the forms that run as single kernels."""

from __future__ import annotations

from dataclasses import replace

from onert_train.ir import Graph
from onert_train.ops.composites.attention import SWAP_HEADS_AND_TIME, Attention, RoPE
from onert_train.ops.elementwise import Mul
from onert_train.ops.maths import Silu, SwiGLU
from onert_train.ops.movement import Transpose
from onert_train.ops.rewriting import Match, Pattern, Rewriter, Rule, rewrite
from onert_train.ops.value import Value

_SWAP = Transpose(SWAP_HEADS_AND_TIME)


def fuse_blocks(graph: Graph) -> Graph:
    gated = Pattern(Mul, Pattern(Silu, "gate"), "other")
    fused = rewrite(graph, [Rule(gated, _swiglu), Rule(Attention, _time_first)])
    return graph if fused is graph else fused.pruned()


def _swiglu(rewriter: Rewriter, match: Match) -> Value | None:
    gate, other = rewriter.values((match.operands["gate"], match.operands["other"]))
    silu = rewriter.graph.operations[match.members[0]].op
    return gate.apply(SwiGLU(), other) if silu == Silu() and gate.type == other.type else None


def _time_first(rewriter: Rewriter, match: Match) -> Value | None:
    """Lets attention read and write [batch, time, heads, features], where transposes surround it."""
    op, inputs, graph = match.operation.op, match.operation.inputs, rewriter.graph
    assert isinstance(op, Attention)
    after = rewriter.sole_user(match.operation)
    if op.time_first or after is None or graph.operations[after].op != _SWAP:
        return None
    q, k, v = (_before_swap(rewriter, x) for x in inputs[:3])
    if q is None or k is None or v is None:
        return None
    rewriter.absorb([after])
    return q.apply(replace(op, time_first=True), k, v, *rewriter.values(inputs[3:]))


def _before_swap(rewriter: Rewriter, operand: int) -> Value | None:
    """Returns what the operand is a transpose of, with any rotation since then done on that."""
    if (operation := rewriter.graph.definition(operand)) is None:
        return None
    if operation.op == _SWAP:
        return rewriter.value(operation.inputs[0])
    if not isinstance(operation.op, RoPE) or (x := _before_swap(rewriter, operation.inputs[0])) is None:
        return None
    return x.apply(operation.op, *map(_swapped, rewriter.values(operation.inputs[1:])))


def _swapped(table: Value) -> Value:
    batch, heads, time, size = shape = (1,) * (4 - table.rank) + table.shape
    if 1 in (heads, time):
        return table.reshape((batch, time, heads, size))
    return table.reshape(shape).apply(_SWAP)
