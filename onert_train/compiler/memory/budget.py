"""Finds the fastest step that fits a memory budget, or the smallest budget that would do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple, TypeAlias

from onert_train.compiler.artifact import Artifact, Candidate
from onert_train.compiler.costs import cost, stage_weights
from onert_train.compiler.lowering.micro_batches import Choices
from onert_train.compiler.memory.footprint import ACTIVATIONS, BATCH, GRADIENTS, PACKED
from onert_train.compiler.memory.limit import MIB, over_limit
from onert_train.compiler.memory.recompute import Recomputation
from onert_train.compiler.target import Target
from onert_train.ir import Stage
from onert_train.ir.errors import BudgetError, OptionError
from onert_train.ir.types import ceil_div

# The pipeline's stages: from choices to a candidate, and from that and a recomputation schedule to an artifact.
Lower: TypeAlias = Callable[[Choices], Candidate | None]
PlanMemory: TypeAlias = Callable[[Candidate, Sequence[int]], Artifact]

OPTIMIZER_IN_BACKWARD = "each weight is updated as soon as its gradient is complete"
# Writing in place can take the real plan this far below the peak of live bytes.
_WORTH_PLANNING = 0.9
# Recomputation seldom saves more than this share of the activations.
_MOST_SAVED = 0.8


class _Summary(NamedTuple):
    """What a search remembers of a plan that it passes over. The whole would take megabytes."""

    target: Target
    choices: Choices
    micro_batches: int
    bytes_by_kind: Mapping[str, int]
    peak_bytes: int

    @staticmethod
    def of(x: Artifact) -> _Summary:
        return _Summary(x.target, x.choices, x.micro_batches, x.bytes_by_kind, x.peak_bytes)


def fit_budget(first: Candidate, lower: Lower, plan: PlanMemory, target: Target) -> Artifact:
    """Returns the plan of `first` if that fits, and otherwise the cheapest one that does."""
    artifact = plan(first, ())
    if (budget := target.memory_budget) is None:
        return artifact
    _require_bounds(first, target)
    if artifact.peak_bytes <= budget:
        return artifact
    fastest, invocations = _Summary.of(artifact), first.invocations
    del artifact, first
    search = _Search(fastest, plan, budget)
    # The optimizer moves into the backward pass only if nothing else fits.
    for group in _choices_to_try(fastest, invocations, budget):
        for start in filter(None, map(lower, group)):
            search.try_schedules(start)
            packs = any(x.stage is Stage.PROLOGUE and x.op.has_kernel for x in start.graph.operations)
            if packs and (late := lower(start.choices._replace(packs_late=True))):
                search.try_schedules(late)
        if search.cheapest is not None:
            return search.cheapest
    raise _over_budget(search.smallest, budget)


def _choices_to_try(fastest: _Summary, invocations: int, budget: int) -> list[list[Choices]]:
    sizes, (largest, most_replicas, *_) = fastest.bytes_by_kind, fastest.choices
    gradients = sizes[GRADIENTS] // most_replicas
    per_invocation = max((sizes[ACTIVATIONS] + sizes[BATCH]) // (most_replicas * largest), 1)
    spare = budget - (fastest.peak_bytes - sizes[GRADIENTS] - sizes[ACTIVATIONS] - sizes[BATCH])
    smaller = []
    for replicas in (each for each in range(most_replicas, 0, -1) if most_replicas % each == 0):
        room = (spare + sizes[PACKED]) // replicas - gradients
        if replicas == 1 or room >= per_invocation * (1 - _MOST_SAVED):
            most = min(max((spare // replicas - gradients) // per_invocation, 1), largest)
            # The fewest micro-batches that fit, evened out; then the smallest, which is also the last resort.
            share = ceil_div(invocations, replicas)
            smaller += [
                Choices(size, replicas) for size in dict.fromkeys((ceil_div(share, ceil_div(share, most)), 1))
            ]
    # The whole batch is then one micro-batch, which must cost less than the gradients that it saves.
    is_promising = (invocations - 1) * per_invocation * (1 - _MOST_SAVED) < gradients
    return [smaller, [Choices(invocations, optimizer_in_backward=True)] if is_promising else []]


class _Search:
    """Keeps the cheapest plan that fits, and the smallest one in case none does."""

    def __init__(self, fastest: _Summary, plan: PlanMemory, budget: int) -> None:
        self._fastest, self._plan, self._budget = fastest, plan, budget
        self._least_cost = inf
        self.cheapest: Artifact | None = None
        self.smallest = fastest

    def try_schedules(self, start: Candidate) -> None:
        """Finds the least recomputation with which a candidate fits."""
        graph, choices = start.graph, start.choices
        weights = stage_weights(start.micro_batches, choices.replicas, self._fastest.target.threads)
        base = sum(cost(graph, each) * weights[each.stage] for each in graph.operations)
        if base >= self._least_cost:
            return
        search, fixed = (
            Recomputation(graph, choices.scheduled_stages, start.contexts),
            sum(start.fixed_bytes.values()),
        )
        lowest, share = None, _WORTH_PLANNING * (0.5 if start.roundable else 1)
        for peak in search.peaks():
            lowest = search.schedule
            price = base + search.added_cost * weights[Stage.BODY]
            if price >= self._least_cost:
                return
            if fixed + choices.replicas * peak * share <= self._budget:
                lowest = None
                if self._try(start, search.schedule, search.original_length, price):
                    return
        # An error must name the smallest budget, which one of these two extremes needs.
        is_extreme = choices.invocations == start.invocations or choices.invocations == choices.replicas == 1
        if is_extreme and (lowest is not None or not search.schedule):
            self._try(start, lowest or [], search.original_length, price if lowest else base)

    def _try(self, start: Candidate, schedule: Sequence[int], original_length: int, price: float) -> bool:
        repeats = len(schedule) - original_length
        artifact = self._plan(start, schedule if repeats else ())
        if artifact.peak_bytes > self._budget:
            self.smallest = min(self.smallest, _Summary.of(artifact), key=lambda each: each.peak_bytes)
            return False
        savings = (*artifact.savings, *_savings(artifact, self._fastest, repeats))
        self.cheapest, self._least_cost = replace(artifact, savings=savings), price
        return True


def _savings(chosen: Artifact, fastest: _Summary, repeats: int) -> Iterator[str]:
    own, best = chosen.choices, fastest.choices
    if own.optimizer_in_backward:
        yield OPTIMIZER_IN_BACKWARD
    else:
        if own.invocations < best.invocations:
            yield (
                f"smaller micro-batches: {chosen.micro_batches} in a batch, "
                f"where {fastest.micro_batches} would be fastest"
            )
        if own.replicas < best.replicas:
            yield f"{own.replicas} replica(s) instead of {best.replicas}, with threads sharing operations"
    if own.packs_late:
        yield "weights are packed just before each use"
    if repeats:
        yield f"{repeats} operation(s) are computed again for the backward pass"


def _require_bounds(candidate: Candidate, target: Target) -> None:
    graph, bound = candidate.graph, "limit" if target.memory_limit else "budget"
    # `builtin` last, since it is usually there on another backend's account.
    for operation in sorted(graph.operations, key=lambda each: each.backend == "builtin"):
        backend = target.backends[operation.backend]
        if operation.op.has_kernel and backend.allocated_bytes(graph, operation) is None:
            raise OptionError(
                f"a memory {bound} cannot be kept: {operation} runs on the backend {backend.name!r}, which does not "
                f"say how much it allocates. Leave out the {bound}, or use only native and our own optimizers"
            )


def _over_budget(smallest: _Summary, budget: int) -> BudgetError:
    kinds = sorted(smallest.bytes_by_kind.items(), key=lambda item: -item[1])
    parts = ", ".join(
        f"{kind} {shown_size(nbytes)}" for kind, nbytes in kinds if nbytes * 100 >= smallest.peak_bytes
    )
    limit = smallest.target.memory_limit
    if limit is not None and (limit.left < smallest.peak_bytes or limit.peak > limit.nbytes):
        return over_limit(limit, smallest.peak_bytes, parts)
    return BudgetError(
        f"no plan fits a memory budget of {shown_size(budget)}. The smallest budget that would do is "
        f"{shown_size(smallest.peak_bytes)}: {parts}. "
        "To need less, train fewer layers or use an optimizer with less state",
        smallest.peak_bytes,
    )


def shown_size(nbytes: int) -> str:
    """Writes a size as `memory_budget` reads it, rounded up."""
    unit, name = (MIB, "MiB") if nbytes >= MIB else (2**10, "KiB")
    return f"{ceil_div(nbytes * 10, unit) / 10:.1f}".removesuffix(".0") + name
