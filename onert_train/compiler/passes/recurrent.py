"""Removes the passes over whole sequences that files put around their recurrent layers."""

from __future__ import annotations

from functools import partial
from math import prod

from onert_train.ir import Graph, Operation, Shape
from onert_train.ops.composites.recurrent import Recurrent
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.movement import Reshape, Transpose
from onert_train.ops.rewriting import Match, Pattern, Rewriter, Rule, rewrite, walk_back
from onert_train.ops.strided_view import StridedView
from onert_train.ops.value import Value


def tidy_sequences(graph: Graph) -> Graph:
    if not any(isinstance(operation.op, Recurrent) for operation in graph.operations):
        return graph
    biases = Pattern(BiasAdd, Pattern(BiasAdd, "x", "first"), "second")
    rules = [Rule(biases, partial(_one_bias, graph.downstream(graph.inputs))), Rule(Transpose, _cancel)]
    return rewrite(graph, rules).pruned()


def _one_bias(activations: set[int], rewriter: Rewriter, match: Match) -> Value | None:
    x, first, second = rewriter.values(match.operands[name] for name in ("x", "first", "second"))
    return x.apply(BiasAdd(), first + second) if activations.isdisjoint((first.index, second.index)) else None


def _cancel(rewriter: Rewriter, match: Match) -> Value | None:
    """Replaces the longest chain of transposes and reshapes that puts every element back in its place."""
    _, chain = walk_back(rewriter.graph, y := match.operation.outputs[0], _rearranges)
    for start, first in enumerate(chain):
        x, shape = rewriter.value(first.inputs[0]), rewriter.shape(y)
        # A single transpose of a batch of one moves nothing either, but says where a larger batch would go.
        is_pair = sum(isinstance(each.op, Transpose) for each in chain[start:]) > 1
        if is_pair and x.shape[:1] == shape[:1] and _keeps_order(rewriter, x.shape, chain[start:]):
            return x.reshape(shape)
    return None


def _rearranges(operation: Operation) -> bool:
    return isinstance(operation.op, Transpose | Reshape)


def _keeps_order(rewriter: Rewriter, shape: Shape, chain: list[Operation]) -> bool:
    if not (size := prod(shape)):
        return False
    view: StridedView | None = StridedView.dense(shape)
    for op, (x,), *_ in chain:
        view = view and view.moved(op, rewriter.shape(x))
    return view is not None and view.axes((size,)) == StridedView.dense(shape).axes((size,))
