"""Derives a step's budget from a limit on the whole process: the limit, less what it holds and less reserves."""

from __future__ import annotations

import sys
from dataclasses import replace

from onert_train.compiler.target import MemoryLimit, Target
from onert_train.files.resident import give_back, keep_heap_small, resident_bytes
from onert_train.ir import Graph
from onert_train.ir.errors import BudgetError, OptionError
from onert_train.ir.types import ceil_div

MIB = 2**20
# Code that is loaded later, and the pieces in which data, checkpoints and exports are read and written.
_WORKING_BYTES = 8 * MIB
_BYTES_PER_THREAD = MIB // 4
# For each operation of the model: the compiled steps that train, score and guard it.
_BYTES_PER_OPERATION = 24 * 2**10
# What the process holds differs by this much between two runs.
_SPREAD = MIB
# Of stored weights, which a step reads once in each direction and so gains little by keeping.
_LEAST_RESIDENT_WEIGHTS = 8 * MIB


def refuse_jax() -> None:
    if "jax" in sys.modules:
        raise OptionError(
            "`memory_limit` cannot be kept with JAX loaded, since its memory is not ours to plan. Leave out "
            "the limit, or else optax, the xla backend and any import of jax"
        )


def measured(limit: MemoryLimit) -> MemoryLimit:
    """Notes what the process holds, unless that is known. All who share the result take turns in what is left."""
    if limit.held is not None:
        return limit
    keep_heap_small()
    give_back()
    return limit._replace(held=resident_bytes())


def within_limit(target: Target, graph: Graph) -> Target:
    """Gives a target the budget that its limit leaves to the steps of this model."""
    if target.memory_limit is None or target.memory_limit.reserved:
        return target
    refuse_jax()
    reserved = (
        _WORKING_BYTES + _BYTES_PER_THREAD * target.threads + _BYTES_PER_OPERATION * len(graph.operations)
    )
    limit = measured(target.memory_limit)._replace(reserved=reserved)
    budget = max(min(limit.left, target.memory_budget or limit.left), 1)
    if limit.peak > limit.nbytes:
        budget = 1  # The refusal then names a limit that also suits the step.
    return replace(target, memory_limit=limit, memory_budget=budget)


def over_limit(limit: MemoryLimit, step_bytes: int, parts: str) -> BudgetError:
    """Names the least limit that has room for a step of that size."""
    beside = limit.nbytes - limit.left
    least = ceil_div(max(beside + step_bytes, limit.peak) + _SPREAD, MIB)
    cause = (
        f"the process holds {(limit.held or 0) / MIB:.0f}MiB, {limit.reserved / MIB:.0f}MiB are reserved for "
        f"compiling, reading and writing, and the smallest step takes {step_bytes / MIB:.1f}MiB ({parts}). "
        "To need less, train fewer layers or use an optimizer with less state"
        if beside + step_bytes >= limit.peak
        else "opening the model and reading the data took that much"
    )
    return BudgetError(
        f"a memory limit of {limit.nbytes / MIB:.4g}MiB cannot be kept. The least that would do is "
        f"`memory_limit={least}MiB`: {cause}",
        least * MIB,
    )
