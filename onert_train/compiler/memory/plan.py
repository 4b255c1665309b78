"""Gives every operand of a lowered graph a place, from its first and last use in the linear order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from onert_train.backends.memory import ALIGNMENT, REPLICA, SHARED, Place
from onert_train.compiler.artifact import MemoryPlan
from onert_train.compiler.liveness import Block, find_uses
from onert_train.compiler.lowering.sequences import OpSequence
from onert_train.compiler.memory.planners import Planner
from onert_train.ir import Graph, Stage, Storage
from onert_train.ir.types import round_up


def plan_memory(graph: Graph, planner: Planner, unordered: Sequence[OpSequence] = ()) -> MemoryPlan:
    """Plans the arena. `unordered` are the jobs, if only their dependencies will decide the order in which they run."""
    homes = _homes(graph)
    owners = {operand: owner for operand, (owner, _) in homes.items()}
    regions: dict[int, int] = {}
    places: dict[int, Place] = {}
    for operand in _outside_arena(graph, owners):
        regions[operand] = REPLICA + 1 + len(regions)
        places[owners[operand]] = Place(regions[operand], 0)
    arena_bytes = {}
    for region, blocks in _lifetimes(graph, owners, _horizon(unordered) if unordered else max).items():
        planned = {owner: block for owner, block in blocks.items() if owner not in places}
        offsets = dict(zip(planned, planner(list(planned.values())), strict=True))
        places.update({owner: Place(region, offset) for owner, offset in offsets.items()})
        arena_bytes[region] = max(
            (offsets[owner] + block.size for owner, block in planned.items()), default=0
        )
    every_place = {
        operand: Place(places[owner].region, places[owner].offset + inside)
        for operand, (owner, inside) in homes.items()
    }
    return MemoryPlan(every_place, regions, arena_bytes[SHARED], arena_bytes[REPLICA])


def _homes(graph: Graph) -> dict[int, tuple[int, int]]:
    """Maps each planned operand in use to the operand that owns its memory, and its offset in that."""
    inside: dict[int, tuple[int, int]] = {}
    used = dict.fromkeys(graph.inputs)
    for operation in graph.operations:
        op, offset = operation.op, 0
        for operand in (*operation.inputs, *operation.outputs):
            used[operand] = None
        if operation.scratch is not None:
            used[operation.scratch] = None
        for position in range(1 if op.is_view else op.overwrites):
            inside[operation.outputs[position]] = operation.inputs[position], op.part_at or 0
        if operation.reuses is not None:
            inside[operation.outputs[0]] = operation.reuses, 0
        for part in operation.inputs if op.is_join else ():
            inside[graph.viewed(part)] = operation.outputs[0], offset
            offset += graph.operands[part].type.nbytes
    homes: dict[int, tuple[int, int]] = {}
    for operand in (*used, *graph.outputs):
        if graph.operands[operand].is_planned:
            owner, offset = operand, 0
            while owner in inside and owner not in homes:
                owner, further = inside[owner]
                offset += further
            owner, further = homes.get(owner, (owner, 0))
            homes[operand] = owner, offset + further
    return homes


def _outside_arena(graph: Graph, owners: Mapping[int, int]) -> list[int]:
    given = (Storage.CONSTANT, Storage.VARIABLE, Storage.INPUT)
    body_outputs = [
        output
        for output in graph.outputs
        if output in owners and (definition := graph.definition(output)) and definition.stage is Stage.BODY
    ]
    return [operand for operand in owners if graph.operands[operand].storage in given] + body_outputs


def _lifetimes(
    graph: Graph, owners: Mapping[int, int], last_of: Callable[[Iterable[int]], int]
) -> dict[int, dict[int, Block]]:
    """Returns the blocks of each region of the arena, by owner."""
    operations, end = graph.operations, len(graph.operations)
    body = [at for at, operation in enumerate(operations) if operation.stage is Stage.BODY] or [0]
    results = {owners.get(output) for output in graph.outputs}

    regions: dict[int, dict[int, Block]] = {SHARED: {}, REPLICA: {}}
    for owner, positions in find_uses(graph, owners).items():
        operand, start, made_in = graph.operands[owner], positions[0], operations[positions[0]].stage
        stop = end if owner in results else last_of(positions)
        outlives_stage = stop == end or operations[stop].stage is not made_in
        if operand.storage is Storage.ACCUMULATOR:
            start, stop = body[0], max(stop, body[-1])
        elif made_in is Stage.SETUP and outlives_stage:
            stop = end
        elif made_in is Stage.PROLOGUE and outlives_stage:
            stop = max(stop, body[-1])
        size = round_up(operand.type.nbytes, ALIGNMENT)
        regions[SHARED if made_in < Stage.BODY and outlives_stage else REPLICA][owner] = Block(
            size, start, stop
        )
    return regions


def _horizon(jobs: Sequence[OpSequence]) -> Callable[[Iterable[int]], int]:
    """Gives the position beyond which every job is sure to start only after all the given ones have ended."""
    job_at = {at: index for index, job in enumerate(jobs) for at in job.positions}
    stage_end = {job.stage: index + 1 for index, job in enumerate(jobs)}
    everything = (1 << len(jobs)) - 1
    # Sets of jobs are bit masks: each job itself, and all that must follow it.
    followers = [
        1 << index | everything >> stage_end[job.stage] << stage_end[job.stage]
        for index, job in enumerate(jobs)
    ]
    for index in reversed(range(len(jobs))):
        for earlier in jobs[index].after:
            followers[earlier] |= followers[index]

    def horizon(positions: Iterable[int]) -> int:
        safe, last = everything, 0
        for at in positions:
            safe &= followers[job_at[at]] if at in job_at else everything
            last = max(last, at)
        unsafe = (everything & ~safe).bit_length()
        return max(last, jobs[unsafe - 1].positions[-1]) if unsafe else last

    return horizon
