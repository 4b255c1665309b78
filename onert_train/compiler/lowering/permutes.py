"""Brings each operand into the memory space of the backend that reads it."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby

from onert_train.ir import Graph, Operand, Operation, Storage
from onert_train.ops.layout import Permute, Reshaped


def insert_permutes(graph: Graph, space_of: Callable[[str], str]) -> Graph:
    """Adds a Permute for each operand and each other space that needs it, and none that is needless.

    Backends in one space read each other's tensors where they lie. A constant's Permute runs once, at set-up,
    and is that space's own copy. Variables need none: they keep track of their own copies.
    """
    operands: list[Operand] = list(graph.operands)
    operations: list[Operation] = []
    copies: dict[tuple[int, str], int] = {}

    def bring(operand: int, space: str, reader: Operation) -> int:
        source = operands[operand]
        if source.storage is Storage.ACCUMULATOR:
            operands[operand] = source._replace(space=space)
        if operands[operand].space == space or source.storage is Storage.VARIABLE:
            return operand
        if (operand, space) not in copies:
            copy = copies[operand, space] = len(operands)
            operands.append(Operand(source.type, name=source.name, space=space))
            permute = Permute(source.space, space)
            operations.append(
                reader._replace(op=permute, inputs=(operand,), outputs=(copy,), backend="builtin")
            )
        return copies[operand, space]

    for (backend, _), group in groupby(
        graph.operations, lambda operation: (operation.backend, operation.stage)
    ):
        # All of a run's Permutes go in front of it, so that they do not split it.
        space, run = space_of(backend), []
        for operation in group:
            inputs = tuple([bring(operand, space, operation) for operand in operation.inputs])
            for output in operation.outputs:
                operands[output] = operands[output]._replace(space=space)
            op = Reshaped(operands[output].type.shape) if space and operation.op.is_view else operation.op
            run.append(operation._replace(op=op, inputs=inputs))
        operations += run
    outputs = [
        output if (producer := graph.definition(output)) is None else bring(output, "", producer)
        for output in graph.outputs
    ]
    return Graph(tuple(operands), tuple(operations), graph.inputs, tuple(outputs))
