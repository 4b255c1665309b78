"""The lowered graph, and the backends' part in making it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onert_train.backends.contract import BackendContext, PartialGraph, Team
from onert_train.compiler.lowering.order import linearize
from onert_train.compiler.lowering.sequences import OpSequence
from onert_train.compiler.target import Target
from onert_train.ir import Graph, Operand, Phase, TensorType


@dataclass(frozen=True)
class LoweredGraph:
    graph: Graph
    sequences: tuple[OpSequence, ...]
    contexts: Mapping[str, BackendContext]
    team: Team
    is_linear: bool  # The sequences run in their order, and not whenever their inputs are ready.

    @property
    def unordered(self) -> tuple[OpSequence, ...]:
        """Returns the sequences that may share memory only where dependencies order them."""
        return () if self.is_linear else self.sequences


def optimize(graph: Graph, contexts: Mapping[str, BackendContext], target: Target) -> Graph:
    """Lets each backend fuse its operations and pack their weights."""
    watched: Iterable[int] = _layer_results(graph) if target.shows_values else ()
    if "fuse" in target.skipped:
        watched = graph.producer  # Kernels rely on the packing, so that is still done.
    for name, context in contexts.items():
        part = PartialGraph(graph, name, watched)
        context.optimize(part)
        graph = linearize(part.finish().pruned())
    return graph


def _layer_results(graph: Graph) -> set[int]:
    """Returns what each layer gives to other layers: its results, and the gradients of its inputs."""
    return {
        output
        for operation in graph.operations
        for output in operation.outputs
        for user in map(graph.operations.__getitem__, graph.users[output])
        if user.origin != operation.origin
        and (operation.phase is Phase.FORWARD or operation.phase is user.phase is Phase.BACKWARD)
    }


def add_scratch(graph: Graph, contexts: Mapping[str, BackendContext]) -> Graph:
    """Gives each kernel's working memory an operand, so that the planner sees it."""
    operands, operations = list(graph.operands), []
    for operation in graph.operations:
        nbytes = operation.op.has_kernel and contexts[operation.backend].scratch_bytes(graph, operation)
        if nbytes:
            operands.append(Operand(TensorType(np.dtype(np.uint8), (nbytes,)), name="scratch"))
            operation = operation._replace(scratch=len(operands) - 1)
        operations.append(operation)
    return replace(graph, operands=tuple(operands), operations=tuple(operations))
