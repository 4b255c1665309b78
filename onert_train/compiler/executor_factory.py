"""The way from a graph to an executor."""

from __future__ import annotations

from collections.abc import Mapping

from onert_train.backends.memory import LANE, SHARED, Memory, Workspace, aligned_bytes
from onert_train.compiler.lowering import LoweredGraph, can_run_lanes, lower
from onert_train.compiler.memory.plan import MemoryPlan, plan_memory
from onert_train.compiler.memory.planners import weighted_interval_colouring
from onert_train.compiler.memory.verifier import verify_plan
from onert_train.compiler.options import Options
from onert_train.compiler.passes.constants import fold_constants
from onert_train.compiler.passes.outputs import separate_outputs
from onert_train.compiler.placement import place
from onert_train.compiler.slicing import slicings
from onert_train.compiler.summary import Plan, summarise
from onert_train.compiler.trainable_graph import Objective, build_trainable_graph
from onert_train.executors.linear import LinearExecutor
from onert_train.executors.program import Job, Program
from onert_train.executors.trainable import TrainableExecutor
from onert_train.ir import Array, Graph, Storage


class ExecutorFactory:
    """Its executors share the variables and one workspace, so only one of them may run at a time."""

    def __init__(self, options: Options, variables: Mapping[str, Array] | None = None) -> None:
        self.options = options
        self._variables = variables or {}
        self._workspace = Workspace()

    def inference(self, graph: Graph, runs: int = 1) -> LinearExecutor:
        """An executor for `graph`, at its fastest when given `runs` runs at a time."""
        graph = fold_constants(graph)
        slicing = next(slicings(graph, runs, self.options))
        placed = place(separate_outputs(slicing.graph), self.options)
        team = slicing.team if can_run_lanes(placed, self.options) else slicing.team.with_one_lane()
        lowered = lower(placed, self.options, team)
        return LinearExecutor(self._program(lowered, self._plan(lowered), slicing.runs))

    def trainable(
        self, graph: Graph, objective: Objective, samples_per_run: int, batch_size: int
    ) -> tuple[TrainableExecutor, Plan]:
        runs = -(-batch_size // samples_per_run)
        for slicing in slicings(fold_constants(graph), runs, self.options):
            trainable = build_trainable_graph(slicing.graph, objective, slicing.runs * samples_per_run)
            placed = place(trainable.graph, self.options)
            if slicing.team.lanes == 1 or can_run_lanes(placed, self.options):
                break
        lowered = lower(placed, self.options, slicing.team)
        memory = self._plan(lowered)
        executor = LinearExecutor(self._program(lowered, memory, slicing.runs))
        slice_size, slices = trainable.interface.samples_per_slice, executor.slice_count(runs)
        plan = summarise(placed, lowered, memory, objective.weights, slice_size, slices)
        return TrainableExecutor(executor, trainable.interface), plan

    def _plan(self, lowered: LoweredGraph) -> MemoryPlan:
        plan = plan_memory(lowered.graph, weighted_interval_colouring)
        verify_plan(lowered.graph, plan.places, {SHARED: plan.shared_bytes, LANE: plan.lane_bytes})
        return plan

    def _program(self, lowered: LoweredGraph, plan: MemoryPlan, runs_per_slice: int) -> Program:
        graph = lowered.graph
        memory = Memory(graph, plan.places, plan.region_count)
        memory.bind(SHARED, aligned_bytes(plan.shared_bytes))
        for index, region in plan.regions.items():
            operand = graph.operands[index]
            if operand.data is not None:
                memory.bind(region, operand.data)
            elif operand.storage is Storage.VARIABLE:
                memory.bind(region, self._variables[operand.name])
        jobs = tuple(
            Job(
                each.stage,
                lowered.contexts[each.backend].generate(graph, each.operations, memory),
                each.runs_slices,
            )
            for each in lowered.sequences
        )
        return Program(
            graph, jobs, memory, self._workspace, plan.lane_bytes, lowered.team.lanes, runs_per_slice
        )
