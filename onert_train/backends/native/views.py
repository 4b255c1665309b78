"""Finds where a tensor's elements lie in another, so that a kernel can do without the moves between them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from onert_train.backends.native.commands import strides
from onert_train.ir import Operation, Shape
from onert_train.ops.base import inverse
from onert_train.ops.movement import BroadcastTo, Concat, Reshape, Slice, Transpose
from onert_train.ops.rewriting import Rewriter, walk_back
from onert_train.ops.strided_view import StridedView


class Layout(NamedTuple):
    """Where each element lies, in elements. An axis of size one has a stride of zero."""

    offset: int
    strides: tuple[int, ...]

    @staticmethod
    def dense(shape: Shape) -> Layout:
        return Layout(0, tuple(strides(shape)))


def _layout(view: StridedView, shape: Shape) -> Layout | None:
    """Returns a stride for each axis, if that is enough and the last axis is contiguous."""
    if (axes := view.axes(shape)) is None or any(len(own) > 1 for own in axes):
        return None
    steps = tuple([own[0][1] if own else 0 for own in axes])
    return Layout(view.offset, steps) if shape[-1] == 1 or steps[-1] == 1 else None


def read_through(rewriter: Rewriter, reader: Operation, operand: int, at: int) -> tuple[int, Layout]:
    """Returns the earliest tensor that `operand` can be read from at position `at`, and where it lies in that."""

    def moves(operation: Operation) -> bool:
        is_free = operation.backend == reader.backend and operation.outputs[0] not in rewriter.external
        return is_free and isinstance(operation.op, Reshape | Transpose | Slice | BroadcastTo)

    _, passed = walk_back(rewriter.graph, operand, moves)
    for first, source in enumerate(each.inputs[0] for each in passed):
        view: StridedView | None = StridedView.dense(rewriter.shape(source))
        for op, (x,), *_ in passed[first:]:
            view = view and view.moved(op, rewriter.shape(x))
        if view and (layout := _layout(view, rewriter.shape(operand))) and rewriter.can_read([source], at):
            return source, layout
    return operand, Layout.dense(rewriter.shape(operand))


def write_through(rewriter: Rewriter, writer: Operation) -> tuple[dict[int, tuple[int, Layout]], list[int]]:
    """Returns for each result the last tensor that it can be written to, and where; and the moves that this saves."""
    places: dict[int, tuple[int, Layout]] = {}
    saved: list[int] = []
    for result in writer.outputs:
        for target in reversed([result, *_moved_to(rewriter, writer, result)]):
            if result not in places:
                view = StridedView.dense(rewriter.shape(target))
                if found := _filled_by(rewriter, writer, set(writer.outputs) - set(places), target, view):
                    places |= {x: (target, layout) for x, layout in found[0].items()}
                    saved += found[1]
    return places, saved


def _next_move(rewriter: Rewriter, writer: Operation, operand: int) -> Operation | None:
    at = rewriter.sole_user(writer._replace(outputs=(operand,)))
    user = None if at is None else rewriter.graph.operations[at]
    return user if user and type(user.op) in (Reshape, Transpose, Concat) else None


def _moved_to(rewriter: Rewriter, writer: Operation, operand: int) -> Iterator[int]:
    while move := _next_move(rewriter, writer, operand):
        operand = move.outputs[0]
        if not move.op.is_view:
            yield operand


def _filled_by(
    rewriter: Rewriter, writer: Operation, results: Collection[int], operand: int, view: StridedView | None
) -> tuple[dict[int, Layout], list[int]] | None:
    """Follows a view back through the moves that make `operand` of the results alone."""
    shape, move = rewriter.shape(operand), rewriter.graph.definition(operand)
    if view is None or move is None:
        return None
    if operand in results:
        return ({operand: layout}, []) if (layout := _layout(view, shape)) else None
    layouts: dict[int, Layout] = {}
    saved, op, start = [rewriter.graph.producer[operand]], move.op, 0
    for x in move.inputs:
        if _next_move(rewriter, writer, x) is not move:
            return None
        back = Transpose(inverse(op.order)) if isinstance(op, Transpose) else op
        if isinstance(op, Concat):
            ranges = [range(size) for size in shape]
            ranges[op.axis] = range(start, start := start + rewriter.shape(x)[op.axis])
            back = Slice(tuple(ranges))
        if not (found := _filled_by(rewriter, writer, results, x, view.moved(back, shape))):
            return None
        layouts |= found[0]
        saved += found[1]
    return layouts, saved
