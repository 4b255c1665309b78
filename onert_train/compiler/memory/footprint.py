"""Counts the bytes that a step holds, by kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from onert_train.backends.memory import LEAST_PAGED_BYTES, STREAMED_BYTES
from onert_train.compiler.artifact import MemoryPlan, Paging
from onert_train.compiler.liveness import viewed_operands
from onert_train.compiler.target import Target
from onert_train.files.pages import FOLIO_BYTES, mapping_of
from onert_train.ir import Graph, Stage, Storage

ACTIVATIONS, BATCH, GRADIENTS, PACKED = "activations and scratch", "batch", "gradients", "packed weights"
WEIGHTS, FROZEN, STATE = "trainable weights", "frozen weights", "optimizer state"
OUTSIDE = "outside the arena"
# Samples are gathered from the caller's array, and may then be converted or padded.
_STAGING_COPIES = 2
_BYTES_PER_PAGED_OPERATION = 3 * 2**10  # Transfers and pieces make a compiled step much longer.


def fixed_bytes(graph: Graph, target: Target, replicas: int, micro_batches: int) -> dict[str, int]:
    """Counts all that needs no memory plan. Recomputation changes none of it."""
    operands, operations, owners = graph.operands, graph.operations, viewed_operands(graph)
    read_early = {x for each in operations if each.stage is Stage.SETUP for x in each.inputs}
    read_later = {x for each in operations if each.stage is not Stage.SETUP for x in each.inputs}
    by_storage = Counter[Storage]()
    for index in read_early | read_later:
        operand = operands[index]
        # The file's pages are evicted once set-up has packed what they hold.
        is_held = index in read_later or operand.data is None or mapping_of(operand.data) is None
        if operand.storage is not Storage.COMPUTED and operand.is_planned and is_held:
            by_storage[operand.storage] += operand.type.nbytes
    if limit := target.memory_limit:  # Set-up holds one weight at a time.
        early = (operands[x] for x in read_early - read_later if operands[x].data is not None)
        by_storage[Storage.CONSTANT] += max((x.type.nbytes for x in early), default=0)
    by_storage[Storage.CONSTANT] -= _evicted_bytes(graph, target, replicas)
    packed = {
        x for each in operations if each.stage < Stage.BODY and each.op.has_kernel for x in each.outputs
    }
    packed &= {owners[x] for each in operations if each.stage >= Stage.BODY for x in each.inputs}
    staged = replicas * _STAGING_COPIES if target.stages_inputs else micro_batches
    allocated = (
        target.backends[each.backend].allocated_bytes(graph, each)
        for each in operations
        if each.op.has_kernel
    )
    return {
        WEIGHTS: target.weight_bytes,
        FROZEN: 0 if target.constants_in_rom else by_storage[Storage.CONSTANT],
        PACKED: sum(operands[x].type.nbytes for x in packed if operands[x].is_planned),
        STATE: target.state_bytes,
        GRADIENTS: by_storage[Storage.ACCUMULATOR] * replicas,
        ACTIVATIONS: 0,
        OUTSIDE: max(filter(None, allocated), default=0) + (limit.for_paging if limit else 0),
        BATCH: by_storage[Storage.INPUT] * staged if target.pads else 0,
    }


def _evicted_bytes(graph: Graph, target: Target, replicas: int) -> int:
    """Counts how much of the mapped stored weights is out of memory at any time."""
    if target.resident_weights is None:
        return 0
    streamed, whole = set[int](), set[int]()
    for each in graph.operations:
        own = each.op.streamed(each.inputs) if target.backends[each.backend].evicts_pages else ()
        streamed.update(own)
        whole.update(x for x in each.inputs if x not in own)
    arrays = (graph.operands[x].data for x in streamed - whole)
    mapped = sum(data.nbytes for data in arrays if data is not None and mapping_of(data) is not None)
    return max(mapped - max(target.resident_weights, STREAMED_BYTES) - (replicas - 1) * STREAMED_BYTES, 0)


def large_constants(graph: Graph) -> list[int]:
    return [
        at for at, x in enumerate(graph.operands) if x.data is not None and x.data.nbytes >= LEAST_PAGED_BYTES
    ]


def with_paging(fixed: Mapping[str, int], graph: Graph, target: Target, paging: Paging) -> dict[str, int]:
    """Takes the paged variables out of `fixed_bytes`, and adds what paging itself takes of a limit."""
    state = sum(nbytes for name, nbytes in paging.variables.items() if name.startswith("\0"))
    weights = sum(paging.variables.values()) - state
    outside = fixed[OUTSIDE]
    if limit := target.memory_limit:  # Between steps, weights are read through mapped pages.
        outside += 2 * FOLIO_BYTES + max(_paged_heap(graph) - limit.for_paging, 0)
    return {**fixed, WEIGHTS: fixed[WEIGHTS] - weights, STATE: fixed[STATE] - state, OUTSIDE: outside}


def after_paging(target: Target, paged: Graph) -> Target:
    """Has later steps leave room for a paged one, which stays compiled beside them."""
    if (limit := target.memory_limit) is None:
        return target
    return replace(target, memory_limit=limit._replace(for_paging=max(limit.for_paging, _paged_heap(paged))))


def _paged_heap(graph: Graph) -> int:
    return _BYTES_PER_PAGED_OPERATION * len(graph.operations)


def with_arena(fixed: Mapping[str, int], memory: MemoryPlan, replicas: int) -> dict[str, int]:
    """Completes `fixed_bytes` from the memory plan."""
    return {
        **fixed,
        PACKED: memory.shared_bytes,
        ACTIVATIONS: memory.replica_bytes * replicas - fixed[GRADIENTS],
    }
