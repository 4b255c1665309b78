"""Changes the layout of images, and then removes the transposes that this would leave between layers."""

from __future__ import annotations

from collections.abc import Callable, Collection

from onert_train.ir import Graph, Op, Operation
from onert_train.ops.base import inverse, reordered
from onert_train.ops.layout import IMAGES, TO_CHANNELS_FIRST, TO_CHANNELS_LAST, ChannelsFirst
from onert_train.ops.movement import Reshape, Transpose
from onert_train.ops.rewriting import (
    Match,
    Rewriter,
    Rule,
    rewrite,
)
from onert_train.ops.value import Value


def put_channels_first(graph: Graph, backends: Collection[str]) -> Graph:
    """Makes these backends work on [batch, channels, height, width], from one layer to the next."""

    def wrap(rewriter: Rewriter, match: Match) -> Value | None:
        if type(op := match.operation.op) not in IMAGES:
            return None
        images, gives_image = IMAGES[type(op)]
        inputs = enumerate(rewriter.values(match.operation.inputs))
        x, *others = (x.transpose(TO_CHANNELS_FIRST) if at in images else x for at, x in inputs)
        y = x.apply(ChannelsFirst(op), *others)
        return y.transpose(TO_CHANNELS_LAST) if gives_image else y

    def is_theirs(operation: Operation) -> bool:
        return operation.backend in backends

    wrapped = rewrite(graph, [Rule(tuple(IMAGES), wrap)], scope=is_theirs)
    return sink_transposes(wrapped, TO_CHANNELS_LAST, is_theirs)


def sink_transposes(
    graph: Graph, order: tuple[int, ...], scope: Callable[[Operation], bool] | None = None
) -> Graph:
    """Moves each transpose by `order` down past the operations that have a `permuted` rule, until it cancels.

    Every operand stays defined, by a transpose that is pruned if nothing reads it.
    """
    back = inverse(order)
    before: dict[int, int] = {}  # For each operand that is a transpose by `order`, what it is a transpose of.
    made: dict[int, int] = {}  # The same, for those that had to be transposed back to find out.

    def untransposed(x: Value) -> Value:
        if x.index in before or not x.rank:
            return x.tracer.value(before.get(x.index, x.index))
        if x.index not in made:
            # Broadcasting aligns the last axes, so an operand of lower rank gets its leading ones first.
            made[x.index] = transposed(x.reshape((1,) * (len(order) - x.rank) + x.shape), back).index
        return x.tracer.value(made[x.index])

    def merge(rewriter: Rewriter, match: Match) -> Value:
        op, (x,), (y,), *_ = match.operation
        assert isinstance(op, Transpose)
        if x in before:
            return transposed(rewriter.value(before[x]), reordered(order, op.order))
        if op.order == back and x in made:
            return rewriter.value(made[x]).apply(Reshape(rewriter.shape(y)))
        if op.order == order:
            before[y] = x
        elif op.order == back:
            made[x] = y
        return transposed(rewriter.value(x), op.order)

    def sink(rewriter: Rewriter, match: Match) -> Value | None:
        op, inputs, outputs, *_ = match.operation
        if before.keys().isdisjoint(inputs) or [y.rank for y in graph.types(outputs)] != [len(order)]:
            return None
        if (permuted := op.permuted(back)) is None:
            return None
        (y,) = rewriter.emit(permuted, *map(untransposed, rewriter.values(inputs)))
        before[outputs[0]] = y.index
        return transposed(y, order)

    return rewrite(graph, [Rule(Transpose, merge), Rule(Op, sink)], scope=scope).pruned()


def transposed(x: Value, order: tuple[int, ...]) -> Value:
    """Transposes, by a view if only axes of size one move."""
    moved = [axis for axis in order if x.shape[axis] != 1]
    return x.apply(Reshape(reordered(x.shape, order)) if moved == sorted(moved) else Transpose(order))
