"""Decides when each operation runs, and puts the operations in that order."""

from __future__ import annotations

from onert_train.ir import Graph, Phase, Stage, Storage

_AVAILABLE_FROM = {
    Storage.COMPUTED: Stage.SETUP,
    Storage.CONSTANT: Stage.SETUP,
    Storage.VARIABLE: Stage.PROLOGUE,
    Storage.INPUT: Stage.BODY,
    Storage.ACCUMULATOR: Stage.BODY,
}


def linearize(graph: Graph) -> Graph:
    """Runs each operation as early, and so as seldom, as its inputs allow; a stage keeps its inner order."""
    available = [_AVAILABLE_FROM[operand.storage] for operand in graph.operands]
    operations = []
    for operation in graph.operations:
        earliest = Stage.UPDATE if operation.phase is Phase.UPDATE else operation.op.earliest_stage
        stage = max([earliest, *[available[operand] for operand in operation.inputs]])
        for output in operation.outputs:
            available[output] = stage
        operations.append(operation if operation.stage is stage else operation._replace(stage=stage))
    return graph.with_operations(sorted(operations, key=lambda operation: operation.stage))
