"""A draft is a step compiled as far as its memory plan, with nothing allocated yet."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from onert_train.backends.memory import REPLICA, SHARED, Variables
from onert_train.compiler.costs import cost
from onert_train.compiler.lowering.lowered_graph import LoweredGraph, OptimizedGraph, finish
from onert_train.compiler.lowering.sequences import OpSequence
from onert_train.compiler.memory.half_precision import narrow_waiting
from onert_train.compiler.memory.plan import MemoryPlan, plan_memory
from onert_train.compiler.memory.planners import PLANNERS, Planner
from onert_train.compiler.memory.races import verify_no_races
from onert_train.compiler.memory.verifier import verify_plan
from onert_train.compiler.options import Options
from onert_train.compiler.training.interface import StepInterface
from onert_train.files.pages import mapping_of
from onert_train.ir import Graph, Op, Stage, Storage, TensorType
from onert_train.ops.narrow import Narrow

ACTIVATIONS, BATCH, GRADIENTS, PACKED = "activations and scratch", "batch", "gradients", "packed weights"
# Threads that share each operation wait for each other; lanes do not.
_SHARING_COST = 1.15
# Samples are gathered from the caller's array, and may then be converted or padded.
_STAGING_COPIES = 2


@dataclass(frozen=True)
class Draft:
    placed: Graph
    optimized: OptimizedGraph
    options: Options
    variables: Variables
    invocations_per_micro_batch: int
    runs: int  # In a whole batch.
    interface: StepInterface | None = None  # None for inference.
    choices: tuple[str, ...] = ()
    narrows: Mapping[int, Narrow] = field(default_factory=dict)  # The activations that may wait in 16 bits.

    def changed(self, graph: Graph, choice: str) -> Draft:
        return replace(self, optimized=self.optimized._replace(graph=graph), choices=(*self.choices, choice))

    @property
    def lanes(self) -> int:
        return self.optimized.team.lanes

    @property
    def optimizer_in_backward(self) -> bool:
        return self.interface is not None and self.interface.is_one_micro_batch

    @property
    def slices(self) -> int:
        return max(-(-self.runs // self.invocations_per_micro_batch), self.lanes)

    @cached_property
    def lowered(self) -> LoweredGraph:
        return finish(self.optimized, self.options) if self._narrowed is None else self._narrowed.lowered

    @cached_property
    def _narrowed(self) -> Draft | None:
        """This draft with its waiting activations in 16 bits, provided that the arena then is smaller."""
        if not self.narrows:
            return None

        def can_run(backend: str, op: Op, x: TensorType) -> bool:
            return self.options.backends[backend].refusal(op, (x,)) is None

        graph = narrow_waiting(self.optimized.graph, self.narrows, can_run)
        exact = replace(self, narrows={})
        narrowed = replace(exact, optimized=self.optimized._replace(graph=graph))
        return narrowed if narrowed.memory.lane_bytes < exact.memory.lane_bytes else None

    @property
    def unordered(self) -> tuple[OpSequence, ...]:
        """In any order but the linear one, memory may be reused only where dependencies order its users."""
        return () if self.options.executor == "linear" else self.lowered.sequences

    @cached_property
    def memory(self) -> MemoryPlan:
        if self._narrowed is not None:
            return self._narrowed.memory
        return plan_memory(self.lowered.graph, self.planner, self.unordered)

    @property
    def planner(self) -> Planner:
        return PLANNERS[self.options.planner]

    def verify(self) -> None:
        graph, plan = self.lowered.graph, self.memory
        verify_plan(graph, plan.places, {SHARED: plan.shared_bytes, REPLICA: plan.lane_bytes})
        verify_no_races(graph, plan.places, self.unordered)

    @property
    def peak_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())

    @cached_property
    def bytes_by_kind(self) -> Mapping[str, int]:
        fixed = self.fixed_bytes
        arena = {
            PACKED: self.memory.shared_bytes,
            ACTIVATIONS: self.memory.lane_bytes * self.lanes - fixed[GRADIENTS],
        }
        return {**fixed, **arena}

    @cached_property
    def fixed_bytes(self) -> Mapping[str, int]:
        """All that can be counted without a memory plan."""
        graph = self.optimized.graph
        by_storage = dict.fromkeys(Storage, 0)
        for index, operand in enumerate(graph.operands):
            stages = {graph.operations[at].stage for at in graph.users[index]}
            # The file's pages are given back once set-up has packed what they hold.
            is_let_go = (
                stages == {Stage.SETUP} and operand.data is not None and mapping_of(operand.data) is not None
            )
            if stages and operand.is_planned and not is_let_go:
                by_storage[operand.storage] += operand.type.nbytes
        made_early = (
            x
            for each in graph.operations
            if each.stage < Stage.BODY and each.op.has_kernel
            for x in each.outputs
        )
        packed = set(made_early).intersection(
            graph.viewed(x) for each in graph.operations if each.stage >= Stage.BODY for x in each.inputs
        )
        state = sum(array.nbytes for name, array in self.variables.host.items() if name.startswith("\0"))
        staged = self.slices if self.options.memory_budget is None else self.lanes * _STAGING_COPIES
        return {
            "trainable weights": sum(array.nbytes for array in self.variables.host.values()) - state,
            "frozen weights": by_storage[Storage.CONSTANT],
            PACKED: sum(graph.operands[x].type.nbytes for x in packed if graph.operands[x].is_planned),
            "optimizer state": state,
            GRADIENTS: by_storage[Storage.ACCUMULATOR] * self.lanes,
            ACTIVATIONS: 0,
            "outside the arena": self._outside_arena(),
            BATCH: by_storage[Storage.INPUT] * staged,
        }

    def _outside_arena(self) -> int:
        graph, backends = self.optimized.graph, self.options.backends
        running = (each for each in graph.operations if each.op.has_kernel)
        return max((backends[each.backend].allocated_bytes(graph, each) or 0 for each in running), default=0)

    @cached_property
    def cost(self) -> float:
        """An estimate of the step's time, good only for comparing drafts."""
        graph, team = self.optimized.graph, self.optimized.team
        repeats = {
            Stage.SETUP: 0,
            Stage.BODY: -(-self.slices // team.lanes) * team.lanes,
            Stage.EPILOGUE: team.lanes,
        }
        total = sum(cost(graph, each) * repeats.get(each.stage, 1) for each in graph.operations)
        return total * (_SHARING_COST if team.lanes < team.threads else 1)
