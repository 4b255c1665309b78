"""Turns a placed graph into op sequences in linear order, each optimized by its backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from onert_train.backends.contract import BackendContext, PartialGraph, Team
from onert_train.compiler.options import Options
from onert_train.compiler.passes.stages import linearize
from onert_train.ir import Graph, Operand, Operation, Stage, TensorType, verify


@dataclass(frozen=True)
class OpSequence:
    """Consecutive operations of one backend, which become one kernel."""

    backend: str
    operations: tuple[Operation, ...]
    runs_slices: bool = False  # It holds the whole body, and loops over the slices itself.

    @property
    def stage(self) -> Stage:
        return Stage.BODY if self.runs_slices else self.operations[0].stage


@dataclass(frozen=True)
class LoweredGraph:
    graph: Graph
    sequences: tuple[OpSequence, ...]
    contexts: Mapping[str, BackendContext]
    team: Team


def lower(placed: Graph, options: Options, team: Team) -> LoweredGraph:
    used = {operation.backend for operation in placed.operations}
    contexts = {name: backend.context(team) for name, backend in options.backends.items() if name in used}
    graph = linearize(placed)
    for name, context in contexts.items():
        part = PartialGraph(graph, name)
        context.optimize(part)
        graph = linearize(part.finish().pruned())
    graph = _add_scratch(graph, contexts)
    verify(graph)
    return LoweredGraph(graph, _sequences(graph, options), contexts, team)


def can_run_lanes(placed: Graph, options: Options) -> bool:
    """Whether one backend can be handed the whole body, and the sums over its lanes."""
    names = {
        operation.backend
        for operation in linearize(placed).operations
        if not operation.op.is_view
        and (operation.stage is Stage.BODY or (operation.stage is Stage.EPILOGUE and operation.op.overwrites))
    }
    return len(names) == 1 and options.backends[names.pop()].runs_slices


def _add_scratch(graph: Graph, contexts: Mapping[str, BackendContext]) -> Graph:
    operands, operations = list(graph.operands), []
    for operation in graph.operations:
        nbytes = 0 if operation.op.is_view else contexts[operation.backend].scratch_bytes(graph, operation)
        if nbytes:
            operands.append(Operand(TensorType(np.dtype(np.uint8), (nbytes,)), name="scratch"))
            operation = operation._replace(scratch=len(operands) - 1)
        operations.append(operation)
    return replace(graph, operands=tuple(operands), operations=tuple(operations))


def _sequences(graph: Graph, options: Options) -> tuple[OpSequence, ...]:
    running = [operation for operation in graph.operations if not operation.op.is_view]
    body_length = sum(operation.stage is Stage.BODY for operation in running)
    sequences = []
    for (backend, _), group in groupby(running, lambda each: (each.backend, each.stage is Stage.SETUP)):
        run = tuple(group)
        holds_body = 0 < body_length == sum(operation.stage is Stage.BODY for operation in run)
        if holds_body and options.backends[backend].runs_slices:
            sequences.append(OpSequence(backend, run, runs_slices=True))
        else:
            sequences += [
                OpSequence(backend, tuple(part)) for _, part in groupby(run, lambda each: each.stage)
            ]
    return tuple(sequences)
