"""Checks that a graph is acyclic, that its edges are consistent, and that each operation is valid."""

from __future__ import annotations

from onert_train.ir.errors import GraphError, ShapeError
from onert_train.ir.graph import Graph, Operation, Storage


def verify(graph: Graph) -> None:
    _verify_operands(graph)
    defined = {
        index for index, operand in enumerate(graph.operands) if operand.storage is not Storage.COMPUTED
    }
    overwritten: set[int] = set()
    checked: set[object] = set()
    viewed: dict[int, int] = {}
    for operation in graph.operations:
        # An order in which every operand is defined before it is read proves that there is no cycle.
        for operand in operation.inputs:
            if operand not in defined:
                raise GraphError(f"{operation} reads operand {operand}, which nothing has defined yet")
            if viewed.get(operand, operand) in overwritten:
                raise GraphError(f"{operation} reads operand {operand} after it was overwritten")
        for operand in operation.outputs:
            if operand in defined or not 0 <= operand < len(graph.operands):
                raise GraphError(f"{operation} defines operand {operand}, which is defined already or absent")
            defined.add(operand)
        for operand in operation.inputs[: operation.op.overwrites]:
            overwritten.add(viewed.get(operand, operand))
        signature = operation.op, graph.types(operation.inputs), graph.types(operation.outputs)
        if signature not in checked:
            _verify_types(graph, operation)
            checked.add(signature)
        if operation.op.is_view and operation.op.part_at is None:
            viewed[operation.outputs[0]] = viewed.get(operation.inputs[0], operation.inputs[0])
    for operand in graph.outputs:
        if operand not in defined:
            raise GraphError(f"nothing defines operand {operand}, which is an output of the graph")


def _verify_operands(graph: Graph) -> None:
    declared = [index for index, operand in enumerate(graph.operands) if operand.storage is Storage.INPUT]
    if sorted(graph.inputs) != declared:
        raise GraphError(
            f"the graph lists inputs {list(graph.inputs)}, but its input operands are {declared}"
        )
    for index, operand in enumerate(graph.operands):
        data = operand.data
        if operand.storage is Storage.CONSTANT and (data is None or (data.dtype, data.shape) != operand.type):
            raise GraphError(f"constant {operand.name or index!r} does not hold data of type {operand.type}")


def _verify_types(graph: Graph, operation: Operation) -> None:
    inputs = graph.types(operation.inputs)
    if not operation.op.allows_dynamic and any(x.is_dynamic for x in inputs):
        raise ShapeError(f"{operation} needs shapes that are known before the model runs")
    try:
        inferred = operation.op.output_types(*inputs)
    except ShapeError as error:
        raise ShapeError(f"{operation}: {error}") from None
    if inferred != graph.types(operation.outputs):
        declared = ", ".join(map(str, graph.types(operation.outputs)))
        raise ShapeError(f"{operation} gives {', '.join(map(str, inferred))}, but is declared as {declared}")
