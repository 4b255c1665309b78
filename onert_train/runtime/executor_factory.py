"""The way from a graph to an executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from onert_train.backends.builtin.backend import BuiltinBackend
from onert_train.backends.builtin.services import Services
from onert_train.backends.contract import Team
from onert_train.backends.memory import Memory, Variables, Workspace
from onert_train.compiler.drafts import Draft
from onert_train.compiler.lowering.lowered_graph import can_run_replicas, optimize
from onert_train.compiler.lowering.micro_batches import Slicing, sliced, slicings
from onert_train.compiler.lowering.placement import place
from onert_train.compiler.lowering.reordering import update_early
from onert_train.compiler.lowering.stages import linearize
from onert_train.compiler.memory.budget import fit_budget
from onert_train.compiler.memory.half_precision import narrowing_choices, roundable
from onert_train.compiler.options import Options
from onert_train.compiler.passes.outputs import separate_outputs
from onert_train.compiler.passes.simplify import simplify
from onert_train.compiler.summary import Plan, backends_by_layer
from onert_train.compiler.training.interface import StepInterface
from onert_train.compiler.training.trainable_graph import Objective, build_trainable_graph
from onert_train.ir import Array, Graph, Storage, TensorType
from onert_train.runtime.executors.base import Executor
from onert_train.runtime.executors.dataflow import DataflowExecutor
from onert_train.runtime.executors.linear import LinearExecutor
from onert_train.runtime.executors.program import Program
from onert_train.runtime.executors.trainable import TrainableExecutor
from onert_train.runtime.jobs import generate_jobs, show_compiled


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

    def beside(self, **options: Any) -> ExecutorFactory:
        """One with other options, whose executors take turns with this one's."""
        other = ExecutorFactory(replace(self.options, **options), self._variables)
        other._workspace = self._workspace
        return other

    def inference(self, graph: Graph, runs: int = 1) -> Executor:
        """An executor for `graph`, at its fastest when given `runs` runs at a time."""
        return self._executor("inference", self.draft_inference(graph, runs), len(graph.inputs))

    def draft_inference(self, graph: Graph, runs: int = 1) -> Draft:
        def draft(slicing: Slicing, optimizer_in_backward: bool) -> Draft | None:
            return (
                None if optimizer_in_backward else self._draft(separate_outputs(slicing.graph), slicing, runs)
            )

        return self._choose(self._prepared(graph), runs, draft)

    def trainable(
        self, graph: Graph, objective: Objective, model_batch_size: int, batch_size: int
    ) -> tuple[TrainableExecutor, Plan]:
        chosen = self.draft_step(graph, objective, model_batch_size, batch_size)
        assert chosen.interface is not None
        slice_size, backends = chosen.interface.micro_batch_size, backends_by_layer(chosen.placed)
        choices = (*narrowing_choices(chosen.lowered.graph, objective.saved_activations), *chosen.choices)
        plan = Plan(chosen.bytes_by_kind, slice_size, chosen.lanes, backends, choices)
        executor = self._executor(objective.kind, chosen, len(graph.inputs))
        return TrainableExecutor(executor, chosen.interface), plan

    def draft_step(self, graph: Graph, objective: Objective, model_batch_size: int, batch_size: int) -> Draft:
        runs, update = -(-batch_size // model_batch_size), objective.update

        def draft(slicing: Slicing, optimizer_in_backward: bool) -> Draft | None:
            if optimizer_in_backward and (update is None or update.accumulates or update.is_all_or_nothing):
                return None
            samples = slicing.runs * model_batch_size
            step = build_trainable_graph(
                slicing.graph, replace(objective, optimizer_in_backward=optimizer_in_backward), samples
            )
            found = self._draft(self.options.show("trainable", step.graph), slicing, runs, step.interface)
            return found and replace(found, narrows=roundable(found.placed, objective.saved_activations))

        return self._choose(self._prepared(graph, [x.measured for x in objective.statistics]), runs, draft)

    def _choose(self, graph: Graph, runs: int, draft: Callable[[Slicing, bool], Draft | None]) -> Draft:
        fastest = next(filter(None, (draft(each, False) for each in slicings(graph, runs, self.options))))
        if self.options.memory_budget is None:
            return fastest

        def other(invocations_per_micro_batch: int, lanes: int, optimizer_in_backward: bool) -> Draft | None:
            slicing = sliced(graph, invocations_per_micro_batch, Team(self.options.threads, lanes))
            return (
                draft(slicing, optimizer_in_backward) if slicing.runs == invocations_per_micro_batch else None
            )

        return fit_budget(fastest, other, self.options.memory_budget)

    def _draft(
        self, graph: Graph, slicing: Slicing, runs: int, interface: StepInterface | None = None
    ) -> Draft | None:
        placed = place(graph, self.options)
        if slicing.team.lanes > 1 and not can_run_replicas(placed, self.options):
            return None
        if interface is not None and interface.is_one_micro_batch:
            placed = update_early(linearize(placed))
        optimized = optimize(placed, self.options, slicing.team)
        return Draft(placed, optimized, self.options, self._variables, slicing.runs, runs, interface)

    def _prepared(self, graph: Graph, also_needed: Sequence[int] = ()) -> Graph:
        wider = replace(self.options.show("model", graph), outputs=(*graph.outputs, *also_needed))
        return replace(simplify(wider), outputs=graph.outputs)

    def _executor(self, kind: str, draft: Draft, model_inputs: int) -> Executor:
        lowered, plan = draft.lowered, draft.memory
        draft.verify()
        self.options.show("lowered", lowered.graph)
        show_compiled(kind, lowered, plan, self.options)
        graph = lowered.graph
        memory = Memory(graph, plan.places, plan.region_count, self._variables)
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
            shared_bytes=plan.shared_bytes,
            lane_bytes=plan.lane_bytes,
            lanes=lowered.team.lanes,
            invocations_per_micro_batch=draft.invocations_per_micro_batch,
            model_inputs=model_inputs,
            host_reads=variables({x for operation in on_host for x in operation.inputs}),
            host_writes=variables({x for each in on_host for x in each.inputs[: each.op.overwrites]}),
            observers=self.options.observers,
            stages_inputs=self.options.memory_budget is not None,
        )
        if self.options.executor == "parallel":
            from onert_train.runtime.executors.parallel import ParallelExecutor

            return ParallelExecutor(program)
        return LinearExecutor(program) if self.options.executor == "linear" else DataflowExecutor(program)
