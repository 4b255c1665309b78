"""Checks a memory plan by acting out a step. It shares no code with the planner, and knows no lifetimes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from onert_train.backends.builtin.paging import Extent, PageIn, PageOut
from onert_train.backends.memory import ALIGNMENT, REPLICA, SHARED, Place
from onert_train.compiler.artifact import Paging
from onert_train.compiler.lowering.sequences import OpSequence
from onert_train.ir import Graph, Operation, Stage, Storage
from onert_train.ops.step import SumReplicas


class PlanError(AssertionError):
    """The memory plan is unsafe: a defect in the compiler, not in the user's input."""


def verify_plan(graph: Graph, places: Mapping[int, Place], arena_bytes: Mapping[int, int]) -> None:
    arena = _Arena(graph, places, arena_bytes)
    stages: dict[Stage, list[Operation]] = {stage: [] for stage in Stage}
    for operation in graph.operations:
        stages[operation.stage].append(operation)
    for operation in stages[Stage.SETUP] + stages[Stage.PROLOGUE]:
        arena.run(operation)
    # Other replicas, and other plans between steps, write all over a replica.
    arena.forget(REPLICA)
    for operand in places:
        if graph.operands[operand].storage is Storage.ACCUMULATOR:
            arena.write(operand)
    # The second micro-batch finds whatever the first one damaged.
    for operation in stages[Stage.BODY] * 2 + stages[Stage.EPILOGUE] + stages[Stage.UPDATE]:
        arena.run(operation)
    made_once = {output for operation in stages[Stage.SETUP] for output in operation.outputs}
    next_step = [operation for operation in graph.operations if operation.stage is not Stage.SETUP]
    for operand in (*graph.outputs, *made_once.intersection(x for each in next_step for x in each.inputs)):
        arena.read(operand, "the end of the step")


class _Arena:
    """Remembers, for each stretch of bytes, which value was written there last."""

    def __init__(self, graph: Graph, places: Mapping[int, Place], arena_bytes: Mapping[int, int]) -> None:
        self._places = places
        self._value: dict[int, int] = {}
        self._parts: dict[int, tuple[int, ...]] = {}
        self._sizes = [operand.type.nbytes for operand in graph.operands]
        has_joins = any(operation.op.is_join for operation in graph.operations)
        spans = {}
        for operand, (region, offset) in places.items():
            if region in arena_bytes:
                end = offset + graph.operands[operand].type.nbytes
                if offset < 0 or end > arena_bytes[region]:
                    raise PlanError(f"operand {operand} lies outside its region")
                if offset % (graph.operands[operand].type.dtype.itemsize if has_joins else ALIGNMENT):
                    raise PlanError(f"operand {operand} is not aligned")
                spans[operand] = (region, offset), (region, end)
        self._edges = sorted({edge for span in spans.values() for edge in span})
        numbers = {edge: number for number, edge in enumerate(self._edges)}
        self._stretches = {operand: (numbers[start], numbers[end]) for operand, (start, end) in spans.items()}
        self._contents = [-1] * len(self._edges)

    def forget(self, region: int) -> None:
        self._contents = [
            -1 if edge[0] == region else v for edge, v in zip(self._edges, self._contents, strict=True)
        ]

    def write(self, operand: int) -> None:
        start, end = self._stretches.get(operand, (0, 0))
        self._contents[start:end] = [self._value.get(operand, operand)] * (end - start)

    def read(self, operand: int, reader: object) -> None:
        value, (start, end) = self._value.get(operand, operand), self._stretches.get(operand, (0, 0))
        if value in self._parts:
            for part in self._parts[value]:
                self.read(part, reader)
        elif self._contents[start:end].count(value) != end - start:
            raise PlanError(f"operand {operand} was overwritten before {reader} could read it")

    def run(self, operation: Operation) -> None:
        borrowed = 1 if operation.op.is_view else operation.op.overwrites
        for source, output in zip(operation.inputs[:borrowed], operation.outputs, strict=False):
            if output in self._places:
                region, offset = self._places[source]
                if self._places[output] != (region, offset + (operation.op.part_at or 0)):
                    raise PlanError(f"{operation} must leave its result where its input is")
            self._value[output] = self._value.get(source, source)
        if operation.op.is_join:
            self._join(operation)
            return
        written = operation.outputs[borrowed:] + (() if operation.scratch is None else (operation.scratch,))
        if operation.reuses is not None:
            self.read(operation.reuses, operation)
            if self._places[operation.reuses] != self._places[operation.outputs[0]]:
                raise PlanError(f"{operation} must write exactly over its input")
        for operand in self._places.keys() & written:
            if operation.stage is Stage.BODY and self._places[operand].region == SHARED:
                raise PlanError(f"{operation} writes to memory that the replicas share")
            self.write(operand)
        # Reading after writing also catches an output that lies over an input or over the scratch.
        for operand in operation.inputs + written:
            if operand != operation.reuses:
                self.read(operand, operation)

    def _join(self, operation: Operation) -> None:
        region, offset = self._places[operation.outputs[0]]
        for part in operation.inputs:
            if self._places[part] != (region, offset):
                raise PlanError(f"operand {part} does not lie where {operation} expects it")
            offset += self._sizes[part]
        self._parts[operation.outputs[0]] = operation.inputs


def verify_paging(graph: Graph, paging: Paging) -> None:
    """Acts out the transfers of a step: no read may find old bytes, and no new value may be lost."""
    variables, others, operations = paging.variables, paging.others, graph.operations
    sizes = {
        **variables,
        **others,
        **{name: graph.operands[x].type.nbytes for name, x in paging.constants.items()},
    }
    if not sizes:
        return
    # The stretches of the files that do not hold their tensor's present value.
    stale = {name: [(0, nbytes)] if name in others else [] for name, nbytes in sizes.items()}
    for each in operations:
        # The first micro-batch ignores what a sum holds, so a sum may be read before it is written.
        if isinstance(each.op, PageIn) and _is_summed_into(graph, each.outputs[0]):
            stale[each.op.extent.name] = []
    sources: dict[int, Extent] = {}
    body = [each for each in operations if each.stage is Stage.BODY]
    before = [each for each in operations if each.stage < Stage.BODY]
    for each in (*before, *body, *body, *operations[len(before) + len(body) :]):
        op = each.op
        if any(
            graph.operands[x].storage is Storage.VARIABLE and graph.operands[x].name in sizes
            for x in each.inputs
        ):
            raise PlanError(f"{each} reads a variable that is not in memory")
        if isinstance(op, PageIn | PageOut):
            name, start, nbytes = op.extent
            if start + nbytes > sizes.get(name, 0):
                raise PlanError(f"{each} reaches beyond its tensor in the file")
            rest = _without(stale[name], start, start + nbytes)
            if isinstance(op, PageIn):
                if rest != stale[name]:
                    raise PlanError(f"{each} reads what has not been written")
                sources[each.outputs[0]] = op.extent
            elif sources.get(each.inputs[0], op.extent) != op.extent or name in paging.constants:
                raise PlanError(f"{each} writes to the place of another tensor")
            stale[name] = rest
        for source, result in zip(each.inputs[: op.is_view or op.overwrites], each.outputs, strict=False):
            if (extent := sources.get(source)) is not None:
                sources[result] = extent
                if not (op.is_view or isinstance(op, SumReplicas)):
                    stale[extent.name].append((extent.start, extent.start + extent.nbytes))
    if lost := [name for name in variables if stale[name]]:
        raise PlanError(f"the new value of {lost[0]!r} is never written")


def _is_summed_into(graph: Graph, operand: int) -> bool:
    users = (graph.operations[at] for at in graph.users[operand])
    return any(each.stage is Stage.BODY and operand in each.inputs[: each.op.overwrites] for each in users)


def _without(stretches: Collection[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    parts = (part for a, b in stretches for part in ((a, min(b, start)), (max(a, end), b)))
    return [(a, b) for a, b in parts if a < b]


def verify_no_races(graph: Graph, places: Mapping[int, Place], jobs: Sequence[OpSequence]) -> None:
    if not jobs:
        return
    spans = {
        x: (place, Place(place.region, place.offset + graph.operands[x].type.nbytes))
        for x, place in places.items()
    }
    edges = {
        edge: number for number, edge in enumerate(sorted({edge for span in spans.values() for edge in span}))
    }
    # Sets of jobs are bit masks. For each stretch of bytes: its last writer, and all who have touched it since.
    writer, touchers = [0] * len(edges), [0] * len(edges)
    done_before: list[int] = []
    for index, job in enumerate(jobs):
        if not index or job.stage is not jobs[index - 1].stage:
            earlier_stages = (1 << index) - 1
        known = earlier_stages | 1 << index
        for other in job.after:
            known |= done_before[other]
        done_before.append(known)
        for operation in (graph.operations[at] for at in job.positions):
            written = {*operation.outputs, operation.scratch} if operation.op.has_kernel else set()
            for operand in spans.keys() & {*operation.inputs, *written}:
                for stretch in range(edges[spans[operand][0]], edges[spans[operand][1]]):
                    if (touchers if operand in written else writer)[stretch] & ~known:
                        raise PlanError(f"{operation} may touch operand {operand} while another job does")
                    if operand in written:
                        writer[stretch] = 1 << index
                    touchers[stretch] = 1 << index | (0 if operand in written else touchers[stretch])
