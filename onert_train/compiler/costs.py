"""The cost model: rough prices, in multiply-adds, that are good only for comparing plans."""

from __future__ import annotations

from math import log2

from onert_train.ir import Graph, Operation, Stage
from onert_train.ir.types import round_up

# Reading or writing one element that is not in the nearest cache.
_MOVE = 6
# Starting a kernel, and the barrier after it.
OPERATION_COST = 20_000
# For each doubling of the threads that share an operation: they wait for each other, and trade cache lines.
_SHARING = 1.2
# A byte that is paged. Flash takes about 100 MB a second, and wears; reads mostly come from the system's cache.
WRITE_COST, READ_COST = 300, 15


def cost(graph: Graph, operation: Operation) -> int:
    if not operation.op.has_kernel:
        return 0
    moved = sum([abs(graph.operands[x].type.size) for x in (*operation.inputs, *operation.outputs)])
    return graph.work(operation) + _MOVE * moved + OPERATION_COST


def stage_weights(micro_batches: int, replicas: int, threads: int) -> dict[Stage, float]:
    """Returns how many times an operation's cost counts in a step, by its stage."""
    body = round_up(micro_batches, replicas)
    repeats = {Stage.SETUP: 0, Stage.BODY: body, Stage.EPILOGUE: replicas}
    return {stage: repeats.get(stage, 1) * _SHARING ** log2(threads / replicas) for stage in Stage}
