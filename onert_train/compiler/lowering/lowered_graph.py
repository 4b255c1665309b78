"""Turns a placed graph into op sequences in linear order, each optimized by its backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onert_train.backends.contract import BackendContext, PartialGraph, Team
from onert_train.compiler.lowering.in_place import write_in_place
from onert_train.compiler.lowering.permutes import insert_permutes
from onert_train.compiler.lowering.placement import place
from onert_train.compiler.lowering.sequences import OpSequence, find_sequences
from onert_train.compiler.lowering.stages import linearize
from onert_train.compiler.lowering.subtensors import join_in_place
from onert_train.compiler.options import Options
from onert_train.compiler.passes.transposes import put_channels_first
from onert_train.ir import Graph, Operand, Phase, Stage, TensorType, verify


@dataclass(frozen=True)
class LoweredGraph:
    graph: Graph
    sequences: tuple[OpSequence, ...]
    contexts: Mapping[str, BackendContext]
    team: Team


class OptimizedGraph(NamedTuple):
    """Every kernel and its scratch is known, and the order may still change."""

    graph: Graph
    contexts: Mapping[str, BackendContext]
    team: Team


def lower(placed: Graph, options: Options, team: Team) -> LoweredGraph:
    return finish(optimize(placed, options, team), options)


def optimize(placed: Graph, options: Options, team: Team) -> OptimizedGraph:
    graph = options.show("placed", linearize(placed))
    used = {operation.backend for operation in graph.operations}
    if channels_first := {name for name in used if options.backends[name].channels_first}:
        graph = options.show("layouts", linearize(place(put_channels_first(graph, channels_first), options)))
    if any(map(options.space_of, used)):
        graph = options.show("permutes", linearize(insert_permutes(graph, options.space_of)))
    used = {operation.backend for operation in graph.operations}
    contexts = {name: backend.context(team) for name, backend in options.backends.items() if name in used}
    watched = _layer_results(graph) if any(observer.needs_values for observer in options.observers) else ()
    for name, context in contexts.items():
        part = PartialGraph(graph, name, watched)
        context.optimize(part)
        graph = linearize(part.finish().pruned())
    return OptimizedGraph(_add_scratch(graph, contexts), contexts, team)


def finish(optimized: OptimizedGraph, options: Options) -> LoweredGraph:
    graph, contexts, team = optimized
    graph = join_in_place(graph)
    if options.executor == "linear":
        graph = write_in_place(graph, contexts)
    verify(graph)
    return LoweredGraph(graph, find_sequences(graph, options), contexts, team)


def can_run_replicas(placed: Graph, options: Options) -> bool:
    """Whether one backend can be handed the whole body, and the sums over its lanes."""
    names = {
        operation.backend
        for operation in linearize(placed).operations
        if operation.op.has_kernel
        and (operation.stage is Stage.BODY or (operation.stage is Stage.EPILOGUE and operation.op.overwrites))
    }
    return options.allows_whole_steps and len(names) == 1 and options.backends[names.pop()].runs_micro_batches


def _layer_results(graph: Graph) -> set[int]:
    """What each layer's forward operations give to other layers."""
    return {
        output
        for operation in graph.operations
        if operation.phase is Phase.FORWARD
        for output in operation.outputs
        if any(graph.operations[user].origin != operation.origin for user in graph.users[output])
    }


def _add_scratch(graph: Graph, contexts: Mapping[str, BackendContext]) -> Graph:
    operands, operations = list(graph.operands), []
    for operation in graph.operations:
        nbytes = operation.op.has_kernel and contexts[operation.backend].scratch_bytes(graph, operation)
        if nbytes:
            operands.append(Operand(TensorType(np.dtype(np.uint8), (nbytes,)), name="scratch"))
            operation = operation._replace(scratch=len(operands) - 1)
        operations.append(operation)
    return replace(graph, operands=tuple(operands), operations=tuple(operations))
