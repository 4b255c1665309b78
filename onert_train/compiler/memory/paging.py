"""Lowers the peak of live bytes by keeping tensors in a file between their uses.

Weights, optimizer state, gradients and activations are treated alike. A paged tensor has no place of its own. For
each visit, which is a run of uses that lie close together, it is read into the arena, and written back if it changed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from onert_train.backends.builtin.paging import Extent, PageIn, PageOut, Piece
from onert_train.backends.contract import BackendContext
from onert_train.backends.memory import LEAST_PAGED_BYTES, PAGE_BYTES
from onert_train.compiler.artifact import Candidate, Paging
from onert_train.compiler.liveness import live_bytes
from onert_train.files.pages import mapping_of
from onert_train.ir import Array, Graph, Op, Operand, Operation, Stage, Storage, TensorType
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops import step
from onert_train.ops.low_precision import BLOCK, Adam8BitUpdate
from onert_train.ops.movement import Reshape

_PIECE_BYTES = 2**20
_AHEAD_BYTES = 8 * 2**20
_NEAR = 6  # Uses that are at most so many operations apart belong to one visit.
# Each element of their large inputs is treated apart from the others, so they can take a piece at a time.
_PIECEWISE = (
    step.Accumulate,
    step.SumReplicas,
    step.CheckFinite,
    step.Assign,
    step.SgdUpdate,
    step.MomentumUpdate,
    step.AdamUpdate,
    step.RmsPropUpdate,
    step.LionUpdate,
    Adam8BitUpdate,
)


class _Visit(NamedTuple):
    first: int  # Positions in the linear order, both included.
    last: int
    writes: bool
    in_pieces: bool  # It is one operation, which never holds the tensor whole.
    gives_way: bool  # Its last operation can write its result over the copy, which then takes no more room.


@dataclass(eq=False)
class _Tensor:
    """An operand, with its views and what is written over it."""

    name: str
    nbytes: int
    storage: Storage
    visits: list[_Visit] = field(default_factory=list)
    may_page: bool = True
    life: tuple[int, int] = (0, -1)  # The positions at which it takes memory, unless it is paged.

    def stores(self, visit: _Visit) -> bool:
        return visit.writes and (self.storage is Storage.VARIABLE or visit is not self.visits[-1])

    def saving(self, length: int) -> Array:
        """Returns the bytes that paging it frees at each position."""
        saved = np.zeros(length, np.int64)
        saved[self.life[0] : self.life[1] + 1] = self.nbytes
        for visit in self.visits:
            held = min(_PIECE_BYTES, self.nbytes) if visit.in_pieces else self.nbytes
            saved[visit.first : visit.last + 1 - visit.gives_way] -= held
        return saved


def page(
    graph: Graph, in_place: Graph, start: Candidate, variables: Mapping[str, int], room: int
) -> tuple[Graph, Paging]:
    """Pages until the arena and these variables should fit in `room`, or until more would not help.

    What is saved on constants adds to that room. `in_place` is the same graph once its operations write over their
    inputs. There must be one replica.
    """
    tensors, homes = _find_tensors(graph, variables, _giving_way(in_place, start.contexts))
    micro_batches = start.micro_batches
    length, repeats = len(graph.operations), [_repeats(each, micro_batches) for each in graph.operations]
    blocks = [(x.nbytes, *x.life) for x in tensors if x.storage is not Storage.CONSTANT]
    for at, each in enumerate(in_place.operations):
        extras = (each.scratch, 1), (each.reuses, -1)
        blocks += [(sign * in_place.operands[x].type.nbytes, at, at) for x, sign in extras if x is not None]

    def price(x: _Tensor) -> tuple[int, bool, int, int]:
        """Ranks by how often each byte is written. A variable frees its bytes throughout the step."""
        writes = sum(repeats[visit.first] for visit in x.visits if x.stores(visit))
        return writes, x.storage is not Storage.VARIABLE, len(x.visits), x.nbytes

    candidates = sorted((x for x in tensors if x.may_page and x.saving(length).any()), key=price)
    chosen, is_least = _choose(candidates, live_bytes(blocks, length), room)
    paged = _Rewriter(graph, {x: home for x, home in homes.items() if home in chosen}).finish()
    moved = {PageIn: 0, PageOut: 0}
    for each in paged.operations:
        if isinstance(each.op, PageIn | PageOut):
            _, offset, nbytes = each.op.extent
            moved[type(each.op)] += round_up(offset % PAGE_BYTES + nbytes, PAGE_BYTES) * _repeats(
                each, micro_batches
            )
    own, others = (
        {x.name: x.nbytes for x in tensors if x in chosen and x.storage in kinds}
        for kinds in ((Storage.VARIABLE,), (Storage.COMPUTED, Storage.ACCUMULATOR))
    )
    constants = {x.name: at for at, x in homes.items() if x in chosen and graph.operands[at].data is not None}
    return paged, Paging(own, others, constants, moved[PageIn], moved[PageOut], is_least)


def _repeats(operation: Operation, micro_batches: int) -> int:
    return micro_batches if operation.stage is Stage.BODY else 1


def _choose(candidates: list[_Tensor], live: Array, room: int) -> tuple[set[_Tensor], bool]:
    """Starts with all of them paged, and takes back the dearest while there is room. Also tells if there is none."""
    for x in candidates:
        live -= x.saving(len(live))
    least, chosen = int(live.max()), set()
    for x in reversed(candidates):
        if (fuller := live + x.saving(len(live))).max() <= max(room, least):
            live = fuller
        else:
            chosen.add(x)
    return chosen, room <= least


def _giving_way(in_place: Graph, contexts: Mapping[str, BackendContext]) -> dict[int, int]:
    """Finds, by position, an input that an operation would write its result over if it were a copy."""
    return {
        at: x
        for at, each in enumerate(in_place.operations)
        if each.op.has_kernel and each.outputs and not each.op.overwrites and each.reuses is None
        for x in contexts[each.backend].overwritable(in_place, each)
        if in_place.operands[x].type == in_place.operands[each.outputs[0]].type
    }


def _runs_in_pieces(graph: Graph, operation: Operation) -> bool:
    return (
        isinstance(operation.op, _PIECEWISE)
        and graph.operands[operation.inputs[0]].type.nbytes > _PIECE_BYTES
    )


def _find_tensors(
    graph: Graph, variables: Mapping[str, int], giving_way: Mapping[int, int]
) -> tuple[list[_Tensor], dict[int, _Tensor]]:
    """Returns the arena's tensors and the variables, used or not, and the one that each operand stands for."""
    operations = graph.operations
    tensors = {name: _Tensor(name, nbytes, Storage.VARIABLE) for name, nbytes in variables.items()}
    homes: dict[int, _Tensor] = {}
    for at, operation in enumerate(operations):
        op = operation.op
        for source, result in zip(
            operation.inputs[: op.is_view or op.overwrites], operation.outputs, strict=False
        ):
            _add_tensor(graph, source, tensors, homes, is_made=False)
            if source in homes:
                homes[result] = homes[source]
        if op.is_view:
            continue
        made = operation.outputs[op.overwrites :]
        for x in (*operation.inputs, *made):
            _add_tensor(graph, x, tensors, homes, is_made=x in made)
        # With one replica, the sum over them changes nothing.
        written = {homes.get(x) for x in (() if isinstance(op, step.SumReplicas) else operation.outputs)}
        in_pieces = _runs_in_pieces(graph, operation)
        for tensor in {homes[x] for x in (*operation.inputs, *made) if x in homes}:
            visit, visits = (
                _Visit(at, at, tensor in written, in_pieces, homes.get(giving_way.get(at, -1)) is tensor),
                tensor.visits,
            )
            is_near = visits and at - visits[-1].last <= _NEAR and not (in_pieces or visits[-1].in_pieces)
            if is_near and operations[visits[-1].last].stage is operation.stage:
                visits[-1] = visit._replace(first=visits[-1].first, writes=visits[-1].writes or visit.writes)
            else:
                visits.append(visit)
    _note_lives(graph, tensors.values(), homes)
    return list(tensors.values()), homes


def _note_lives(graph: Graph, tensors: Iterable[_Tensor], homes: Mapping[int, _Tensor]) -> None:
    """Notes when each tensor takes memory if it is not paged, and whether it may be."""
    operations, end = graph.operations, len(graph.operations) - 1
    results = {homes.get(x) for x in graph.outputs}
    kept = results | {homes.get(x) for each in operations for x in each.op.streamed(each.inputs)}
    body = next((at for at, each in enumerate(operations) if each.stage is Stage.BODY), 0)
    for x in tensors:
        x.life = 0, end
        if x.storage is not Storage.VARIABLE and x.visits:
            first, last = x.visits[0].first, end if x in results else x.visits[-1].last
            stage = operations[first].stage
            x.may_page = x.nbytes >= LEAST_PAGED_BYTES and x not in kept and stage is not Stage.SETUP
            if x.storage is not Storage.CONSTANT and (stage >= Stage.BODY or stage is operations[last].stage):
                x.life = body if x.storage is Storage.ACCUMULATOR else first, last


def _add_tensor(
    graph: Graph, index: int, tensors: dict[str, _Tensor], homes: dict[int, _Tensor], is_made: bool
) -> None:
    operand = graph.operands[index]
    if index in homes or not operand.is_planned:
        return
    is_mapped = operand.data is not None and mapping_of(operand.data) is not None
    if operand.storage is Storage.VARIABLE and operand.name in tensors:
        homes[index] = tensors[operand.name]
    elif is_made or is_mapped or operand.storage is Storage.ACCUMULATOR:
        name = f"\0tensor/{index}"
        homes[index] = tensors[name] = _Tensor(name, operand.type.nbytes, operand.storage)


class _Rewriter:
    """Gives each visit its own operand, with the transfers around it."""

    def __init__(self, graph: Graph, paged: Mapping[int, _Tensor]) -> None:
        self._graph, self._paged = graph, paged
        self._operands = list(graph.operands)
        self._operations: list[Operation] = []
        self._visiting: dict[_Tensor, int] = {}  # The operand that holds each tensor now.

    def finish(self) -> Graph:
        for at, operation in enumerate(self._graph.operations):
            ends = (*operation.inputs, *operation.outputs)
            tensors = dict.fromkeys(self._paged[x] for x in ends if x in self._paged)
            visits = {x: visit for x in tensors for visit in x.visits if visit.first <= at <= visit.last}
            if not tensors:
                self._operations.append(operation)
            elif _runs_in_pieces(self._graph, operation):
                self._in_pieces(operation, visits)
            elif not operation.op.is_view:
                self._whole(operation, {x: visit for x, visit in visits.items() if visit.last == at})
        operations = tuple(_reading_ahead(self._operations))
        return replace(self._graph, operands=tuple(self._operands), operations=operations)

    def _emit(self, beside: Operation, op: Op, *inputs: int, name: str = "") -> tuple[int, ...]:
        types = op.output_types(*(self._operands[x].type for x in inputs))
        outputs = tuple(range(len(self._operands), len(self._operands) + len(types)))
        self._operands += [Operand(type, name=name) for type in types]
        backend = "builtin" if isinstance(op, PageIn | PageOut) else beside.backend
        self._operations.append(
            beside._replace(op=op, inputs=inputs, outputs=outputs, backend=backend, scratch=None)
        )
        return outputs

    def _whole(self, operation: Operation, ending: Mapping[_Tensor, _Visit]) -> None:
        inputs = []
        for x in operation.inputs:
            if (tensor := self._paged.get(x)) is not None:
                type, name = self._operands[x].type, self._operands[x].name
                if tensor not in self._visiting:
                    op = PageIn(Extent(tensor.name, 0, tensor.nbytes), type)
                    (self._visiting[tensor],) = self._emit(operation, op, name=name)
                if self._operands[x := self._visiting[tensor]].type != type:
                    (x,) = self._emit(operation, Reshape(type.shape), x)
            inputs.append(x)
        self._operations.append(operation._replace(inputs=tuple(inputs)))
        self._visiting.update({self._paged[x]: x for x in operation.outputs if x in self._paged})
        for tensor, visit in ending.items():
            x = self._visiting.pop(tensor)
            if tensor.stores(visit):
                self._emit(operation, PageOut(Extent(tensor.name, 0, tensor.nbytes)), x)

    def _in_pieces(self, operation: Operation, visits: Mapping[_Tensor, _Visit]) -> None:
        types = [self._operands[x].type for x in operation.inputs]
        size, op = types[0].size, operation.op
        length = round_up(ceil_div(size, ceil_div(types[0].nbytes, _PIECE_BYTES)), PAGE_BYTES)
        for start in range(0, size, length):
            pieces: dict[int, int] = {}
            extents: dict[int, Extent] = {}
            for x, type in dict(zip(operation.inputs, types, strict=True)).items():
                if type.size == 1:
                    continue
                piece = _piece(type, size, start, min(length, size - start))
                if x in self._paged:
                    extents[x] = Extent(self._paged[x].name, piece.part_at, piece.infer(type).nbytes)
                    (pieces[x],) = self._emit(operation, PageIn(extents[x], piece.infer(type)))
                else:
                    (pieces[x],) = self._emit(operation, piece, x)
            op = replace(op, position=start) if isinstance(op, Adam8BitUpdate) else op
            results = self._emit(operation, op, *(pieces.get(x, x) for x in operation.inputs))
            for x, result in zip(operation.inputs, results, strict=False):
                if (tensor := self._paged.get(x)) is not None and tensor.stores(visits[tensor]):
                    self._emit(operation, PageOut(extents[x]), result)
        for x, type, result in zip(operation.inputs, types, operation.outputs, strict=False):
            if x not in self._paged:  # Its pieces were updated where they lie.
                view = operation._replace(
                    op=Reshape(type.shape), inputs=(x,), outputs=(result,), scratch=None
                )
                self._operations.append(view)


def _piece(type: TensorType, size: int, start: int, count: int) -> Piece:
    """Finds what an input has for some of an operation's `size` elements: as many, or their blocks' scales."""
    if type.size == size:
        return Piece((count,), start * type.dtype.itemsize)
    return Piece((ceil_div(count, BLOCK), *type.shape[1:]), start // BLOCK * type.nbytes // type.shape[0])


def _reading_ahead(operations: list[Operation]) -> Iterator[Operation]:
    """Has each read announce those that follow within `_AHEAD_BYTES`, and at least the next. Steps repeat."""
    reads = [each.op.extent for each in operations if isinstance(each.op, PageIn)]
    done, announced, pending = 0, 1, 0
    for operation in operations:
        if isinstance(operation.op, PageIn):
            pending, done, first = pending - (reads[done].nbytes if done else 0), done + 1, announced
            while announced < done + len(reads) - 1 and (pending < _AHEAD_BYTES or announced <= done):
                pending, announced = pending + reads[announced % len(reads)].nbytes, announced + 1
            ahead = tuple(reads[at % len(reads)] for at in range(first, announced))
            operation = operation._replace(op=replace(operation.op, ahead=ahead))
        yield operation
