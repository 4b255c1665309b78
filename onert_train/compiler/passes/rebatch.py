"""Makes one run of a graph do the work of several, where that is provably the same."""

from __future__ import annotations

from dataclasses import replace

from onert_train.ir import Graph
from onert_train.ops.base import scaled
from onert_train.ops.batching import follow_batch


def rebatch(graph: Graph, copies: int) -> Graph | None:
    """Returns the graph that maps `copies` inputs, joined along axis 0, to their outputs, joined likewise."""
    if copies == 1:
        return graph
    if (followed := follow_batch(graph, copies)) is None:
        return None
    operations, batch_axis = followed
    operands = list(graph.operands)
    for index, axis in batch_axis.items():
        type = operands[index].type
        operands[index] = operands[index]._replace(type=type.with_shape(scaled(type.shape, axis, copies)))
    return replace(graph, operands=tuple(operands), operations=tuple(operations))
