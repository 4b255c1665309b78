"""Lets operations write their results where other operands lie."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from onert_train.backends.contract import BackendContext
from onert_train.compiler.liveness import find_uses, viewed_operands
from onert_train.ir import Graph, Stage
from onert_train.ops.movement import Concat


class ConcatInPlace(Concat):
    is_join = True


def join_in_place(graph: Graph) -> Graph:
    """Has a Concat's inputs written straight into its output, if each is one unbroken stretch of it."""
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


def write_in_place(graph: Graph, contexts: Mapping[str, BackendContext]) -> Graph:
    """Lets an operation write its first result over an input that nothing reads later in the linear order."""
    owners = viewed_operands(graph)
    uses = find_uses(graph, owners)
    # The caller's arrays, and sub-tensors, have their places already.
    placed = {owners[output] for output in graph.outputs}
    for operation in graph.operations:
        if operation.op.is_join:
            placed.update(owners[x] for x in (*operation.inputs, *operation.outputs))
    operations = list(graph.operations)
    for at, operation in enumerate(operations):
        if not operation.op.has_kernel or operation.op.overwrites or not operation.outputs:
            continue
        result = operation.outputs[0]
        for operand in contexts[operation.backend].overwritable(graph, operation):
            owner, output = owners[operand], graph.operands[result]
            if uses[owner][-1] != at or owner in placed or result in placed or not output.is_planned:
                continue
            producer = graph.definition(owner)
            if (
                graph.operands[operand].type == output.type
                and producer is not None
                and producer.stage is operation.stage
                and not producer.op.overwrites
                and all(operations[user].stage is operation.stage for user in graph.users[result])
                # Read under two shapes, its elements might be wanted again after they were replaced.
                and all(x == operand or owners[x] != owner for x in operation.inputs)
            ):
                operations[at] = operation._replace(reuses=operand)
                break
    return graph.with_operations(operations)
