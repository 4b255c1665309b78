"""Decides when each operation runs: its stage, and its place in the linear order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

import numpy as np

from onert_train.ir import Graph, Operation, Phase, Stage, Storage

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
        stage = Stage.UPDATE if operation.phase is Phase.UPDATE else operation.op.earliest_stage
        for operand in operation.inputs:
            if available[operand] > stage:
                stage = available[operand]
        for output in operation.outputs:
            available[output] = stage
        operations.append(operation if operation.stage is stage else operation._replace(stage=stage))
    return graph.with_operations(sorted(operations, key=attrgetter("stage")))


def _taken(waiting: dict[int, Operation], operands: Iterable[int]) -> Iterator[Operation]:
    """Takes out the operations that these operands wait for, each after those that it needs."""
    for operand in operands:
        if (operation := waiting.pop(operand, None)) is not None:
            yield from _taken(waiting, operation.inputs)
            yield operation


def prepare_in_body(graph: Graph, is_one_micro_batch: bool, frozen: Iterable[int] = ()) -> Graph:
    """Moves what the prologue makes of the weights, such as packed copies, to just before its first use.

    What set-up makes of the constants in `frozen` moves too.
    """
    derived = graph.downstream(frozen).difference(graph.outputs)

    def moves(each: Operation) -> bool:
        is_derived = each.stage is Stage.SETUP and not derived.isdisjoint(each.outputs)
        return each.stage is Stage.PROLOGUE or is_derived or _doubles(graph, each)

    prologue = list(filter(moves, graph.operations))
    if any(len(operation.outputs) != 1 for operation in prologue):
        return graph
    waiting = {operation.outputs[0]: operation for operation in prologue}
    operations: list[Operation] = []

    def make(operands: Iterable[int], stage: Stage) -> None:
        operations.extend(each._replace(stage=stage) for each in _taken(waiting, operands))

    def made_from(weight: int) -> list[int]:
        return [output for at in graph.users[weight] for output in graph.operations[at].outputs]

    if not is_one_micro_batch:
        # What follows the body must not depend on which micro-batch ran last, so the prologue keeps what it reads.
        make((x for each in graph.operations if each.stage > Stage.BODY for x in each.inputs), Stage.PROLOGUE)
    for operation in graph.operations:
        if not moves(operation):
            make(operation.inputs, operation.stage)
            # Whatever is still to be made of a weight is made before its update.
            for weight in operation.inputs[: operation.op.overwrites]:
                make([x for made in made_from(weight) for x in (made, *made_from(made))], operation.stage)
            operations.append(operation)
    return graph.with_operations(sorted(operations, key=lambda operation: operation.stage))


def _doubles(graph: Graph, operation: Operation) -> bool:
    """Tells whether set-up makes a second form of a frozen weight whose first stays in memory, too."""
    if operation.stage is not Stage.SETUP or not operation.op.has_kernel or len(operation.inputs) != 1:
        return False
    readers = graph.users[operation.inputs[0]]
    return operation.op.is_second_form or any(graph.operations[at].stage is Stage.BODY for at in readers)


def update_early(graph: Graph) -> Graph:
    """Puts each update right behind what it needs and behind its weight's last reader, so that gradients die young."""
    # For each operand, the place of the last backward operation that it waits for.
    ready: dict[int, int] = {}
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


def precompute_setup(graph: Graph) -> Graph:
    """Drops the set-up stage. Its results become constants, with placeholders for values that ROM will hold."""
    operands = list(graph.operands)
    for x in (x for each in graph.operations if each.stage is Stage.SETUP for x in each.outputs):
        dtype, shape = operands[x].type
        operands[x] = operands[x]._replace(
            storage=Storage.CONSTANT, data=np.broadcast_to(np.zeros((), dtype), shape)
        )
    later = tuple(each for each in graph.operations if each.stage is not Stage.SETUP)
    return replace(graph, operands=tuple(operands), operations=later)
