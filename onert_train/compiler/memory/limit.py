"""Derives a step's budget from a limit on the whole process: the limit, less what it holds and less reserves."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from math import inf

from onert_train.backends.memory import STREAMED_BYTES
from onert_train.compiler.target import MemoryLimit, Target
from onert_train.files.resident import (
    evict_finished_code,
    give_back,
    keep_heap_small,
    limit_refused,
    present_limit,
    resident_bytes,
)
from onert_train.ir import FLOAT32, FLOAT64, Graph, Storage
from onert_train.ir.errors import LimitError, UnboundedError
from onert_train.ir.types import round_up
from onert_train.ops.batching import model_batch_size

MIB = 2**20
# Code that is loaded later, and the pieces in which data, checkpoints and exports are read and written.
_WORKING_BYTES = 9 * MIB // 2
# A sample is read, augmented and hashed beside those that the plan counts.
_SAMPLE_COPIES = 5
_ROUNDING_COPIES, _QUANTIZING_COPIES = 4, 8  # A paged weight is mapped beside its copies.
_ARRAY_COPIES = 2  # Of the one that is being encoded or decoded, beside a whole message.
_for_messages = ContextVar("bytes for messages", default=0)
_held_in_first_round: list[int] = []
_LEFT_BY_ROUNDS = 12 * MIB  # At most. Any more is the caller's.
_COPIES_TO_FIT, _COPIES_TO_MERGE = 16, 4  # Of a layer's kernel.
USUAL_READING_BYTES = 6 * MIB  # What the readers' code and a small table leave behind.
_COPIES_FOR_C, _COPIES_TO_CHECK = 6, 12
_VALUES_AT_A_TIME, _OUTPUT_COPIES, _BYTES_PER_CELL = 2**17, 4, 100
_FOLIO_BYTES = 2 * MIB  # Reading a piece of a large file may map this much more.
_BYTES_PER_THREAD = MIB // 4
BYTES_PER_SAMPLE = 88  # Its place in the order, and the digests by which a checkpoint knows it.
_FOR_REPORT, _FOR_OBSERVERS = 7 * MIB, 2 * MIB  # Their code, and the samples that a report draws.
# For each operation of the model: its compiled steps, and the holes that the search for them leaves in the heap.
_BYTES_PER_OPERATION = 11 * 2**10
_FOR_OTHER_SHAPES = 3 * MIB
_DRIFT, _STEADY_BYTES = MIB, 4 * MIB


def refuse_jax() -> None:
    if "jax" in sys.modules:
        raise UnboundedError(
            "`memory_limit` cannot be kept with JAX loaded, since its memory is not ours to plan. Leave out "
            "the limit, or else optax, the xla backend and any import of jax"
        )


def measured(limit: MemoryLimit) -> MemoryLimit:
    """Notes what the process holds, unless that is known. All who share the result take turns in what is left."""
    import numpy.random  # noqa: F401 (shuffling loads it, and OpenSSL with it, most of which can then go)

    keep_heap_small()
    give_back()
    evict_finished_code()
    return limit._replace(held=limit.held or _held())


def _held() -> int:
    """Leaves out the code and heap that a node's earlier rounds have left, since each round's reserve has them."""
    held = resident_bytes()
    if not _for_messages.get():
        return held
    _held_in_first_round[:] = _held_in_first_round or [held]
    return max(min(held, *_held_in_first_round), held - _LEFT_BY_ROUNDS)


def held_later(samples: int, has_report: bool, is_observed: bool) -> int:
    """Counts what a job comes to hold beside its steps, after it is measured."""
    return BYTES_PER_SAMPLE * samples + _FOR_REPORT * has_report + _FOR_OBSERVERS * is_observed


def steadied(limit: MemoryLimit, resumed: MemoryLimit | None) -> MemoryLimit:
    """Keeps the drift in what the process holds from changing the plan, and with it the order of sums."""
    held = limit.held or 0
    if resumed and resumed.nbytes == limit.nbytes and held - _DRIFT <= (resumed.held or 0) <= 2 * held:
        return limit._replace(held=resumed.held)
    return limit._replace(held=round_up(held, _STEADY_BYTES)) if limit.is_devices else limit


def likely_peak(target: Target, graph: Graph, held: int, step_bytes: int) -> int:
    """Estimates a job's peak, from what the process holds before its trainer is made."""
    beside = _WORKING_BYTES + _compiled_bytes(graph)
    if target.memory_limit is not None:
        return min(held + beside + step_bytes, target.memory_limit.nbytes)
    weights = (x for x in graph.operands if x.data is not None or x.storage is Storage.VARIABLE)
    # The best epoch's weights are kept, and the guard opens the export.
    return held + beside + step_bytes + target.weight_bytes + sum(x.type.nbytes for x in weights)


def within_limit(target: Target, graph: Graph) -> Target:
    """Gives a target the budget that its limit leaves to the steps of this model."""
    if target.memory_limit is None or target.memory_limit.reserved:
        return target
    refuse_jax()
    sample = sum(x.nbytes for x in graph.types(graph.inputs) if not x.is_dynamic) // model_batch_size(graph)
    reserved = _WORKING_BYTES + _BYTES_PER_THREAD * target.threads + _SAMPLE_COPIES * sample
    reserved += _compiled_bytes(graph) + min(_compiled_bytes(graph), _FOR_OTHER_SHAPES)
    reserved += min(sum(x.data.nbytes for x in graph.operands if x.data is not None), 2 * _FOLIO_BYTES)
    return _reserving(target, measured(target.memory_limit), reserved + _for_messages.get())


@contextmanager
def room_for_messages(array_bytes: Sequence[int]) -> Iterator[None]:
    """Has trainers that are made within the block leave room to decode, encode and send arrays of these sizes."""
    token = _for_messages.set(sum(array_bytes) + _ARRAY_COPIES * max(array_bytes, default=0))
    try:
        yield
    finally:
        _for_messages.reset(token)


def _compiled_bytes(graph: Graph) -> int:
    return _BYTES_PER_OPERATION * len(graph.operations)


def shapes_to_keep(limit: MemoryLimit, graph: Graph, largest_step: int) -> int:
    """Counts the input shapes whose compiled steps may stay, in what the largest step leaves unused."""
    return 1 + max(limit.left - largest_step, 0) // max(_compiled_bytes(graph), 1)


def with_rounding(target: Target, weight_bytes: Sequence[int]) -> Target:
    """Also reserves what it takes to find quantized weights' scales between steps, and to export their integers."""
    if (limit := target.memory_limit) is None:
        return target
    if largest := max(weight_bytes, default=0):
        # An export holds a byte for each float, and quantizes a weight at a time.
        nbytes = sum(weight_bytes) // 4 + _QUANTIZING_COPIES * largest + min(largest, 2 * _FOLIO_BYTES)
        limit = with_work(limit, nbytes, "quantizing the trained weights takes that much")
    return _reserving(target, limit, _ROUNDING_COPIES * largest)


def with_work(limit: MemoryLimit, nbytes: int, cause: str) -> MemoryLimit:
    """Notes work that takes so much while no step holds memory. A limit without room for it is refused."""
    peak = (limit.held or 0) + _WORKING_BYTES + nbytes
    return limit._replace(peak=peak, peak_cause=cause) if peak > limit.peak else limit


def with_head_fit(limit: MemoryLimit, graph: Graph, kernel_bytes: int) -> MemoryLimit:
    nbytes = _compiled_bytes(graph) + _COPIES_TO_FIT * kernel_bytes
    return with_work(limit, nbytes, "fitting the new head takes that much")


def with_merging(limit: MemoryLimit, graph: Graph, kernel_values: int) -> MemoryLimit:
    """Notes that an export merges adapters into one kernel at a time."""
    is_quantized = any(x.quantization and x.data is not None for x in graph.operands)
    nbytes = (_COPIES_TO_MERGE + is_quantized * _QUANTIZING_COPIES) * FLOAT32.itemsize * kernel_values
    nbytes += _compiled_bytes(graph) + min(nbytes, 2 * _FOLIO_BYTES)
    return with_work(limit, nbytes, "merging the adapters into the export takes that much")


def values_at_a_time(most: int) -> int:
    """Bounds the values of a batch that is held whole, beside the step that reads or writes it."""
    return most if present_limit() == inf else min(most, _VALUES_AT_A_TIME)


def with_outputs(limit: MemoryLimit, values: int, are_spelt: bool) -> MemoryLimit:
    """Counts as held a sample's outputs of so many values, and their text if they `are_spelt`."""
    nbytes = values * (_OUTPUT_COPIES * FLOAT32.itemsize + are_spelt * _BYTES_PER_CELL)
    return limit._replace(held=(limit.held or 0) + nbytes)


def c_export_bytes(graph: Graph, trained: Collection[int]) -> int:
    """Bounds what a C export takes. It holds the constants and the state whole, as arrays and as text."""
    sizes = (
        x.type.size * (3 if at in trained else 1) for at, x in enumerate(graph.operands) if x.data is not None
    )
    return _COPIES_FOR_C * FLOAT32.itemsize * sum(sizes) + 3 * _compiled_bytes(graph)


def gradient_check_bytes(graph: Graph) -> int:
    """Bounds what finite differences take. They run in NumPy, on float64 copies of every tensor."""
    values = sum(x.type.size for x in graph.operands if not x.type.is_dynamic)
    return _COPIES_TO_CHECK * FLOAT64.itemsize * values + 3 * _compiled_bytes(graph)


def _reserving(target: Target, limit: MemoryLimit, nbytes: int) -> Target:
    limit = limit._replace(reserved=limit.reserved + nbytes)
    budget = max(min(limit.left, target.memory_budget or limit.left), 1)
    # A budget that the user gave promises a step in memory.
    target = replace(target, pages=target.pages or budget >= limit.left)
    if limit.peak > limit.nbytes:
        budget = 1  # The refusal then names a limit that also suits the step.
    # Each pass reads all the stored weights in turn, so keeping a part of them would gain little.
    return replace(target, memory_limit=limit, memory_budget=budget, resident_weights=STREAMED_BYTES)


def over_limit(limit: MemoryLimit, step_bytes: int, parts: str) -> LimitError:
    """Names the least limit that has room for a step of that size."""
    beside = limit.nbytes - limit.left
    cause = (
        f"the process holds {(limit.held or 0) / MIB:.0f}MiB, {limit.reserved / MIB:.0f}MiB are reserved for "
        f"compiling, reading and writing, and the smallest step takes {step_bytes / MIB:.1f}MiB ({parts}). "
        "To need less, freeze the largest weights or use smaller inputs"
        if beside + step_bytes >= limit.peak
        else limit.peak_cause or "opening the model and reading the data took that much"
    )
    return limit_refused(limit.nbytes, max(beside + step_bytes, limit.peak), cause)
