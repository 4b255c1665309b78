"""Fuses each run of elementwise arithmetic that no other kernel took, with its broadcasts and a sum over rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod
from typing import NamedTuple

from onert_train.backends.contract import PartialGraph
from onert_train.backends.native.commands import Command, Site, Tensor, integers, lowers, reals
from onert_train.backends.native.fused import UNFUSED, Bounds, Fused
from onert_train.ir import FLOAT32, Op, Operation, Shape, TensorType
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops.elementwise import Add, BiasAdd, Clip, ClipGradient, Div, Mul, Neg, Sub
from onert_train.ops.movement import BroadcastTo
from onert_train.ops.reduction import Sum
from onert_train.ops.rewriting import Rewriter

# These follow chain.h.
TAKE, PLUS, MINUS, MINUS_FROM, TIMES, OVER, UNDER, NEGATED, CLIPPED, MASKED = range(10)
NO_OPERAND, EVERY_ELEMENT, EVERY_COLUMN, ONE_NUMBER = range(4)
MAX_LINKS = 6

# What each operation is as a link, if the chain arrives at its first input, and at its second.
_FUNCTIONS: dict[type[Op], tuple[int, ...]] = {
    **dict.fromkeys((Add, BiasAdd), (PLUS, PLUS)),
    Sub: (MINUS, MINUS_FROM),
    Mul: (TIMES, TIMES),
    Div: (OVER, UNDER),
    Neg: (NEGATED,),
    Clip: (CLIPPED,),
    ClipGradient: (MASKED,),
}
# A band pays for its start with this many elements, and for its sums with this many rows.
_BAND_SIZE, _BAND_ROWS = 16384, 32
# With fewer elements for each outer index, the kernel would mostly be starting.
_LEAST_STREAM = 64
# An operation this close to the next keeps its inputs alive for too short a time to matter.
_NEARBY = 4


class Link(NamedTuple):
    function: int
    spread: int
    outer_stride: int
    low: float
    high: float


class Layout(NamedTuple):
    outer: int
    rows: int
    columns: int

    @property
    def bands(self) -> int:
        return ceil_div(self.rows, max(_BAND_ROWS, _BAND_SIZE // self.columns))


@dataclass(frozen=True)
class Chain(Op):
    """(the operand of each link that has one) to the `result`, if it is stored, then the `sums` of its bands."""

    label: str
    layout: Layout
    links: tuple[Link, ...]
    result: TensorType | None
    sums: TensorType | None

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return tuple(filter(None, (self.result, self.sums)))


class _Step(NamedTuple):
    function: int
    operand: int | None
    bounds: Bounds = UNFUSED


def fuse_chains(part: PartialGraph) -> None:
    """Goes from the last operation to the first, so that each chain is found whole."""
    graph, taken = part.graph, set[int]()
    backend = graph.operations[part.positions[0]].backend if part.positions else ""
    view = Rewriter(graph, lambda operation: operation.backend == backend, part.external_operands)
    for at in reversed(part.positions):
        if at not in taken and _is_link(view, graph.operations[at]):
            members = _members(view, at)
            while members and not _fuse(part, view, members):
                members = members[1:]
            taken.update(members)


def _is_link(view: Rewriter, operation: Operation) -> bool:
    return type(operation.op) in _FUNCTIONS and view.operands[operation.outputs[0]].type.dtype == FLOAT32


def _members(view: Rewriter, last: int) -> list[int]:
    """Lists the positions of the operations that lead to the one at `last`, and give nothing else away."""
    graph, members = view.graph, [last]
    full = graph.operands[graph.operations[last].outputs[0]].type

    def can_lead(at: int, reader: Operation) -> bool:
        operation = graph.operations[at]
        if not _is_link(view, operation) or graph.types(operation.outputs) != (full,):
            return False
        # Put off, it would keep two tensors where its result is one.
        dying = [x for x in operation.inputs if graph.operands[x].type == full and graph.users[x][-1] == at]
        return (
            view.can_join(at, reader)
            and view.sole_user(operation) is not None
            and operation.phase is reader.phase
            and (len(dying) < 2 or last - at <= len(members) + _NEARBY)
            and view.can_read(operation.inputs, last)
        )

    while len(members) < MAX_LINKS - 1:
        reader = graph.operations[members[0]]
        entries = reader.inputs[: len(_FUNCTIONS[type(reader.op)])]
        makers = [at for x in entries if (at := graph.producer.get(x)) is not None and can_lead(at, reader)]
        if not makers:
            break
        members.insert(0, max(makers))
    return members


def _steps(operations: Sequence[Operation]) -> Iterator[_Step]:
    value = operations[0].inputs[0]
    yield _Step(TAKE, value)
    for op, inputs, outputs, *_ in operations:
        side = inputs.index(value)
        bounds = (op.low, op.high) if isinstance(op, Clip | ClipGradient) else UNFUSED
        yield _Step(_FUNCTIONS[type(op)][side], inputs[1 - side] if len(inputs) == 2 else None, bounds)
        value = outputs[0]


def _unbroadcast(view: Rewriter, operand: int, last: int) -> int:
    maker = view.graph.definition(operand)
    if maker and type(maker.op) is BroadcastTo and view.can_read(maker.inputs, last):
        is_ours = view.can_join(view.graph.producer[operand], view.graph.operations[last])
        return maker.inputs[0] if is_ours else operand
    return operand


def _arrange(full: Shape, shapes: Sequence[Shape]) -> tuple[Layout, list[tuple[int, int]]] | None:
    """Sees a shape as [outer, rows, columns], and gives the spread and outer stride of each that broadcasts to it."""
    aligned = [(1,) * (len(full) - len(shape)) + shape for shape in shapes]
    axes = [(size, [shape[at] > 1 for shape in aligned]) for at, size in enumerate(full) if size > 1]
    runs = [(prod(size for size, _ in run), varies) for varies, run in groupby(axes, lambda axis: axis[1])]
    if not runs or len(runs) > 3:
        return None
    one = (1, runs[-1][1])
    for arranged in ([one, one, *runs][-3:], [runs[0], one, runs[-1]])[: 1 + (len(runs) == 2)]:
        layout = Layout(*[size for size, _ in arranged])
        spreads = []
        for shape, by_outer, by_row, by_column in zip(shapes, *[x for _, x in arranged], strict=True):
            if prod(shape) == prod(full):
                spreads.append((EVERY_ELEMENT, 0))
            elif not by_row or layout.rows == 1:
                spreads.append(
                    (EVERY_COLUMN, by_outer * layout.columns) if by_column else (ONE_NUMBER, by_outer)
                )
        if len(spreads) == len(shapes) and (layout.outer == 1 or prod(layout[1:]) >= _LEAST_STREAM):
            return layout, spreads
    return None


def _sum_of(view: Rewriter, last: Operation) -> int | None:
    """Returns the position of a sum of the result that keeps its last axis."""
    for at in view.graph.users[last.outputs[0]]:
        op = view.graph.operations[at].op
        head = op.head if isinstance(op, Fused) else op
        is_sum = type(head) is Sum and len(view.shape(last.outputs[0])) - 1 not in head.axes
        if is_sum and view.can_join(at, last) and view.graph.operations[at].phase is last.phase:
            return at
    return None


def _fuse(part: PartialGraph, view: Rewriter, members: list[int]) -> bool:
    """Replaces the members by a chain, unless their shapes do not suit one or it would save nothing."""
    graph = view.graph
    *_, last = operations = [graph.operations[at] for at in members]
    (result,), steps = last.outputs, list(_steps(operations))
    given = [step.operand for step in steps if step.operand is not None]
    inputs = [_unbroadcast(view, x, members[-1]) for x in given]
    full, shapes = graph.operands[result].type, list(map(view.shape, inputs))
    found, sums = None, None
    if (sum_at := _sum_of(view, last)) is not None:
        total = graph.operations[sum_at]
        kept = total.op.natural if isinstance(total.op, Fused) else graph.operands[total.outputs[0]].type
        found = _arrange(full.shape, [*shapes, kept.shape])
        if found and found[0].rows >= _BAND_ROWS // 2 and found[1][-1][0] == EVERY_COLUMN:
            sums = full.with_shape((found[0].outer, found[0].bands, found[0].columns))
    if not (found := found if sums else _arrange(full.shape, shapes)):
        return False
    layout, spreads = found
    if len(members) == 1 and not sums and inputs == given and layout.outer == layout.rows == 1:
        return False
    is_stored = not sums or len(graph.users[result]) > 1 or result in view.external
    outputs = (result,) * is_stored
    if sums and sum_at is not None:
        outputs += (part.add_operand(sums),)
        part.replace(sum_at, _sum_bands(part, graph.operations[sum_at], outputs[-1], spreads[-1][1] > 0))
    spread = iter(spreads)
    links = [Link(f, *((NO_OPERAND, 0) if x is None else next(spread)), *bounds) for f, x, bounds in steps]
    chain = Chain(operations[0].op.name, layout, tuple(links), full if is_stored else None, sums)
    for at in members[:-1]:
        part.replace(at)
    part.replace(members[-1], last._replace(op=chain, inputs=tuple(inputs), outputs=outputs))
    return True


def _sum_bands(part: PartialGraph, total: Operation, sums: int, keeps_outer: bool) -> Operation:
    """Has a Sum, with whatever is fused into it, add up the sums of the bands."""
    op, bands = total.op, part.operands[sums].type
    head = Sum((1,) if keeps_outer else (0, 1))
    if not isinstance(op, Fused):
        op = Fused(op, (), bands, part.operands[total.outputs[0]].type)
    inputs = list(total.inputs)
    inputs[op.overwrites] = sums
    op = replace(op, head=head, inputs=(bands,), natural=head.infer(bands))
    return total._replace(op=op, inputs=tuple(inputs))


@lowers(Chain)
def run_chain(op: Chain, site: Site) -> Iterator[Command]:
    outputs, inputs = iter(site.outputs), iter(site.whole_inputs())
    tensors: list[Tensor | None] = [(next(outputs), 0) if x else None for x in (op.result, op.sums)]
    tensors += [None if link.spread == NO_OPERAND else next(inputs) for link in op.links]
    links = [integers(*link[:3]) + reals(link.low, link.high) for link in op.links]
    # Where the sums do not fix their number, the bands are shared evenly.
    bands = op.layout.bands if op.sums else min(round_up(op.layout.bands, site.threads), op.layout.rows)
    parameters = b"".join([integers(*op.layout, bands, len(links)), *links])
    yield Command("chain", tensors, parameters, prod(op.layout), writes=2)
