"""What lies where in the arena, and when, over one step."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate, pairwise
from typing import NamedTuple

from onert_train.compiler.costs import cost
from onert_train.compiler.observer import Compiled, Observer
from onert_train.ir import Graph, Operation, Phase, Stage, Storage
from onert_train.ir.text import layer_label, shortened, size
from onert_train.ops.low_precision import From16Bits, To16Bits


class Kind(Enum):
    ACTIVATION = "activation"
    RECOMPUTED = "recomputed"
    GRADIENT = "gradient"
    WEIGHT_GRADIENT = "weight gradient"
    SCRATCH = "scratch"
    PACKED = "packed weights"


class Block(NamedTuple):
    """A tensor. Times run from 0 to 1 over the step."""

    kind: Kind
    start: float
    stop: float
    address: int
    nbytes: int
    description: str


class Section(NamedTuple):
    name: str
    start: float
    stop: float


@dataclass(frozen=True)
class ArenaLayout:
    """The memory that replicas share and, above it, that of the first replica, as it runs one micro-batch."""

    blocks: tuple[Block, ...]
    sections: tuple[Section, ...]
    shared_bytes: int
    replica_bytes: int
    replicas: int

    @property
    def nbytes(self) -> int:
        return self.shared_bytes + self.replica_bytes

    @property
    def kinds(self) -> list[Kind]:
        return [kind for kind in Kind if any(block.kind is kind for block in self.blocks)]

    @property
    def caption(self) -> str:
        if self.replicas == 1:
            return size(self.nbytes)
        shared = f"{size(self.shared_bytes)} shared, and " if self.shared_bytes else ""
        return (
            f"{shared}{size(self.replica_bytes)} for each of {self.replicas} replicas, of which one is drawn"
        )


class Arena(Observer):
    """Keeps the layout of the latest training step to be compiled."""

    layout: ArenaLayout

    def after_compile(self, compiled: Compiled) -> None:
        if compiled.kind == "training":
            self.layout = lay_out(compiled)


def lay_out(compiled: Compiled) -> ArenaLayout:
    graph = compiled.graph
    times, kinds = _times(graph), _kinds(graph)
    blocks = []
    for operand, first, last in _lives(graph):
        type = graph.operands[operand].type
        if operand in compiled.offsets and type.nbytes and times[first] < times[last + 1]:
            region, offset = compiled.offsets[operand]
            address = offset + (compiled.shared_bytes if region == "lane" else 0)
            kind, maker = kinds[operand]
            description = (
                f"{layer_label(maker.origin)} {shortened(maker.origin.name)}".rstrip()
                + f": {kind.value} from {maker.op.name}, {type}, {size(type.nbytes)}"
            )
            blocks.append(Block(kind, times[first], times[last + 1], address, type.nbytes, description))
    sections = tuple(section for section in _sections(graph, times) if section.start < section.stop)
    return ArenaLayout(tuple(blocks), sections, compiled.shared_bytes, compiled.lane_bytes, compiled.lanes)


def _times(graph: Graph) -> list[float]:
    """Estimates when each operation starts, by the planner's cost model, and when the last ends."""
    costs = (
        cost(graph, each) if each.op.has_kernel and each.stage is not Stage.SETUP else 0
        for each in graph.operations
    )
    times = list(accumulate(costs, initial=0.0))
    return [time / times[-1] for time in times]


def _start_of(graph: Graph, stage: Stage) -> int:
    return bisect_left(graph.operations, stage, key=lambda each: each.stage)


def _keeps_activation(operation: Operation) -> bool:
    """Tells whether it is a 16-bit cast, which serves the backward pass but runs in the forward one."""
    return isinstance(operation.op, To16Bits | From16Bits)


def _summed(graph: Graph) -> set[int]:
    """Finds the weights' gradients as they are summed over micro-batches, and what is computed from them."""
    backward = (each for each in graph.operations if each.phase is Phase.BACKWARD)
    written = (x for each in backward for x in each.inputs[: each.op.overwrites])
    return graph.downstream(
        x for x in map(graph.viewed, written) if graph.operands[x].storage is Storage.ACCUMULATOR
    )


def _sections(graph: Graph, times: list[float]) -> Iterator[Section]:
    body, epilogue = _start_of(graph, Stage.BODY), _start_of(graph, Stage.EPILOGUE)
    per_micro_batch = graph.downstream(graph.inputs) - _summed(graph)
    backward = [
        at
        for at, each in enumerate(graph.operations)
        if each.phase is Phase.BACKWARD
        and not _keeps_activation(each)
        and not per_micro_batch.isdisjoint(each.inputs)
    ] or [epilogue - 1]
    edges = pairwise((0, body, backward[0], backward[-1] + 1, len(graph.operations)))
    for name, (start, stop) in zip(("pack", "forward", "backward", "update"), edges, strict=True):
        yield Section(name, times[start], times[stop])


def _lives(graph: Graph) -> Iterator[tuple[int, int, int]]:
    """Yields each tensor, and the positions of the first and last operations during which it must be kept."""
    same: dict[int, int] = {}
    uses: dict[int, list[int]] = {}
    for at, each in enumerate(graph.operations):
        for position in range(1 if each.op.is_view else each.op.overwrites):
            same[each.outputs[position]] = same.get(each.inputs[position], each.inputs[position])
        for operand in (*each.inputs, *each.outputs, each.scratch):
            if operand is not None:
                uses.setdefault(same.get(operand, operand), []).append(at)
    body, epilogue, end = (
        _start_of(graph, Stage.BODY),
        _start_of(graph, Stage.EPILOGUE),
        len(graph.operations),
    )
    results = {same.get(output, output) for output in graph.outputs}
    for operand, positions in uses.items():
        first, last = positions[0], positions[-1]
        made_in, is_passed_on = graph.operations[first].stage, graph.operations[last].stage >= Stage.BODY
        if graph.operands[operand].storage is Storage.ACCUMULATOR:
            first, last = body, max(last, epilogue - 1)
        elif operand in results or (made_in is Stage.SETUP and graph.operations[last].stage > made_in):
            last = end - 1
        elif made_in is Stage.PROLOGUE and is_passed_on:
            last = max(last, epilogue - 1)  # The next micro-batch reads it too.
        yield operand, first, last


def _kinds(graph: Graph) -> dict[int, tuple[Kind, Operation]]:
    """Finds what each written operand holds, and the first operation to write it."""
    from_batch, summed, repeats = graph.downstream(graph.inputs), _summed(graph), _repeats(graph)
    updating = {
        graph.viewed(x) for each in graph.operations if each.phase is Phase.UPDATE for x in each.inputs
    }

    kinds: dict[int, tuple[Kind, Operation]] = {}

    def kind(operand: int, maker: Operation) -> Kind:
        if operand == maker.scratch:
            return Kind.SCRATCH
        if maker.phase is Phase.UPDATE:
            return Kind.SCRATCH if maker.reuses is None else kinds[graph.viewed(maker.reuses)][0]
        if operand in summed:
            return Kind.WEIGHT_GRADIENT
        if graph.operands[operand].storage is Storage.ACCUMULATOR:
            return Kind.SCRATCH
        if operand not in from_batch:
            return Kind.PACKED
        if operand in repeats:
            return Kind.RECOMPUTED
        if maker.phase is Phase.FORWARD or _keeps_activation(maker):
            return Kind.ACTIVATION
        return Kind.WEIGHT_GRADIENT if operand in updating else Kind.GRADIENT

    for each in graph.operations:
        for operand in (*each.inputs, *each.outputs, each.scratch):
            if operand is not None and operand not in kinds:
                kinds[operand] = kind(operand, each), each
    return kinds


def _repeats(graph: Graph) -> set[int]:
    """Finds the operands that an earlier operation has already computed."""
    originals: dict[int, int] = {}
    seen: dict[object, int] = {}
    for each in graph.operations:
        if each.op.has_kernel:
            inputs = tuple(originals.get(x, x) for x in map(graph.viewed, each.inputs))
            for at, output in enumerate(each.outputs):
                originals[output] = seen.setdefault((id(each.op), inputs, at), output)
    return {operand for operand, original in originals.items() if operand != original}
