"""Lets an elementwise operation write over an input that nothing reads afterwards."""

from __future__ import annotations

from collections.abc import Mapping

from onert_train.backends.contract import BackendContext
from onert_train.ir import Graph


def write_in_place(graph: Graph, contexts: Mapping[str, BackendContext]) -> Graph:
    """Holds for the linear order only."""
    last_read = {
        graph.viewed(x): at for at, operation in enumerate(graph.operations) for x in operation.inputs
    }
    # The caller's arrays, and sub-tensors, have their places already.
    placed = {graph.viewed(output) for output in graph.outputs}
    for operation in graph.operations:
        if operation.op.is_join:
            placed.update(map(graph.viewed, (*operation.inputs, *operation.outputs)))
    operations = list(graph.operations)
    for at, operation in enumerate(operations):
        if not operation.op.has_kernel or operation.op.overwrites or len(operation.outputs) != 1:
            continue
        output = graph.operands[operation.outputs[0]]
        stays = all(operations[user].stage is operation.stage for user in graph.users[operation.outputs[0]])
        if operation.outputs[0] in placed or not output.is_planned or not stays:
            continue
        for operand in contexts[operation.backend].overwritable(graph, operation):
            owner = graph.viewed(operand)
            producer = graph.definition(owner)
            is_spent = (
                last_read[owner] == at and owner not in placed and graph.operands[operand].type == output.type
            )
            is_plain = (
                producer is not None and producer.stage is operation.stage and not producer.op.overwrites
            )
            # Read under two shapes, its elements might be wanted again after they were replaced.
            if (
                is_spent
                and is_plain
                and all(x == operand or graph.viewed(x) != owner for x in operation.inputs)
            ):
                operations[at] = operation._replace(reuses=operand)
                break
    return graph.with_operations(operations)
