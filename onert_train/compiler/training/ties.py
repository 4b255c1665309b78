"""Keeps together the copies of a weight that an exporter stored more than once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import islice, permutations
from typing import NamedTuple

import numpy as np

from onert_train.files.pages import evict_pages
from onert_train.ir import FLOAT32, Array, Graph, Op, Operand, Operation, Shape, Storage
from onert_train.ops.elementwise import Cast
from onert_train.ops.movement import Reshape
from onert_train.ops.quantization import Dequantize
from onert_train.ops.rewriting import (
    Match,
    Rewriter,
    Rule,
    rewrite,
)
from onert_train.ops.value import Value

_MOST_ORDERS = 120  # All those of five axes.
_PIECE = 2**21


class Tie(NamedTuple):
    """How a copy follows from its original."""

    original: str
    order: tuple[int, ...]  # Of the original's axes of more than one element.
    shape: Shape

    def copy_of(self, array: Array) -> Array:
        return _moved(array, self.order).reshape(self.shape)


def find_ties(graph: Graph, candidates: Iterable[int]) -> dict[int, Tie]:
    """Ties each candidate to the first that has the same values, in any order of the axes."""
    originals: dict[Hashable, list[Operand]] = defaultdict(list)
    ties = {}
    for at in candidates:
        copy = graph.operands[at]
        assert copy.data is not None
        if _is_compressed(copy) and not all(_widens(graph.operations[user]) for user in graph.users[at]):
            continue
        # No transposition moves these elements, so only likely copies are ever read whole.
        data = copy.data.squeeze()
        fixed = (data[(n,) * data.ndim].item() for n in (0, 1, -2, -1))
        group = originals[data.dtype, tuple(sorted(data.shape)), *fixed]
        evict_pages([data])
        if tie := next(filter(None, (_tie(original, copy) for original in group)), None):
            ties[at] = tie
        else:
            group.append(copy)
    return ties


def _tie(original: Operand, copy: Operand) -> Tie | None:
    ours, theirs = _arrays(original), _arrays(copy)
    for order in islice(permutations(range(ours[0].ndim)), _MOST_ORDERS):
        if len(ours) == len(theirs) and all(map(_equal, (x.transpose(order) for x in ours), theirs)):
            return Tie(original.name, order, copy.type.shape)
    return None


def _arrays(x: Operand) -> list[Array]:
    """Lists the stored numbers, and any scale and zero point of each."""
    parameters = (x.quantization.scale, x.quantization.zero_point) if x.quantization else ()
    return [
        np.broadcast_to(each, x.type.shape).squeeze() for each in (x.data, *parameters) if each is not None
    ]


def _equal(a: Array, b: Array) -> bool:
    """Compares in pieces along the longest axis, so that little of a mapped file is in memory at once."""
    if a.shape != b.shape or not np.array_equal(a.flat[:64], b.flat[:64]):
        return False
    for ours, theirs in zip(
        *(np.array_split(x, 1 + a.size // _PIECE, np.argmax(a.shape)) for x in (a, b)), strict=True
    ):
        is_equal = np.array_equal(ours, theirs)
        evict_pages([a, b])
        if not is_equal:
            return False
    return True


def _moved(array: Array, order: tuple[int, ...]) -> Array:
    return np.ascontiguousarray(np.squeeze(array).transpose(order))


def _is_compressed(x: Operand) -> bool:
    return x.quantization is not None or x.type.dtype.itemsize < FLOAT32.itemsize


def _widens(operation: Operation) -> bool:
    return isinstance(operation.op, Dequantize) or operation.op == Cast(FLOAT32)


def with_ties(graph: Graph, ties: Mapping[str, Tie]) -> Graph:
    """Computes each named copy from its original, which so gets the gradients of both."""
    constants = {x.name: at for at, x in enumerate(graph.operands) if x.data is not None and graph.users[at]}
    copies = {constants[x]: tie for x, tie in ties.items() if x in constants and tie.original in constants}
    if not copies:
        return graph

    def computed(rewriter: Rewriter, tie: Tie) -> Value:
        x = rewriter.value(at := constants[tie.original])
        if _is_compressed(graph.operands[at]):
            widening = graph.operations[graph.users[at][0]]
            x = x.apply(widening.op, *rewriter.values(widening.inputs[1:]))
        return x.reshape([size for size in x.shape if size != 1]).transpose(tie.order)

    def define(rewriter: Rewriter, operand: int, tie: Tie) -> Operation:
        rewriter.operands[operand] = Operand(graph.operands[operand].type, Storage.COMPUTED)
        return Operation(Reshape(tie.shape), (computed(rewriter, tie).index,), (operand,), rewriter.origin)

    def read(rewriter: Rewriter, match: Match) -> Operation:
        first, *_ = found = [x for x in dict.fromkeys(match.operation.inputs) if x in copies]
        if _is_compressed(graph.operands[first]):
            return define(rewriter, match.operation.outputs[0], copies[first])
        for x in found:
            rewriter.operations.append(define(rewriter, x, copies.pop(x)))
        return match.operation

    return rewrite(graph, [Rule(Op, read)], scope=lambda each: not copies.keys().isdisjoint(each.inputs))
