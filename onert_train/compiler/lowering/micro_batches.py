"""Chooses how a batch is cut into slices, and how many run at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onert_train.backends.contract import Team
from onert_train.compiler.lowering.lowered_graph import can_run_replicas
from onert_train.compiler.lowering.placement import place
from onert_train.compiler.options import Options
from onert_train.compiler.passes.rebatch import rebatch
from onert_train.ir import Graph
from onert_train.ops.indexing import Gather

# Every slice streams all the weights and accumulators through the cache. Small slices keep activations
# there instead, so a slice is only as large as it takes to use each weight this many times...
_USES_PER_WEIGHT = 128
# ...and to outweigh the fixed cost of each operation, in multiply-adds.
_OPERATION_COST = 20_000
# Each lane adds a copy of the gradients to sum. With fewer uses than this, threads share operations instead.
_LANE_USES_PER_WEIGHT = 24
# Weights beyond this many come from main memory, and then must be used this much more often for a slice or a lane.
_CACHED_WEIGHTS = 2**22
_UNCACHED_SLICE_FACTOR, _UNCACHED_LANE_FACTOR = 2, 8
# Lanes are not used if they would stand idle for more than this share of the step.
_MAX_IDLE = 0.15
# With this many bytes of activations in a slice, the cost of each call from Python no longer shows.
_LARGE_SLICE_BYTES = 64 * 2**20


class Slicing(NamedTuple):
    graph: Graph  # Takes one slice.
    runs: int  # How many runs of the original graph one slice holds.
    team: Team


def slicings(graph: Graph, runs: int, options: Options) -> Iterator[Slicing]:
    """Ways to do `runs` runs of `graph`, fastest first. The last has one lane, and so is always possible."""
    if can_run_replicas(place(graph, options), options):
        work, weights = _work_and_weights(graph)
        is_cached = weights <= _CACHED_WEIGHTS
        lanes = _lanes(runs, options.threads, work, weights * (1 if is_cached else _UNCACHED_LANE_FACTOR))
        weights *= 1 if is_cached else _UNCACHED_SLICE_FACTOR
        wanted = (_USES_PER_WEIGHT * weights + _OPERATION_COST * len(graph.operations)) // max(work, 1)
        yield sliced(graph, _even_slice(-(-runs // lanes), wanted), Team(options.threads, lanes))
    # Where Python loops over the slices, fewer are faster.
    run_bytes = sum(graph.operands[operand].type.nbytes for operand in graph.downstream(graph.inputs))
    yield sliced(graph, _even_slice(runs, _LARGE_SLICE_BYTES // max(run_bytes, 1)), Team(options.threads))


def sliced(graph: Graph, runs: int, team: Team) -> Slicing:
    rebatched = rebatch(graph, runs)
    return Slicing(graph, 1, team) if rebatched is None else Slicing(rebatched, runs, team)


def _work_and_weights(graph: Graph) -> tuple[int, int]:
    """The multiply-adds of one run, and the weight elements that they read."""
    activations = graph.downstream(graph.inputs)
    work = weights = 0
    for operation in graph.operations:
        output = graph.operands[operation.outputs[0]].type
        products = operation.op.multiply_adds(graph.types(operation.inputs), output)
        work += products or output.size
        # A table is looked up in few places, but its gradient is as large as it is.
        if products or isinstance(operation.op, Gather):
            weights += sum(
                graph.operands[each].type.size for each in operation.inputs if each not in activations
            )
    return work, weights


def _lanes(runs: int, threads: int, work: int, weights: int) -> int:
    for lanes in range(min(threads, runs), 1, -1):
        per_lane = -(-runs // lanes)
        is_busy = runs >= (1 - _MAX_IDLE) * per_lane * lanes
        if threads % lanes == 0 and is_busy and per_lane * work >= _LANE_USES_PER_WEIGHT * weights:
            return lanes
    return 1


def _even_slice(runs: int, wanted: int) -> int:
    """A slice size near `wanted` that pads `runs` least: a divisor, wherever there is one in reach."""
    wanted = min(max(wanted, 1), runs)
    return min(range(wanted, min(2 * wanted, runs) + 1), key=lambda size: -runs % size)
