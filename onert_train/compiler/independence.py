"""Decides whether running a batch in micro-batches is the same as running it whole."""

from __future__ import annotations

from collections.abc import Hashable

from onert_train.compiler.passes.rebatch import rebatch
from onert_train.ir import Graph


def is_independent_runs(batch: Graph, single: Graph, copies: int) -> bool:
    """Tells whether `batch` provably does `copies` separate runs of `single`.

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
