"""Gives every operand of a lowered graph a place, from its first and last use in the linear order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onert_train.backends.memory import ALIGNMENT, LANE, SHARED, Place
from onert_train.compiler.memory.planners import Block, Planner
from onert_train.ir import Graph, Stage, Storage


@dataclass(frozen=True)
class MemoryPlan:
    places: Mapping[int, Place]
    # The regions outside the arena, by the operand that each holds: constants, variables, inputs, outputs.
    regions: Mapping[int, int]
    shared_bytes: int  # What the stages before the body leave for all lanes.
    lane_bytes: int  # What each lane has to itself. The stages after the body use the first lane's.

    @property
    def region_count(self) -> int:
        return LANE + 1 + len(self.regions)


def plan_memory(graph: Graph, planner: Planner) -> MemoryPlan:
    owners = _owners(graph)
    regions: dict[int, int] = {}
    places: dict[int, Place] = {}
    for operand in _outside_arena(graph, owners):
        regions[operand] = LANE + 1 + len(regions)
        places[owners[operand]] = Place(regions[operand], 0)
    arena_bytes = {}
    for region, blocks in _lifetimes(graph, owners).items():
        planned = {owner: block for owner, block in blocks.items() if owner not in places}
        offsets = dict(zip(planned, planner(list(planned.values())), strict=True))
        places.update({owner: Place(region, offset) for owner, offset in offsets.items()})
        arena_bytes[region] = max(
            (offsets[owner] + block.size for owner, block in planned.items()), default=0
        )
    every_place = {operand: places[owner] for operand, owner in owners.items()}
    return MemoryPlan(every_place, regions, arena_bytes[SHARED], arena_bytes[LANE])


def _owners(graph: Graph) -> dict[int, int]:
    """For each operand in use, the operand whose memory it is: itself, unless it is a view or an overwrite."""
    owners = {operand: operand for operand in graph.inputs}
    for operation in graph.operations:
        for operand in operation.inputs:
            owners.setdefault(operand, operand)
        borrowed = 1 if operation.op.is_view else operation.op.overwrites
        for position, output in enumerate(operation.outputs):
            owners[output] = owners[operation.inputs[position]] if position < borrowed else output
        if operation.scratch is not None:
            owners[operation.scratch] = operation.scratch
    for output in graph.outputs:
        owners.setdefault(output, output)
    return owners


def _outside_arena(graph: Graph, owners: Mapping[int, int]) -> list[int]:
    given = (Storage.CONSTANT, Storage.VARIABLE, Storage.INPUT)
    per_slice_outputs = [
        output
        for output in graph.outputs
        if (definition := graph.definition(output)) is not None and definition.stage is Stage.BODY
    ]
    return [operand for operand in owners if graph.operands[operand].storage in given] + per_slice_outputs


def _lifetimes(graph: Graph, owners: Mapping[int, int]) -> dict[int, dict[int, Block]]:
    """The blocks of each region of the arena, by owner."""
    operations, end = graph.operations, len(graph.operations)
    body = [at for at, operation in enumerate(operations) if operation.stage is Stage.BODY] or [0]
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for at, operation in enumerate(operations):
        scratch = () if operation.scratch is None else (operation.scratch,)
        for operand in (*operation.inputs, *operation.outputs, *scratch):
            first.setdefault(owners[operand], at)
            last[owners[operand]] = at
    last.update({owners[output]: end for output in graph.outputs})

    regions: dict[int, dict[int, Block]] = {SHARED: {}, LANE: {}}
    for owner, start in first.items():
        operand, stop, made_in = graph.operands[owner], last[owner], operations[start].stage
        outlives_stage = stop == end or operations[stop].stage is not made_in
        if operand.storage is Storage.ACCUMULATOR:
            start, stop = body[0], max(stop, body[-1])
        elif made_in is Stage.SETUP and outlives_stage:
            stop = end
        elif made_in is Stage.PROLOGUE and outlives_stage:
            stop = max(stop, body[-1])
        size = -(-operand.type.nbytes // ALIGNMENT) * ALIGNMENT
        regions[SHARED if made_in < Stage.BODY and outlives_stage else LANE][owner] = Block(size, start, stop)
    return regions
