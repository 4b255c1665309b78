"""Compiles a graph, binds the artifact, and picks the executor that runs it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

from onert_train.backends.builtin.backend import BuiltinBackend
from onert_train.backends.builtin.services import Services
from onert_train.backends.memory import Variables, Workspace
from onert_train.compiler.artifact import Artifact, Plan
from onert_train.compiler.memory.footprint import after_paging
from onert_train.compiler.memory.limit import shapes_to_keep
from onert_train.compiler.memory.room import require_room
from onert_train.compiler.pipeline import Batch, compile
from onert_train.compiler.target import Target
from onert_train.compiler.training.objective import Objective
from onert_train.ir import Array, Graph
from onert_train.runtime.binding import bind
from onert_train.runtime.executors.base import Executor, LinearExecutor
from onert_train.runtime.executors.trainable import TrainableExecutor


def with_builtin(target: Target) -> Target:
    """Adds the `builtin` backend, which always comes last."""

    def compile_subgraph(graph: Graph) -> Callable[..., list[Array]]:
        # A subgraph runs inside one of its parent's jobs, so it has its own workspace and no observers.
        executor = ExecutorFactory(replace(target, executor="linear", observers=())).inference(graph)
        return executor.run_once

    builtin = BuiltinBackend(Services(target.spaces, compile_subgraph))
    return replace(target, backends={**target.backends, "builtin": builtin})


class ExecutorFactory:
    """Its executors share the variables and one workspace, so only one of them may run at a time."""

    def __init__(
        self, target: Target, variables: Variables | None = None, workspace: Workspace | None = None
    ) -> None:
        self._variables = variables or Variables({})
        self._workspace = workspace or Workspace(is_limited=target.memory_limit is not None)
        self._largest_step = 0
        sizes = {name: array.nbytes for name, array in self._variables.host.items()}
        state = sum(nbytes for name, nbytes in sizes.items() if name.startswith("\0"))
        self.target = with_builtin(
            replace(
                target,
                weight_bytes=sum(sizes.values()) - state,
                state_bytes=state,
                pageable=self._variables.pageable,
            )
        )

    def beside(self, **changes: Any) -> ExecutorFactory:
        """Returns a factory for another target, whose executors take turns with this one's."""
        return ExecutorFactory(replace(self.target, **changes), self._variables, self._workspace)

    def inference(self, graph: Graph, invocations: int = 1) -> Executor:
        """Makes an executor that is fastest when given so many invocations of `graph` at a time."""
        return self.create(self._compile(graph, None, Batch(invocations)))

    def trainable(self, graph: Graph, objective: Objective, batch: Batch) -> tuple[TrainableExecutor, Plan]:
        artifact = self._compile(graph, objective, batch)
        assert artifact.interface is not None
        return TrainableExecutor(self.create(artifact), artifact.interface), artifact.plan

    def make_room(self) -> None:
        """Under a limit, lends the arena's memory to other work until the next step."""
        if self.target.memory_limit is not None:
            self._workspace.vacate()

    def _compile(self, graph: Graph, objective: Objective | None, batch: Batch) -> Artifact:
        self.make_room()
        artifact = compile(graph, objective, self.target, batch)
        require_room(self.target, graph, artifact.peak_bytes)
        if artifact.choices.sets_up_late:  # As only paged steps do.
            self.target = after_paging(self.target, artifact.lowered.graph)
        self._largest_step = max(self._largest_step, artifact.peak_bytes)
        return artifact

    def shapes_kept(self, graph: Graph) -> float:
        """Counts the input shapes for which the compiled steps of such a graph may be kept."""
        limit = self.target.memory_limit
        return inf if limit is None else shapes_to_keep(limit, graph, self._largest_step)

    def create(self, artifact: Artifact) -> Executor:
        program = bind(artifact, self._variables, self._workspace)
        if artifact.target.executor == "parallel":
            from onert_train.runtime.executors.parallel import ParallelExecutor

            return ParallelExecutor(program)
        if artifact.target.executor == "linear":
            return LinearExecutor(program)
        from onert_train.runtime.executors.dataflow import DataflowExecutor

        return DataflowExecutor(program)
