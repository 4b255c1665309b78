"""Makes one run of a graph do the work of several, where that is provably the same."""

from __future__ import annotations

from dataclasses import replace

from onert_train.ir import Graph
from onert_train.ops.base import scaled


def rebatch(graph: Graph, copies: int) -> Graph | None:
    """The graph that maps `copies` inputs, joined along axis 0, to their outputs, joined likewise.

    Follows the batch axis through each operation's own rule. None if one of them might mix the runs.
    """
    if copies == 1:
        return graph
    if any(graph.operands[operand].type.rank == 0 for operand in graph.inputs):
        return None
    batch_axis = dict.fromkeys(graph.inputs, 0)
    operations = []
    for operation in graph.operations:
        axes = tuple([batch_axis.get(operand) for operand in operation.inputs])
        if any(axis is not None for axis in axes):
            rule = operation.op.rebatch(copies, axes, graph.types(operation.inputs))
            if rule is None:
                return None
            operation = operation._replace(op=rule[0])
            batch_axis.update(dict.fromkeys(operation.outputs, rule[1]))
        operations.append(operation)
    if any(batch_axis.get(output) != 0 for output in graph.outputs):
        return None
    operands = list(graph.operands)
    for index, axis in batch_axis.items():
        type = operands[index].type
        operands[index] = operands[index]._replace(type=type.with_shape(scaled(type.shape, axis, copies)))
    return replace(graph, operands=tuple(operands), operations=tuple(operations))
