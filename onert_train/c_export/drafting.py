"""Plans steps for a device that keeps constants in read-only memory and its caller's data outside the arena."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onert_train.backends.contract import Team
from onert_train.backends.memory import Memory, Place, Variables, aligned_zeros
from onert_train.backends.native.backend import NativeBackend, NativeContext
from onert_train.backends.native.library import Isa
from onert_train.compiler.drafts import BATCH, Draft
from onert_train.compiler.lowering.lowered_graph import OptimizedGraph
from onert_train.compiler.lowering.micro_batches import Slicing, sliced
from onert_train.compiler.lowering.placement import place, refuse
from onert_train.compiler.memory.planners import Planner, squeeze
from onert_train.compiler.options import Options
from onert_train.compiler.training.interface import StepInterface
from onert_train.ir import Array, Graph, Operation, Stage, Storage
from onert_train.runtime.executor_factory import ExecutorFactory


class _Native(NativeBackend):
    def __init__(self, isa: Isa) -> None:
        self._isa = isa

    def context(self, team: Team) -> NativeContext:
        return NativeContext(team, self._isa)


@dataclass(frozen=True)
class DeviceDraft(Draft):
    """What set-up would compute, such as packed frozen weights, is a constant without values until `constants`."""

    with_setup: OptimizedGraph | None = None
    state_bytes: int = 0  # All of the arena that comes before its plan.

    @property
    def planner(self) -> Planner:
        return squeeze

    @cached_property
    def fixed_bytes(self) -> Mapping[str, int]:
        usual = super().fixed_bytes
        rest = self.state_bytes - usual["trainable weights"]
        return {**usual, "frozen weights": 0, BATCH: 0, "optimizer state": rest}

    def constants(self) -> dict[int, Array]:
        """The values of all the constants, by operand."""
        assert self.with_setup is not None
        graph, contexts, _ = self.with_setup
        arrays = {at: x.data for at, x in enumerate(self.lowered.graph.operands) if x.data is not None}
        arrays |= {
            at: np.asarray(x.data, order="C") for at, x in enumerate(graph.operands) if x.data is not None
        }
        setup = [each for each in graph.operations if each.stage is Stage.SETUP]
        for each in setup:
            for x in (*each.outputs, *([] if each.scratch is None else [each.scratch])):
                dtype, shape = graph.operands[x].type
                arrays[x] = (
                    arrays[each.inputs[0]].reshape(shape) if each.op.is_view else aligned_zeros(shape, dtype)
                )
        if running := [each for each in setup if each.op.has_kernel]:
            memory = Memory(
                graph, {x: Place(at, 0) for at, x in enumerate(arrays)}, len(arrays), self.variables
            )
            for region, array in enumerate(arrays.values()):
                memory.bind(region, array)
            contexts["native"].generate(graph, running, memory)(range(1))
        return arrays


class DeviceFactory(ExecutorFactory):
    """Only its drafts are of use."""

    def __init__(
        self, isa: Isa, threads: int, budget: object, variables: Variables, state_bytes: int
    ) -> None:
        # With `reference` behind it, what has no native kernel is placed, and can then be named.
        backends = [_Native(isa._replace(has_small_stack=True)), "reference"]
        super().__init__(Options.parse(backends, threads=threads, memory_budget=budget), variables)  # type: ignore[arg-type]
        self._state_bytes = state_bytes

    def _choose(self, graph: Graph, runs: int, draft: Callable[[Slicing, bool], Draft | None]) -> Draft:
        def unpadded(slicing: Slicing, optimizer_in_backward: bool) -> Draft | None:
            # The slices are the caller's own array, which has no room for padding.
            largest = min(slicing.runs, runs // slicing.team.lanes)
            size = max(size for size in range(1, largest + 1) if runs % size == 0)
            return draft(
                slicing if size == slicing.runs else sliced(graph, size, slicing.team), optimizer_in_backward
            )

        return super()._choose(graph, runs, unpadded)

    def _draft(
        self, graph: Graph, slicing: Slicing, runs: int, interface: StepInterface | None = None
    ) -> Draft | None:
        foreign = [
            x for x in place(graph, self.options).operations if x.op.has_kernel and x.backend != "native"
        ]
        refuse(((each.origin, self._obstacle(graph, each)) for each in foreign), "exported as C")
        if (draft := super()._draft(graph, slicing, runs, interface)) is None:
            return None
        optimized = draft.optimized._replace(graph=_without_setup(draft.optimized.graph))
        fields = {**vars(draft), "optimized": optimized}
        return DeviceDraft(**fields, with_setup=draft.optimized, state_bytes=self._state_bytes)

    def _obstacle(self, graph: Graph, operation: Operation) -> str:
        refusal = self.options.backends["native"].refusal(operation.op, graph.types(operation.inputs))
        return f"it needs {operation.op.name}, and the native backend {refusal or 'needs fixed shapes'}"


def _without_setup(graph: Graph) -> Graph:
    operands = list(graph.operands)
    for x in (x for each in graph.operations if each.stage is Stage.SETUP for x in each.outputs):
        dtype, shape = operands[x].type
        operands[x] = operands[x]._replace(
            storage=Storage.CONSTANT, data=np.broadcast_to(np.zeros((), dtype), shape)
        )
    later = tuple(each for each in graph.operations if each.stage is not Stage.SETUP)
    return replace(graph, operands=tuple(operands), operations=later)
