"""Groups a lowered graph's operations into op sequences, and finds what each must wait for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from onert_train.compiler.target import Target
from onert_train.ir import Graph, Stage


@dataclass(frozen=True)
class OpSequence:
    """Consecutive operations of one backend, which become one kernel."""

    backend: str
    stage: Stage
    positions: tuple[int, ...]
    runs_micro_batches: bool = False  # It holds the whole body, and loops over the micro-batches itself.
    # The earlier sequences of its stage that must end first. The Linear executor needs none.
    after: frozenset[int] = frozenset()


def find_sequences(graph: Graph, target: Target) -> tuple[OpSequence, ...]:
    operations = graph.operations
    # An observer is also told of the layers that need no kernel.
    running = [at for at, operation in enumerate(operations) if operation.op.has_kernel or target.is_watched]
    waits_for = {} if target.executor == "linear" else _dependencies(graph, running)
    waiting = Counter(earlier for each in waits_for.values() for earlier in each)
    ties = _ties_to_other_backends(graph, waits_for) if target.executor == "parallel" else {}

    def continues(run: list[int], at: int) -> bool:
        last, next = operations[run[-1]], operations[at]
        if (last.backend, last.stage) != (next.backend, next.stage) or len(run) == target.sequence_limit:
            return False
        if target.memory_limit and next.stage is Stage.SETUP:
            return False  # The file's pages are evicted after each, so that they never lie beside their packed copy.
        if target.is_watched and (last.origin, last.phase) != (next.origin, next.phase):
            return False
        if ties and next.stage is Stage.BODY:
            # One worker runs both anyway, so a cut helps only if it frees one of them from another backend.
            return ties[run[-1]] == ties[at]
        if waits_for and next.stage is Stage.BODY:
            # Only unbranched chains, so that no job waits for what it does not need.
            return (
                run[-1] in waits_for[at]
                and waiting[run[-1]] == 1
                and waits_for[at] <= {*run, *waits_for[run[0]]}
            )
        return True

    runs: list[list[int]] = []
    for at in running:
        if runs and continues(runs[-1], at):
            runs[-1].append(at)
        else:
            runs.append([at])
    number = {at: index for index, run in enumerate(runs) for at in run}
    sequences = [
        OpSequence(
            operations[run[0]].backend,
            operations[run[0]].stage,
            tuple(run),
            after=frozenset(number[earlier] for at in run for earlier in waits_for.get(at, ())) - {index},
        )
        for index, run in enumerate(runs)
    ]
    return tuple(_merge_whole_step(sequences, target) if target.allows_whole_steps else sequences)


def _merge_whole_step(sequences: list[OpSequence], target: Target) -> list[OpSequence]:
    """Joins the body and its neighbours into one call, if a backend that runs micro-batches holds all of it."""
    body = [index for index, sequence in enumerate(sequences) if sequence.stage is Stage.BODY]
    if len(body) != 1 or not target.backends[backend := sequences[body[0]].backend].runs_micro_batches:
        return sequences

    def joins(index: int) -> bool:
        # Under a budget the body is called for a few micro-batches at a time, so that only those are staged.
        is_inside = 0 <= index < len(sequences) and not target.stages_inputs
        return is_inside and sequences[index].backend == backend and sequences[index].stage is not Stage.SETUP

    start, stop = body[0], body[0] + 1
    while joins(start - 1):
        start -= 1
    while joins(stop):
        stop += 1
    positions = tuple(at for sequence in sequences[start:stop] for at in sequence.positions)
    return [
        *sequences[:start],
        OpSequence(backend, Stage.BODY, positions, runs_micro_batches=True),
        *sequences[stop:],
    ]


def _ties_to_other_backends(graph: Graph, waits_for: dict[int, set[int]]) -> dict[int, int]:
    """Gives each operation a bit for every operation of another backend that must run before or after it."""
    before, after = dict.fromkeys(waits_for, 0), dict.fromkeys(waits_for, 0)
    own: dict[str, int] = defaultdict(int)
    for at, earlier in waits_for.items():
        own[graph.operations[at].backend] |= 1 << at
        for other in earlier:
            before[at] |= before[other] | 1 << other
    for at, earlier in reversed(waits_for.items()):
        for other in earlier:
            after[other] |= after[at] | 1 << at
    return {at: (before[at] | after[at]) & ~own[graph.operations[at].backend] for at in waits_for}


def _dependencies(graph: Graph, running: Sequence[int]) -> dict[int, set[int]]:
    """Finds what each operation waits for in its stage: its inputs' writers, and readers of what it overwrites."""
    writers: dict[int, set[int]] = defaultdict(set)
    readers: dict[int, set[int]] = defaultdict(set)
    waits_for: dict[int, set[int]] = {at: set() for at in running}
    for at, operation in enumerate(graph.operations):
        earlier = set[int]().union(*(writers[operand] for operand in operation.inputs))
        if at in waits_for:
            earlier.update(*(readers[graph.viewed(x)] for x in operation.inputs[: operation.op.overwrites]))
            waits_for[at] = {other for other in earlier if graph.operations[other].stage is operation.stage}
            for operand in operation.inputs:
                readers[graph.viewed(operand)].add(at)
        for output in operation.outputs:
            writers[output] = {at} if at in waits_for else earlier
    return waits_for
