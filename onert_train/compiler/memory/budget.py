"""Finds the fastest step that fits a memory budget, or the smallest budget that would do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple, TypeAlias

from onert_train.compiler.artifact import Artifact, Candidate
from onert_train.compiler.costs import READ_COST, WRITE_COST, cost, stage_weights
from onert_train.compiler.lowering.micro_batches import Choices
from onert_train.compiler.memory.footprint import ACTIVATIONS, BATCH, FROZEN, GRADIENTS, PACKED
from onert_train.compiler.memory.limit import MIB, over_limit
from onert_train.compiler.target import Target
from onert_train.ir import Stage
from onert_train.ir.errors import BudgetError, UnboundedError
from onert_train.ir.types import ceil_div

# The pipeline's stages: from choices to a candidate, and from that and a recomputation schedule to an artifact.
Lower: TypeAlias = Callable[[Choices], Candidate | None]
PlanMemory: TypeAlias = Callable[[Candidate, Sequence[int]], Artifact]
PageMemory: TypeAlias = Callable[[Candidate, Sequence[int], int], Artifact]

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


def fit_budget(
    first: Candidate, lower: Lower, plan: PlanMemory, page: PageMemory, target: Target
) -> Artifact:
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
    pages = target.pages and target.executor == "linear"
    must_page = pages and target.weight_bytes + target.state_bytes > budget and bool(target.pageable)
    # The optimizer moves into the backward pass only if nothing else fits, and then only paging is left.
    for group in () if must_page else _choices_to_try(fastest, invocations, budget):
        for start in filter(None, map(lower, group)):
            search.try_schedules(start)
            packs = any(x.stage is Stage.PROLOGUE and x.op.has_kernel for x in start.graph.operations)
            if packs and (late := lower(start.choices._replace(packs_late=True))):
                search.try_schedules(late)
        if search.cheapest is not None:
            return search.cheapest
    for start in filter(None, map(lower, _choices_to_page(fastest, invocations, budget) if pages else ())):
        search.try_paging(start, page)
    if search.cheapest is None:
        raise _over_budget(search.smallest, budget)
    return search.cheapest


def _choices_to_page(fastest: _Summary, invocations: int, budget: int) -> list[Choices]:
    """Lists the optimizer in backward, which writes no gradients, then ever smaller micro-batches."""
    sizes, at_once = fastest.bytes_by_kind, fastest.choices.invocations * fastest.choices.replicas
    fitting = budget * at_once // max(2 * (sizes[ACTIVATIONS] + sizes[BATCH]), 1)  # In half of the budget.
    even = ceil_div(invocations, ceil_div(invocations, max(fitting, 1)))
    choices = Choices(invocations, optimizer_in_backward=True), *map(Choices, dict.fromkeys((even, 1)))
    return [each._replace(packs_late=True, sets_up_late=True) for each in choices]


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
        base, weights = self._cost(start)
        if base >= self._least_cost:
            return
        from onert_train.compiler.memory.recompute import Recomputation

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

    def try_paging(self, start: Candidate, page: PageMemory) -> None:
        """Weighs recomputation against writing, and then pages no more than it must."""
        from onert_train.compiler.memory.recompute import Recomputation

        base, weights = self._cost(start)
        search = Recomputation(start.graph, start.choices.scheduled_stages, start.contexts)
        variables = sum(self._fastest.target.pageable.values())
        fixed = sum(start.fixed_bytes.values()) - start.fixed_bytes[FROZEN]  # Those are only read.
        least, best = self._least_cost, None
        for peak in search.peaks():
            if (price := base + search.added_cost * weights[Stage.BODY]) >= least:
                break
            excess = max(fixed + peak - self._budget, 0)
            # Variables are written once a step, and all else for each micro-batch.
            written = excess + max(excess - variables, 0) * (start.micro_batches - 1)
            if price + WRITE_COST * written < least:
                least, best = price + WRITE_COST * written, (search.schedule, price)
        if best and len(best[0]) > search.original_length:
            self._page(start, page, best[0], len(best[0]) - search.original_length, best[1])
        if self.cheapest is None or (best and len(best[0]) == search.original_length):
            self._page(start, page, (), 0, base)

    def _page(
        self, start: Candidate, page: PageMemory, schedule: Sequence[int], repeats: int, price: float
    ) -> None:
        # Gaps in the arena take the real plan above the goal.
        lowered_by = 0
        while (artifact := page(start, schedule, self._budget - lowered_by)).peak_bytes > self._budget:
            if artifact.paging.is_least:
                # An error must name a size that does not depend on the budget, as the schedule does.
                if not repeats and (start.choices.invocations == 1 or start.choices.optimizer_in_backward):
                    self._pass_over(artifact)
                return
            lowered_by += max(artifact.peak_bytes - self._budget, lowered_by // 2, self._budget // 100, 1)
            del artifact
        price += WRITE_COST * artifact.paging.written_bytes + READ_COST * artifact.paging.read_bytes
        if price < self._least_cost:
            self._keep(artifact, repeats, price)

    def _cost(self, start: Candidate) -> tuple[float, Mapping[Stage, float]]:
        """Returns a candidate's cost without recomputation, and the weight of each stage in that."""
        weights = stage_weights(start.micro_batches, start.choices.replicas, self._fastest.target.threads)
        return sum(cost(start.graph, each) * weights[each.stage] for each in start.graph.operations), weights

    def _try(self, start: Candidate, schedule: Sequence[int], original_length: int, price: float) -> bool:
        repeats = len(schedule) - original_length
        artifact = self._plan(start, schedule if repeats else ())
        if artifact.peak_bytes > self._budget:
            self._pass_over(artifact)
            return False
        self._keep(artifact, repeats, price)
        return True

    def _pass_over(self, artifact: Artifact) -> None:
        self.smallest = min(self.smallest, _Summary.of(artifact), key=lambda each: each.peak_bytes)

    def _keep(self, artifact: Artifact, repeats: int, price: float) -> None:
        savings = (*artifact.savings, *_savings(artifact, self._fastest, repeats))
        self.cheapest, self._least_cost = replace(artifact, savings=savings), price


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
    paging = chosen.paging
    if frozen := sum(chosen.lowered.graph.operands[x].type.nbytes for x in paging.constants.values()):
        yield f"{shown_size(frozen)} of frozen weights are read from the model's file for each use"
    if paged := sum(paging.variables.values()) + sum(paging.others.values()):
        yield (
            f"{shown_size(paged)} wait in a scratch file: each step writes up to "
            f"{shown_size(paging.written_bytes)} to the disk, which wears flash"
        )


def _require_bounds(candidate: Candidate, target: Target) -> None:
    graph, bound = candidate.graph, "limit" if target.memory_limit else "budget"
    # `builtin` last, since it is usually there on another backend's account.
    for operation in sorted(graph.operations, key=lambda each: each.backend == "builtin"):
        backend = target.backends[operation.backend]
        if operation.op.has_kernel and backend.allocated_bytes(graph, operation) is None:
            raise UnboundedError(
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
