"""Follows the batch axis through a graph, by each operation's own rule."""

from __future__ import annotations

from math import gcd

from onert_train.ir import Graph, Operation


def follow_batch(graph: Graph, copies: int) -> tuple[list[Operation], dict[int, int]] | None:
    """The operations that do `copies` runs at once, and the batch axis of each operand that has one.

    Inputs and outputs are joined along axis 0. None if an operation might mix the runs.
    """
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
    return (operations, batch_axis) if all(batch_axis.get(output) == 0 for output in graph.outputs) else None


def model_batch_size(graph: Graph) -> int:
    """The file's batch size, if its samples provably never meet. Otherwise one run is one sample."""
    ends = graph.types((*graph.inputs, *graph.outputs))
    samples = gcd(*(type.shape[0] if type.shape else 1 for type in ends))
    followed = follow_batch(graph.pruned(), 2) if samples > 1 else None
    if followed is None:
        return 1
    sizes = (graph.operands[operand].type.shape[axis] for operand, axis in followed[1].items())
    return samples if all(size % samples == 0 for size in sizes) else 1
