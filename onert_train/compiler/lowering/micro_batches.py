"""Chooses how a batch is cut into slices, and how many run at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onert_train.compiler.costs import OPERATION_COST
from onert_train.compiler.lowering.order import linearize
from onert_train.compiler.target import Target
from onert_train.ir import Graph, Stage
from onert_train.ops.indexing import Gather

# Every slice streams all the weights and accumulators through the cache. Small slices keep activations
# there instead, so a slice is only as large as it takes to use each weight this many times,
# and to outweigh the fixed cost of each operation.
_USES_PER_WEIGHT = 128
# Each lane adds a copy of the gradients to sum. With fewer uses than this, threads share operations instead.
_LANE_USES_PER_WEIGHT = 24
# Weights beyond this many come from main memory, and then must be used this much more often for a slice or a lane.
_CACHED_WEIGHTS = 2**22
_UNCACHED_SLICE_FACTOR, _UNCACHED_LANE_FACTOR = 2, 8
# Lanes are not used if they would stand idle for more than this share of the step.
_MAX_IDLE = 0.15
# With this many bytes of activations in a slice, the cost of each call from Python no longer shows.
_LARGE_SLICE_BYTES = 64 * 2**20


class Choices(NamedTuple):
    """The ways in which a step can trade time for memory, apart from recomputation."""

    invocations: int  # Of the model in one micro-batch.
    replicas: int = 1  # The micro-batches that run at once.
    optimizer_in_backward: bool = False
    packs_late: bool = False  # Weights are packed just before each use.

    @property
    def scheduled_stages(self) -> tuple[Stage, ...]:
        """Returns the stages that hold the forward and the backward pass."""
        return (Stage.BODY, Stage.EPILOGUE, Stage.UPDATE) if self.optimizer_in_backward else (Stage.BODY,)


def fastest_choices(placed: Graph, invocations: int, target: Target) -> Iterator[Choices]:
    """Yields ways to run a batch of so many invocations, fastest first. The last is always possible."""
    if can_run_replicas(linearize(placed), target):
        work, weights = _work_and_weights(placed)
        is_cached = weights <= _CACHED_WEIGHTS
        replicas = _lanes(
            invocations, target.threads, work, weights * (1 if is_cached else _UNCACHED_LANE_FACTOR)
        )
        weights *= 1 if is_cached else _UNCACHED_SLICE_FACTOR
        wanted = (_USES_PER_WEIGHT * weights + OPERATION_COST * len(placed.operations)) // max(work, 1)
        yield Choices(_even_slice(-(-invocations // replicas), wanted), replicas)
        yield Choices(1, replicas)  # For a graph that cannot be rebatched.
    # Where Python loops over the slices, fewer are faster.
    nbytes = sum(placed.operands[operand].type.nbytes for operand in placed.downstream(placed.inputs))
    yield Choices(_even_slice(invocations, _LARGE_SLICE_BYTES // max(nbytes, 1)))
    yield Choices(1)


def unpadded(choices: Choices, invocations: int) -> Choices:
    """Shrinks the micro-batch until it divides the batch, and every replica gets one."""
    largest = min(choices.invocations, invocations // choices.replicas)
    return choices._replace(invocations=max(x for x in range(1, largest + 1) if invocations % x == 0))


def can_run_replicas(linear: Graph, target: Target) -> bool:
    """Tells whether one backend can be handed the whole body, and the sums over its replicas."""
    names = {
        operation.backend
        for operation in linear.operations
        if operation.op.has_kernel
        and (operation.stage is Stage.BODY or (operation.stage is Stage.EPILOGUE and operation.op.overwrites))
    }
    return target.allows_whole_steps and len(names) == 1 and target.backends[names.pop()].runs_micro_batches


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
