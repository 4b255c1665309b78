"""Finds the fastest step that fits a memory budget, or the smallest budget that would do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from onert_train.compiler.drafts import ACTIVATIONS, BATCH, GRADIENTS, PACKED, Draft
from onert_train.compiler.lowering.reordering import prepare_in_body
from onert_train.compiler.memory.recompute import Recomputation
from onert_train.ir import Stage
from onert_train.ir.errors import BudgetError, OptionError

# Drafts the step with so many runs in a slice, so many lanes, and early updates or not. None if it cannot.
Drafter: TypeAlias = Callable[[int, int, bool], Draft | None]

MIB = 2**20
OPTIMIZER_IN_BACKWARD = "each weight is updated as soon as its gradient is complete"
# Writing in place can take the real plan this far below the peak of live bytes.
_WORTH_PLANNING = 0.9
# Recomputation seldom saves more than this share of the activations.
_MOST_SAVED = 0.8


def fit_budget(fastest: Draft, draft: Drafter, budget: int) -> Draft:
    _require_bounds(fastest)
    if fastest.peak_bytes <= budget:
        return fastest
    fitting: list[Draft] = []
    smallest = fastest
    for group in _groups(fastest, draft, budget):
        for start in group:
            # Recomputing only adds to a draft's cost.
            if not fitting or start.cost < min(each.cost for each in fitting):
                found = _recomputed(
                    start,
                    budget,
                    must_plan=start.invocations_per_micro_batch == start.runs
                    or start.lanes == start.invocations_per_micro_batch == 1,
                )
                if found is not None and found.peak_bytes <= budget:
                    fitting.append(found)
                elif found is not None and found.peak_bytes < smallest.peak_bytes:
                    smallest = found
        if fitting:
            return min(fitting, key=lambda each: each.cost)
    raise _refusal(smallest, budget)


def _groups(fastest: Draft, draft: Drafter, budget: int) -> Iterator[Iterator[Draft]]:
    """Drafts to start from. A later group is tried only if nothing in an earlier one fits."""
    sizes, lanes = fastest.bytes_by_kind, fastest.lanes
    gradients = sizes[GRADIENTS] // lanes
    per_run = max((sizes[ACTIVATIONS] + sizes[BATCH]) // (lanes * fastest.invocations_per_micro_batch), 1)
    spare = budget - (fastest.peak_bytes - sizes[GRADIENTS] - sizes[ACTIVATIONS] - sizes[BATCH])

    def micro_batches() -> Iterator[Draft]:
        for count in (each for each in range(lanes, 0, -1) if lanes % each == 0):
            room = (spare + sizes[PACKED]) // count - gradients
            if count > 1 and room < per_run * (1 - _MOST_SAVED):
                continue
            most = min(max((spare // count - gradients) // per_run, 1), fastest.invocations_per_micro_batch)
            # The fewest slices that fit, evened out; then the smallest, which is also the last resort.
            per_lane = -(-fastest.runs // count)
            for runs in dict.fromkeys((-(-per_lane // -(-per_lane // most)), 1)):
                is_fastest = (runs, count) == (fastest.invocations_per_micro_batch, lanes)
                if (start := fastest if is_fastest else draft(runs, count, False)) is not None:
                    yield from _with_and_without_prologue(start if is_fastest else _described(start, fastest))

    def early_updates() -> Iterator[Draft]:
        # These need the whole batch in one slice, which must cost less than the gradients that they save.
        is_promising = (fastest.runs - 1) * per_run * (1 - _MOST_SAVED) < gradients
        if is_promising and (start := draft(fastest.runs, 1, True)) is not None:
            yield from _with_and_without_prologue(replace(start, choices=(OPTIMIZER_IN_BACKWARD,)))

    yield micro_batches()
    yield early_updates()


def _described(start: Draft, fastest: Draft) -> Draft:
    choices = []
    if start.invocations_per_micro_batch < fastest.invocations_per_micro_batch:
        choices.append(f"smaller slices: {start.slices} in a batch, where {fastest.slices} would be fastest")
    if start.lanes < fastest.lanes:
        choices.append(
            f"{start.lanes} slice(s) at a time instead of {fastest.lanes}, with threads sharing operations"
        )
    return replace(start, choices=tuple(choices))


def _with_and_without_prologue(start: Draft) -> Iterator[Draft]:
    yield start
    graph = start.optimized.graph
    if any(operation.stage is Stage.PROLOGUE and operation.op.has_kernel for operation in graph.operations):
        yield start.changed(
            prepare_in_body(graph, start.optimizer_in_backward), "weights are packed just before each use"
        )


def _recomputed(start: Draft, budget: int, must_plan: bool) -> Draft | None:
    """`start` with the least recomputation that fits. If none does: with the most, provided that `must_plan`."""
    stages = (Stage.BODY, Stage.EPILOGUE, Stage.UPDATE) if start.optimizer_in_backward else (Stage.BODY,)
    search, fixed = Recomputation(start.optimized.graph, stages), sum(start.fixed_bytes.values())

    def draft(schedule: list[int]) -> Draft:
        repeats = len(schedule) - search.original_length
        choice = f"{repeats} operation(s) are computed again for the backward pass"
        return start.changed(search.graph(schedule), choice) if repeats else start

    lowest, share = None, _WORTH_PLANNING * (0.5 if start.narrows else 1)
    for peak in search.peaks():
        lowest = search.schedule
        if fixed + start.lanes * peak * share <= budget and (found := draft(lowest)).peak_bytes <= budget:
            return found
    return (start if lowest is None else draft(lowest)) if must_plan else None


def _require_bounds(draft: Draft) -> None:
    graph = draft.optimized.graph
    # `builtin` last, since it is usually there on another backend's account.
    for operation in sorted(graph.operations, key=lambda each: each.backend == "builtin"):
        backend = draft.options.backends[operation.backend]
        if operation.op.has_kernel and backend.allocated_bytes(graph, operation) is None:
            raise OptionError(
                f"a memory budget cannot be kept: {operation} runs on the backend {backend.name!r}, which does not "
                "say how much it allocates. Leave out the budget, or use only native and our own optimizers"
            )


def _refusal(smallest: Draft, budget: int) -> BudgetError:
    kinds = sorted(smallest.bytes_by_kind.items(), key=lambda item: -item[1])
    parts = ", ".join(
        f"{kind} {shown_size(nbytes)}" for kind, nbytes in kinds if nbytes * 100 >= smallest.peak_bytes
    )
    return BudgetError(
        f"no plan fits a memory budget of {shown_size(budget)}. The smallest budget that would do is "
        f"{shown_size(smallest.peak_bytes)}: {parts}. "
        "To need less, train fewer layers or use an optimizer with less state",
        smallest.peak_bytes,
    )


def shown_size(nbytes: int) -> str:
    """Rounded up, and written as `memory_budget` reads it."""
    unit, name = (MIB, "MiB") if nbytes >= MIB else (2**10, "KiB")
    return f"{-(-nbytes * 10 // unit) / 10:.1f}".removesuffix(".0") + name
