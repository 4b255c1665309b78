"""A rough price for an operation, in multiply-adds, by which plans are compared."""

from __future__ import annotations

from onert_train.ir import Graph, Operation

# Reading or writing one element that is not in the nearest cache.
_MOVE = 6
# Starting a kernel, and the barrier after it.
OPERATION_COST = 20_000


def cost(graph: Graph, operation: Operation) -> int:
    if not operation.op.has_kernel:
        return 0
    moved = sum(abs(type.size) for type in graph.types((*operation.inputs, *operation.outputs)))
    return graph.work(operation) + _MOVE * moved + OPERATION_COST
