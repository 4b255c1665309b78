"""Brings the blocks of a transformer into the forms that run as single kernels."""

from __future__ import annotations

from dataclasses import replace

from onert_train.compiler.passes.transposes import transposed
from onert_train.ir import Graph, Operation
from onert_train.ops.composites.attention import SWAP_HEADS_AND_TIME, Attention, RoPE
from onert_train.ops.elementwise import Mul
from onert_train.ops.maths import Silu, SwiGLU
from onert_train.ops.movement import Transpose
from onert_train.ops.rewriting import Match, Pattern, Rewriter, Rule, rewrite
from onert_train.ops.value import Value

_SWAP = Transpose(SWAP_HEADS_AND_TIME)
# Up to here, the weights take less memory than a block's other activations.
_MOST_KEYS_SAVED = 256


def fuse_blocks(graph: Graph) -> Graph:
    gated = Pattern(Mul, Pattern(Silu, "gate"), "other")
    rotated = Pattern(RoPE, Pattern(Transpose, "x"), "cos", "sin")
    fused = rewrite(graph, [Rule(gated, _swiglu), Rule(rotated, _rotate_first)])
    return graph if fused is graph else fused.pruned()


def keep_batch_first(graph: Graph) -> Graph:
    """Leaves a batch of one in front, where PyTorch's attention turns to [time, batch] and back."""
    if not any(isinstance(each.op, Attention) for each in graph.operations):
        return graph
    activations = graph.downstream(graph.inputs)

    def turn(rewriter: Rewriter, match: Match) -> Value | None:
        op, (x,), (y,), *_ = match.operation
        assert isinstance(op, Transpose)
        order, source = op.order, graph.definition(graph.viewed(x))
        if x not in activations or order[0] == 0:
            return None
        if source and isinstance(source.op, Attention) and rewriter.shape(x)[0] == 1:
            order = (0, *filter(None, order))
        return transposed(rewriter.value(x), order).reshape(rewriter.shape(y))

    return rewrite(graph, [Rule(Transpose, turn)])


def save_attention_weights(graph: Graph) -> Graph:
    """Lets attention on short sequences keep its weights for the gradient, which saves a sixth of its time."""

    def mark(rewriter: Rewriter, match: Match) -> Operation | None:
        op, (_, keys, *_), *_ = match.operation
        assert isinstance(op, Attention)
        if op.causal or rewriter.shape(keys)[2] > _MOST_KEYS_SAVED:
            return None
        return match.operation._replace(op=replace(op, saves_weights=True))

    return rewrite(graph, [Rule(Attention, mark)])


def _swiglu(rewriter: Rewriter, match: Match) -> Value | None:
    gate, other = rewriter.values((match.operands["gate"], match.operands["other"]))
    silu = rewriter.graph.operations[match.members[0]].op
    return gate.apply(SwiGLU(), other) if silu == Silu() and gate.type == other.type else None


def _rotate_first(rewriter: Rewriter, match: Match) -> Value | None:
    """Moves a transpose after a rotation, where attention can read through it."""
    if rewriter.graph.operations[match.members[0]].op != _SWAP:
        return None
    x, *tables = rewriter.values(match.operands[name] for name in ("x", "cos", "sin"))
    return x.apply(match.operation.op, *map(_swapped, tables)).apply(_SWAP)


def _swapped(table: Value) -> Value:
    batch, heads, time, size = shape = (1,) * (4 - table.rank) + table.shape
    if 1 in (heads, time):
        return table.reshape((batch, time, heads, size))
    return table.reshape(shape).apply(_SWAP)
