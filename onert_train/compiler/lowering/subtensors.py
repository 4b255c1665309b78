"""Has the inputs of a Concat written straight into its output."""

from __future__ import annotations

from math import prod

from onert_train.ir import Graph, Stage
from onert_train.ops.movement import Concat


class ConcatInPlace(Concat):
    is_join = True


def join_in_place(graph: Graph) -> Graph:
    """Kernels write dense tensors, so this applies where each input is one unbroken stretch of the output."""
    taken = {graph.viewed(output) for output in graph.outputs}

    def is_movable(operand: int) -> bool:
        producer = graph.definition(operand)
        if producer is None or operand in taken or not graph.operands[operand].is_planned:
            return False
        return producer.stage is Stage.BODY and not producer.op.overwrites

    operations = []
    for operation in graph.operations:
        if type(operation.op) is Concat:
            output, parts = graph.operands[operation.outputs[0]], [graph.viewed(x) for x in operation.inputs]
            is_dense = output.is_planned and prod(output.type.shape[: operation.op.axis]) == 1
            if is_dense and len(set(parts)) == len(parts) and all(map(is_movable, parts)):
                taken.update(parts)
                operation = operation._replace(op=ConcatInPlace(operation.op.axis), scratch=None)
        operations.append(operation)
    return graph.with_operations(operations)
