"""Cuts graphs out of a larger one, and looks into the graphs that operations hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from onert_train.ir import Graph, Operand, Operation, Origin, Storage
from onert_train.ops.composite import outlined
from onert_train.ops.control import If, While


def extract(
    operands: Sequence[Operand],
    operations: Sequence[Operation],
    inputs: Sequence[int],
    outputs: Sequence[int],
) -> Graph:
    """Makes a graph of the operations, numbered afresh. All else that they read must be constant."""
    mentioned = (x for each in operations for x in (*each.inputs, *each.outputs))
    number = {old: new for new, old in enumerate(dict.fromkeys((*inputs, *mentioned, *outputs)))}
    kept = [operands[old] for old in number]
    kept[: len(inputs)] = [x._replace(storage=Storage.INPUT, data=None) for x in kept[: len(inputs)]]
    renumbered = tuple([_renumbered(operation, number) for operation in operations])
    return Graph(tuple(kept), renumbered, tuple(range(len(inputs))), _picked(number, outputs))


def flattened(graph: Graph) -> Graph:
    """Lists every simple operation, for analysis only: composites' outlines, and subgraphs after their holders.

    A loop's carried values are stood for by its outputs. The graph's own operands keep their indices.
    """
    if not _has_subgraphs(graph := outlined(graph)):
        return graph
    operands, operations = list(graph.operands), []
    for operation in graph.operations:
        operations.append(operation)
        match operation.op:
            case If(then, otherwise):
                subgraphs, arguments = (then, otherwise), operation.inputs[1:]
            case While(condition, body):
                subgraphs = condition, body
                arguments = (*operation.outputs, *operation.inputs[len(operation.outputs) :])
            case _:
                continue
        for inner in map(flattened, subgraphs):
            number = {index: len(operands) + index for index in range(len(inner.operands))}
            number.update(zip(inner.inputs, arguments, strict=True))
            operands += inner.operands
            operations += [_renumbered(each, number) for each in inner.operations]
    return replace(graph, operands=tuple(operands), operations=tuple(operations))


def relabelled(graph: Graph, label: Callable[[Origin], Origin]) -> Graph:
    """Replaces each origin, in subgraphs too."""
    operations = []
    for operation in graph.operations:
        match op := operation.op:
            case If(first, second) | While(first, second):
                op = type(op)(relabelled(first, label), relabelled(second, label))
        operations.append(operation._replace(op=op, origin=label(operation.origin)))
    return graph.with_operations(operations)


def without_dead_results(graph: Graph) -> Graph:
    """Drops the results of each If and While that nothing needs, and whatever only they depend on."""
    if not _has_subgraphs(graph):
        return graph
    needed, kept = set(graph.outputs), []
    for operation in reversed(graph.operations):
        if live := [at for at, output in enumerate(operation.outputs) if output in needed]:
            if isinstance(operation.op, If):
                operation = _trimmed_if(operation, operation.op, live)
            elif isinstance(operation.op, While):
                operation = _trimmed_while(operation, operation.op, live)
            needed.update(operation.inputs)
            kept.append(operation)
    return graph.with_operations(reversed(kept))


def _trimmed_if(operation: Operation, op: If, live: Sequence[int]) -> Operation:
    branches = [without_dead_results(_giving(graph, live)) for graph in (op.then, op.otherwise)]
    read = _inputs_read(branches)
    return operation._replace(
        op=If(*(_taking(graph, read) for graph in branches)),
        inputs=(operation.inputs[0], *_picked(operation.inputs[1:], read)),
        outputs=_picked(operation.outputs, live),
    )


def _trimmed_while(operation: Operation, op: While, live: list[int]) -> Operation:
    condition, carried = without_dead_results(op.condition), len(operation.outputs)
    # A carried value also lives if the condition, or the next value of one that lives, depends on it.
    while more := [
        x for x in _inputs_read([condition, _giving(op.body, live)]) if x < carried and x not in live
    ]:
        live = sorted(live + more)
    body = without_dead_results(_giving(op.body, live))
    read = sorted({*live, *_inputs_read([condition, body])})
    return operation._replace(
        op=While(_taking(condition, read), _taking(body, read)),
        inputs=_picked(operation.inputs, read),
        outputs=_picked(operation.outputs, live),
    )


def _has_subgraphs(graph: Graph) -> bool:
    return any(isinstance(operation.op, If | While) for operation in graph.operations)


def _giving(graph: Graph, positions: Iterable[int]) -> Graph:
    return replace(graph, outputs=_picked(graph.outputs, positions)).pruned()


def _taking(graph: Graph, positions: Iterable[int]) -> Graph:
    return extract(graph.operands, graph.operations, _picked(graph.inputs, positions), graph.outputs)


def _inputs_read(graphs: Iterable[Graph]) -> list[int]:
    return sorted(
        {at for graph in graphs for at, x in enumerate(graph.inputs) if graph.users[x] or x in graph.outputs}
    )


def _renumbered(operation: Operation, number: dict[int, int]) -> Operation:
    return operation._replace(
        inputs=_picked(number, operation.inputs), outputs=_picked(number, operation.outputs)
    )


def _picked(items: Sequence[int] | dict[int, int], positions: Iterable[int]) -> tuple[int, ...]:
    return tuple([items[at] for at in positions])
