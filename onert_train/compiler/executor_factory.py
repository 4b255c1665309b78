"""The way from a graph to an executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onert_train.backends.builtin.backend import BuiltinBackend
from onert_train.backends.builtin.services import Services
from onert_train.backends.memory import LANE, SHARED, Memory, Variables, Workspace, aligned_bytes
from onert_train.compiler.jobs import generate_jobs, show_compiled
from onert_train.compiler.lowering import LoweredGraph, can_run_lanes, lower
from onert_train.compiler.memory.plan import MemoryPlan, plan_memory
from onert_train.compiler.memory.planners import PLANNERS
from onert_train.compiler.memory.races import verify_no_races
from onert_train.compiler.memory.verifier import verify_plan
from onert_train.compiler.options import Options
from onert_train.compiler.passes.outputs import separate_outputs
from onert_train.compiler.passes.simplify import simplify
from onert_train.compiler.placement import place
from onert_train.compiler.slicing import slicings
from onert_train.compiler.summary import Plan, summarise
from onert_train.compiler.trainable_graph import Objective, build_trainable_graph
from onert_train.executors.base import Executor
from onert_train.executors.dataflow import DataflowExecutor
from onert_train.executors.linear import LinearExecutor
from onert_train.executors.program import Program
from onert_train.executors.trainable import TrainableExecutor
from onert_train.ir import Array, Graph, Storage, TensorType


def with_builtin(options: Options) -> Options:
    """`options` with the `builtin` backend, which always comes last."""

    def compile_subgraph(graph: Graph) -> Callable[..., list[Array]]:
        # A subgraph runs inside one of its parent's jobs, so it has its own workspace and no observers.
        executor = ExecutorFactory(replace(options, executor="linear", observers=())).inference(graph)
        return executor.run_once

    spaces = {backend.space.name: backend.space for backend in options.backends.values() if backend.space}
    return replace(
        options, backends={**options.backends, "builtin": BuiltinBackend(Services(spaces, compile_subgraph))}
    )


class ExecutorFactory:
    """Its executors share the variables and one workspace, so only one of them may run at a time."""

    def __init__(self, options: Options, variables: Variables | None = None) -> None:
        self.options = with_builtin(options)
        self._variables = variables or Variables({})
        self._workspace = Workspace()

    def inference(self, graph: Graph, runs: int = 1) -> Executor:
        """An executor for `graph`, at its fastest when given `runs` runs at a time."""
        graph = self._prepared(graph)
        slicing = next(slicings(graph, runs, self.options))
        placed = place(separate_outputs(slicing.graph), self.options)
        team = slicing.team if can_run_lanes(placed, self.options) else slicing.team.with_one_lane()
        lowered = lower(placed, self.options, team)
        return self._executor("inference", lowered, self._plan(lowered), slicing.runs, len(graph.inputs))

    def trainable(
        self, graph: Graph, objective: Objective, samples_per_run: int, batch_size: int
    ) -> tuple[TrainableExecutor, Plan]:
        runs, measured = -(-batch_size // samples_per_run), [each.measured for each in objective.statistics]
        for slicing in slicings(self._prepared(graph, measured), runs, self.options):
            trainable = build_trainable_graph(slicing.graph, objective, slicing.runs * samples_per_run)
            placed = place(trainable.graph, self.options)
            if slicing.team.lanes == 1 or can_run_lanes(placed, self.options):
                break
        self.options.show("trainable", trainable.graph)
        lowered = lower(placed, self.options, slicing.team)
        memory = self._plan(lowered)
        executor = self._executor(objective.kind, lowered, memory, slicing.runs, len(graph.inputs))
        slice_size, slices = trainable.interface.samples_per_slice, executor.slice_count(runs)
        plan = summarise(placed, lowered, memory, objective.weights, slice_size, slices)
        return TrainableExecutor(executor, trainable.interface), plan

    def _prepared(self, graph: Graph, also_needed: Sequence[int] = ()) -> Graph:
        wider = replace(self.options.show("model", graph), outputs=(*graph.outputs, *also_needed))
        return replace(simplify(wider), outputs=graph.outputs)

    def _plan(self, lowered: LoweredGraph) -> MemoryPlan:
        # In any order but the linear one, memory may be reused only where dependencies order its users.
        unordered = () if self.options.executor == "linear" else lowered.sequences
        plan = plan_memory(lowered.graph, PLANNERS[self.options.planner], unordered)
        verify_plan(lowered.graph, plan.places, {SHARED: plan.shared_bytes, LANE: plan.lane_bytes})
        verify_no_races(lowered.graph, plan.places, unordered)
        return plan

    def _executor(
        self, kind: str, lowered: LoweredGraph, plan: MemoryPlan, runs_per_slice: int, model_inputs: int
    ) -> Executor:
        show_compiled(kind, lowered, plan, self.options)
        graph = lowered.graph
        memory = Memory(graph, plan.places, plan.region_count, self._variables)
        memory.bind(SHARED, aligned_bytes(plan.shared_bytes))
        for index, region in plan.regions.items():
            operand = graph.operands[index]
            if operand.data is not None:
                memory.bind(region, operand.data)
            elif operand.storage is Storage.VARIABLE:
                assert TensorType.of(self._variables.host[operand.name]) == operand.type
                memory.bind(region, self._variables.host[operand.name])
        on_host = [
            operation for operation in graph.operations if not self.options.space_of(operation.backend)
        ]

        def variables(operands: set[int]) -> tuple[str, ...]:
            return tuple(
                graph.operands[x].name for x in operands if graph.operands[x].storage is Storage.VARIABLE
            )

        program = Program(
            kind=kind,
            graph=graph,
            jobs=generate_jobs(lowered, memory, self.options),
            memory=memory,
            workspace=self._workspace,
            lane_bytes=plan.lane_bytes,
            lanes=lowered.team.lanes,
            runs_per_slice=runs_per_slice,
            model_inputs=model_inputs,
            host_reads=variables({x for operation in on_host for x in operation.inputs}),
            host_writes=variables({x for each in on_host for x in each.inputs[: each.op.overwrites]}),
            observers=self.options.observers,
        )
        if self.options.executor == "parallel":
            from onert_train.executors.parallel import ParallelExecutor

            return ParallelExecutor(program)
        return LinearExecutor(program) if self.options.executor == "linear" else DataflowExecutor(program)
