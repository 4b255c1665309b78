"""Moves operations in the linear order so that their results are held for less time."""

from __future__ import annotations

from onert_train.ir import Graph, Operation, Phase, Stage


def prepare_in_body(graph: Graph, is_single_slice: bool) -> Graph:
    """What the prologue makes of the weights, such as packed copies, is instead made just before its first use."""
    waiting = {
        each.outputs[0]: each
        for each in graph.operations
        if each.stage is Stage.PROLOGUE and len(each.outputs) == 1
    }
    if len(waiting) != sum(each.stage is Stage.PROLOGUE for each in graph.operations):
        return graph
    operations: list[Operation] = []
    made_from = (
        {output: {graph.viewed(x) for x in each.inputs} for output, each in waiting.items()}
        if is_single_slice
        else {}
    )

    def add(operation: Operation) -> None:
        for operand in operation.inputs:
            if (earlier := waiting.pop(operand, None)) is not None:
                add(earlier._replace(stage=operation.stage))
        operations.append(operation)

    # What follows the body must not depend on which slice ran last, so the prologue keeps what it reads.
    for operation in () if is_single_slice else graph.operations:
        for operand in operation.inputs if operation.stage > Stage.BODY else ():
            if (earlier := waiting.pop(operand, None)) is not None:
                add(earlier)
    for operation in graph.operations:
        if operation.stage is not Stage.PROLOGUE:
            # Whatever is still to be made of a weight is made before its update.
            overwritten = set(operation.inputs[: operation.op.overwrites])
            for output in (
                [x for x in waiting if not overwritten.isdisjoint(made_from[x])]
                if overwritten and is_single_slice
                else ()
            ):
                if (earlier := waiting.pop(output, None)) is not None:
                    add(earlier._replace(stage=operation.stage))
            add(operation)
    return graph.with_operations(sorted(operations, key=lambda operation: operation.stage))


def update_early(graph: Graph) -> Graph:
    """Puts each update right behind what it needs and behind its weight's last reader, so that gradients die young."""
    ready: dict[
        int, int
    ] = {}  # For each operand, the place of the last backward operation that it waits for.
    last_read: dict[int, int] = {}
    places = []
    for at, operation in enumerate(graph.operations):
        place = at
        if operation.phase is Phase.UPDATE:
            overwritten = map(graph.viewed, operation.inputs[: operation.op.overwrites])
            place = max(
                [0, *(ready.get(x, 0) for x in operation.inputs), *(last_read.get(x, 0) for x in overwritten)]
            )
        ready.update(dict.fromkeys(operation.outputs, place))
        for operand in map(graph.viewed, operation.inputs):
            last_read[operand] = max(place, last_read.get(operand, 0))
        places.append((operation.stage, place, at))
    return graph.with_operations(graph.operations[at] for _, _, at in sorted(places))
