"""Makes one invocation of a graph do the work of several, where that is provably the same."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from onert_train.ir import Graph
from onert_train.ops.base import scaled
from onert_train.ops.batching import follow_batch


def rebatch(graph: Graph, copies: int) -> Graph | None:
    """Returns the graph that maps `copies` inputs, joined along axis 0, to their outputs, joined likewise."""
    if copies == 1:
        return graph
    if (followed := follow_batch(graph, copies)) is None:
        return None
    operations, batch_axis = followed
    operands = list(graph.operands)
    for index, axis in batch_axis.items():
        type = operands[index].type
        operands[index] = operands[index]._replace(type=type.with_shape(scaled(type.shape, axis, copies)))
    return replace(graph, operands=tuple(operands), operations=tuple(operations))


def is_rebatched(batch: Graph, single: Graph, copies: int) -> bool:
    """Tells whether `batch` provably does `copies` separate invocations of `single`.

    `single` alone cannot show it: at one sample, `x[:1]` is all of x, and the batch size is the constant 1.
    """
    joined = rebatch(single.pruned(), copies)
    return joined is not None and _computation(joined) == _computation(batch.pruned())


def _computation(graph: Graph) -> list[Hashable]:
    """Describes what a graph computes, whatever its operands' numbers and whichever views lead to each."""
    identity: dict[int, Hashable] = {operand: at for at, operand in enumerate(graph.inputs)}
    steps: list[Hashable] = []

    def described(operands: tuple[int, ...]) -> Hashable:
        roots = [graph.viewed(operand) for operand in operands]
        for root in roots:
            if (data := graph.operands[root].data) is not None:
                identity[root] = graph.operands[root].name or data.tobytes()
        return tuple([identity[root] for root in roots]), graph.types(operands)

    for operation in graph.operations:
        if not operation.op.is_view:
            identity.update({output: (len(steps), at) for at, output in enumerate(operation.outputs)})
            steps.append((operation.op, described(operation.inputs)))
    return [*steps, described(graph.outputs)]
