"""Chooses how a batch is cut into micro-batches, and how many run at once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onert_train.compiler.costs import OPERATION_COST
from onert_train.compiler.lowering.order import linearize
from onert_train.compiler.target import Target
from onert_train.ir import Graph, Stage
from onert_train.ir.types import ceil_div
from onert_train.ops.indexing import Gather

# Every micro-batch streams all the weights and accumulators through the cache. Small micro-batches keep activations
# there instead, so a micro-batch is only as large as it takes to use each weight this many times,
# and to outweigh the fixed cost of each operation.
_USES_PER_WEIGHT = 128
# Each replica adds a copy of the gradients to sum. With fewer uses than this, threads share operations instead.
_REPLICA_USES_PER_WEIGHT = 24
# Weights beyond this many come from main memory, and need this many times as many uses.
_CACHED_WEIGHTS = 2**22
_UNCACHED_SIZE_FACTOR, _UNCACHED_REPLICA_FACTOR = 2, 8
# Replicas are not used if they would stand idle for more than this share of the step.
_MAX_IDLE = 0.15
# With this many bytes of activations in a micro-batch, the cost of each call from Python no longer shows.
_LARGE_BYTES = 64 * 2**20


class Choices(NamedTuple):
    """The ways in which a step can trade time for memory, apart from recomputation."""

    invocations: int  # Of the model in one micro-batch.
    replicas: int = 1  # The micro-batches that run at once.
    optimizer_in_backward: bool = False
    packs_late: bool = False  # Weights are packed just before each use.
    sets_up_late: bool = (
        False  # So is all else that is made of large frozen weights, which can then be paged.
    )

    @property
    def scheduled_stages(self) -> tuple[Stage, ...]:
        """Returns the stages that hold the forward and the backward pass."""
        return (Stage.BODY, Stage.EPILOGUE, Stage.UPDATE) if self.optimizer_in_backward else (Stage.BODY,)


def fastest_choices(placed: Graph, invocations: int, target: Target) -> Iterator[Choices]:
    """Yields ways to run a batch of so many invocations, fastest first. The last is always possible."""
    if can_run_replicas(linearize(placed), target):
        work, weights = _work_and_weights(placed)
        is_cached = weights <= _CACHED_WEIGHTS
        replicas = _replicas(
            invocations, target.threads, work, weights * (1 if is_cached else _UNCACHED_REPLICA_FACTOR)
        )
        weights *= 1 if is_cached else _UNCACHED_SIZE_FACTOR
        wanted = (_USES_PER_WEIGHT * weights + OPERATION_COST * len(placed.operations)) // max(work, 1)
        wanted = max(wanted, _least_invocations(placed))
        yield Choices(_even_size(ceil_div(invocations, replicas), wanted), replicas)
        yield Choices(1, replicas)  # For a graph that cannot be rebatched.
    # Where Python loops over the micro-batches, fewer are faster.
    nbytes = sum(placed.operands[operand].type.nbytes for operand in placed.downstream(placed.inputs))
    yield Choices(_even_size(invocations, _LARGE_BYTES // max(nbytes, 1)))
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
    """Counts the multiply-adds of one invocation, and the weight elements that they read."""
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


def _least_invocations(graph: Graph) -> int:
    rows = ((x.op.least_rows, graph.operands[x.outputs[0]].type) for x in graph.operations)
    return max((ceil_div(least, max(y.shape[0], 1)) for least, y in rows if least > 1), default=1)


def _replicas(invocations: int, threads: int, work: int, weights: int) -> int:
    for replicas in range(min(threads, invocations), 1, -1):
        per_replica = ceil_div(invocations, replicas)
        is_busy = invocations >= (1 - _MAX_IDLE) * per_replica * replicas
        if threads % replicas == 0 and is_busy and per_replica * work >= _REPLICA_USES_PER_WEIGHT * weights:
            return replicas
    return 1


def _even_size(invocations: int, wanted: int) -> int:
    """Returns a size near `wanted` that pads `invocations` least: a divisor, wherever there is one in reach."""
    wanted = min(max(wanted, 1), invocations)
    return min(range(wanted, min(2 * wanted, invocations) + 1), key=lambda size: -invocations % size)
