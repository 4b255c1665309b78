"""Makes one invocation of a graph do the work of several, where that is provably the same."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onert_train.backends.reference import evaluate
from onert_train.backends.reference.registry import KERNELS
from onert_train.ir import Graph, Op, Operand, Operation, Stage, Storage
from onert_train.ir.errors import DataError, ShapeError
from onert_train.ops.base import scaled
from onert_train.ops.batching import follow_batch
from onert_train.ops.elementwise import Elementwise
from onert_train.ops.indexing import Gather
from onert_train.ops.movement import BroadcastTo, Concat, Movement
from onert_train.ops.rewriting import Match, Replacement, Rewriter, Rule, rewrite

_LARGEST_FOLDED = 2**18  # Enough for an index for each token of a batch.


def rebatch(graph: Graph, copies: int) -> Graph | None:
    """Returns the graph that maps `copies` inputs, joined along axis 0, to their outputs, joined likewise."""
    if copies == 1:
        return graph
    if (followed := follow_batch(graph, copies, joins=True)) is None:
        followed = follow_batch(graph := _plain(graph), copies, joins=True)
    if followed is None:
        return None
    operations, batch_axis = followed
    operands = list(graph.operands)
    for index, axis in batch_axis.items():
        type = operands[index].type
        operands[index] = operands[index]._replace(type=type.with_shape(scaled(type.shape, axis, copies)))
    joined = replace(graph, operands=tuple(operands), operations=tuple(operations))

    def spread(rewriter: Rewriter, match: Match) -> Operation | None:
        _, inputs, (y,), *_ = match.operation
        if y not in batch_axis or all(x in batch_axis for x in inputs):
            return None
        parts = [
            x if x.index in batch_axis else x.broadcast_to(scaled(x.shape, batch_axis[y], copies))
            for x in rewriter.values(inputs)
        ]
        return match.operation._replace(inputs=tuple([x.index for x in parts]))

    return rewrite(joined, [Rule(Concat, spread)])


def is_rebatched(batch: Graph, single: Graph, copies: int) -> bool:
    """Tells whether `batch` provably does `copies` separate invocations of `single`.

    `single` alone cannot show it: at one sample, `x[:1]` is all of x, and the batch size is the constant 1.
    """
    joined = rebatch(single.pruned(), copies)
    if joined is None:
        return False
    steps: dict[Hashable, int] = {}
    forms = (Graph.pruned, _plain)  # The first is quick, and usually enough.
    return any(_computation(form(joined), steps) == _computation(form(batch), steps) for form in forms)


def _plain(graph: Graph) -> Graph:
    """Removes the arithmetic that exporters do with the batch size, where it changes nothing."""
    # Weights stay known by their names.
    known = {
        at: x.data
        for at, x in enumerate(graph.operands)
        if x.data is not None and not (x.name and x.type.is_float)
    }
    before_broadcast: dict[int, int] = {}

    def simplify(rewriter: Rewriter, match: Match) -> Replacement:
        op, inputs, outputs, *_ = match.operation
        if len(outputs) != 1 or any(x.is_dynamic for x in graph.types((*inputs, *outputs))):
            return None
        y, result = outputs[0], graph.operands[outputs[0]].type
        smaller = rewriter.values(before_broadcast.get(x, x) for x in inputs)
        if isinstance(op, BroadcastTo):
            before_broadcast[y] = smaller[0].index
        is_arithmetic = isinstance(op, Elementwise | Movement | Gather) and op.earliest_stage is Stage.SETUP
        if (
            is_arithmetic
            and type(op) in KERNELS
            and known.keys() >= set(inputs)
            and result.size <= _LARGEST_FOLDED
        ):
            with suppress(DataError):
                (known[y],) = evaluate(op, [known[x] for x in inputs])
                rewriter.operands[y] = Operand(result, Storage.CONSTANT, data=known[y])
                return []
        if isinstance(op, Gather):
            x, indices = rewriter.values(inputs)
            size = x.shape[op.axis]
            if inputs[1] in known and size > 1 and np.array_equal(known[inputs[1]].ravel(), range(size)):
                return x.reshape(result.shape)
            smaller[0] = x
            if smaller[1].rank != indices.rank:
                return None
        if not isinstance(op, Gather | Elementwise) or tuple([x.index for x in smaller]) == inputs:
            return None
        try:
            computed = smaller[0].apply(op, *smaller[1:])
        except ShapeError:  # A bias or a scale for each channel needs all the channels.
            return None
        if computed.shape != result.shape:
            before_broadcast[y] = computed.index
        return computed.broadcast_to(result.shape)

    return rewrite(graph.pruned(), [Rule(Op, simplify)]).pruned()


def _computation(graph: Graph, steps: dict[Hashable, int]) -> Hashable:
    """Describes what a graph computes, whatever its order, its operands' numbers and the views that lead to each.

    `steps` numbers the different things computed so far.
    """
    identity: dict[int, Hashable] = {operand: at for at, operand in enumerate(graph.inputs)}

    def described(operands: tuple[int, ...]) -> Hashable:
        roots = [graph.viewed(operand) for operand in operands]
        for root in roots:
            if (data := graph.operands[root].data) is not None:
                identity[root] = graph.operands[root].name or data.tobytes()
        return tuple([identity[root] for root in roots]), graph.types(operands)

    for operation in graph.operations:
        if not operation.op.is_view:
            step = steps.setdefault((operation.op, described(operation.inputs)), len(steps))
            identity.update({output: (step, at) for at, output in enumerate(operation.outputs)})
    return described(graph.outputs)
