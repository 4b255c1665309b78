"""Gives an artifact its memory, threads and kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from threading import Lock

import numpy as np

from onert_train.backends.contract import Kernel
from onert_train.backends.memory import REPLICA, SHARED, Memory, Variables, Workspace
from onert_train.compiler.artifact import Artifact
from onert_train.compiler.lowering.lowered_graph import LoweredGraph
from onert_train.compiler.lowering.sequences import OpSequence
from onert_train.compiler.observer import Compiled, Event, Observer
from onert_train.compiler.pipeline import collector_paused
from onert_train.compiler.target import Target
from onert_train.files.pages import MappedArray, evict_all_pages
from onert_train.files.scratch import require_disk
from onert_train.ir import Array, Graph, Phase, Stage, Storage, TensorType
from onert_train.ops.layout import Permute
from onert_train.runtime.executors.base import Job, Program


@collector_paused()
def bind(artifact: Artifact, variables: Variables, workspace: Workspace) -> Program:
    """Points the plan's regions at the constants and variables, and generates the kernels.

    The arena is borrowed from `workspace`, and the caller's arrays are bound, when the program runs.
    """
    graph, plan, target = artifact.lowered.graph, artifact.memory, artifact.target
    _show_compiled(artifact)
    memory = Memory(graph, plan.places, plan.region_count, variables)
    memory.resident_weights = target.resident_weights
    if (paging := artifact.paging).variables or paging.others:
        require_disk()
        memory.slots = {**(variables.slots if paging.variables else {}), **workspace.slots_for(paging.others)}
    for name, index in paging.constants.items():
        memory.slots[name] = MappedArray(np.asarray(graph.operands[index].data)), 0
    for index, region in plan.regions.items():
        operand = graph.operands[index]
        if operand.data is not None:
            memory.bind(region, operand.data)
        elif operand.storage is Storage.VARIABLE:
            assert TensorType.of(variables.host[operand.name]) == operand.type
            memory.bind(region, variables.host[operand.name])
    on_host = [operation for operation in graph.operations if not target.space_of(operation.backend)]
    names = {at: x.name for at, x in enumerate(graph.operands) if x.storage is Storage.VARIABLE}
    return Program(
        kind=artifact.kind,
        graph=graph,
        jobs=_generate_jobs(artifact.lowered, memory, target),
        memory=memory,
        workspace=workspace,
        shared_bytes=plan.shared_bytes,
        replica_bytes=plan.replica_bytes,
        replicas=artifact.choices.replicas,
        invocations_per_micro_batch=artifact.choices.invocations,
        model_inputs=artifact.model_inputs,
        host_reads=tuple({names[x] for each in on_host for x in each.inputs if x in names}),
        host_writes=tuple({names[x] for y in on_host for x in y.inputs[: y.op.overwrites] if x in names}),
        paged=tuple(paging.variables),
        observers=target.observers,
        stages_inputs=target.stages_inputs,
    )


def _generate_jobs(lowered: LoweredGraph, memory: Memory, target: Target) -> tuple[Job, ...]:
    """Generates each op sequence's kernel, and wraps it only in what the run needs."""
    graph, jobs = lowered.graph, []
    releaser = _Releaser(graph, lowered.sequences, memory)
    ranks = [0.0] * len(lowered.sequences) if target.executor == "linear" else _ranks(lowered)
    for sequence, rank in zip(lowered.sequences, ranks, strict=True):
        context = lowered.contexts[sequence.backend]
        running = [graph.operations[at] for at in sequence.positions if graph.operations[at].op.has_kernel]
        kernel = context.generate(graph, running, memory) if running else _nothing
        # An observer's clock, and another backend's worker, need the results and not a promise of them.
        if running and (target.is_watched or target.executor == "parallel"):
            kernel = _then(kernel, context.wait)
        if target.is_watched:
            kernel = _observed(kernel, graph, sequence, memory, target)
        if target.memory_limit and sequence.stage is Stage.SETUP:
            kernel = _then(kernel, lambda _: evict_all_pages())
        kernel = releaser.wrap(kernel, sequence)
        jobs.append(
            Job(sequence.stage, sequence.backend, kernel, sequence.runs_micro_batches, sequence.after, rank)
        )
    return tuple(jobs)


def _show_compiled(artifact: Artifact) -> None:
    lowered, plan, target = artifact.lowered, artifact.memory, artifact.target
    if not target.observers:
        return
    arenas = {SHARED: "shared", REPLICA: "lane"}
    compiled = Compiled(
        kind=artifact.kind,
        graph=lowered.graph,
        sequences=tuple(sequence.positions for sequence in lowered.sequences),
        offsets={
            x: (arenas[region], offset) for x, (region, offset) in plan.places.items() if region in arenas
        },
        shared_bytes=plan.shared_bytes,
        lane_bytes=plan.replica_bytes,
        lanes=lowered.team.lanes,
    )
    for observer in target.observers:
        observer.after_compile(compiled)


def _nothing(micro_batches: range) -> None:
    pass


def _then(kernel: Kernel, follow: Callable[[Kernel], None]) -> Kernel:
    def run(micro_batches: range) -> None:
        kernel(micro_batches)
        follow(kernel)

    return run


def _ranks(lowered: LoweredGraph) -> list[float]:
    """Returns the work on the longest path from each job to the end. Permutes come first: a backend waits."""
    graph, sequences = lowered.graph, lowered.sequences
    beyond, ranks = [0.0] * len(sequences), [0.0] * len(sequences)
    for index in reversed(range(len(sequences))):
        operations = [graph.operations[at] for at in sequences[index].positions]
        path = beyond[index] + sum(graph.work(operation) for operation in operations)
        for earlier in sequences[index].after:
            beyond[earlier] = max(beyond[earlier], path)
        ranks[index] = inf if isinstance(operations[0].op, Permute) else path
    return ranks


def _observed(kernel: Kernel, graph: Graph, sequence: OpSequence, memory: Memory, target: Target) -> Kernel:
    operations = [graph.operations[at] for at in sequence.positions]
    defined = [output for operation in operations for output in operation.outputs]
    inputs = [x for x in dict.fromkeys(x for each in operations for x in each.inputs) if x not in defined]
    outputs = [x for x in defined if x in graph.outputs or not set(graph.users[x]) <= set(sequence.positions)]
    spaces = target.spaces
    current = 0

    def value(operand: int) -> Array:
        tensor, space = memory.read(operand, current), spaces.get(graph.operands[operand].space)
        array: Array = tensor if space is None else space.download(tensor)
        return array

    event = Event(
        layer=operations[0].origin,
        phase=operations[0].phase.value,
        backend=sequence.backend,
        operations=tuple(operation.op.name for operation in operations),
        inputs=graph.types(inputs),
        outputs=graph.types(outputs),
        values=lambda: list(map(value, outputs)),
        results=tuple(at for at, operand in enumerate(outputs) if _is_layer_result(graph, operand)),
        multiply_adds=sum(
            each.op.multiply_adds(graph.types(each.inputs), graph.operands[each.outputs[0]].type)
            for each in operations
            if each.outputs
        ),
    )
    observers: list[Observer] = [observer for observer in target.observers if observer.watches_layers]

    def run(micro_batches: range) -> None:
        nonlocal current
        current = micro_batches.start
        for observer in observers:
            observer.before_layer(event)
        kernel(micro_batches)
        # Nested, so that the last observer's clock sees none of the others' work.
        for observer in reversed(observers):
            observer.after_layer(event)

    return run


def _is_layer_result(graph: Graph, operand: int) -> bool:
    """Tells a layer's result from all else that it makes, which its own forward operations read."""
    producer = graph.operations[graph.producer[operand]]
    role = producer.origin, Phase.FORWARD
    if (
        producer.origin.position < 0
        or producer.phase is not Phase.FORWARD
        or producer.stage is not Stage.BODY
    ):
        return False
    return all(
        (graph.operations[at].origin, graph.operations[at].phase) != role for at in graph.users[operand]
    )


class _Releaser:
    """Frees each tensor without a planned place after its last reader, in whatever order the jobs run."""

    def __init__(self, graph: Graph, sequences: Sequence[OpSequence], memory: Memory) -> None:
        self._graph, self._loose, self._lock = graph, memory.loose, Lock()
        # What a later stage reads is read again for the next micro-batch or step, and so stays until it is replaced.
        self._passing = {
            output
            for operation in graph.operations
            for output in operation.outputs
            if output not in memory.places
            and output not in graph.outputs
            and all(graph.operations[user].stage is operation.stage for user in graph.users[output])
        }
        self._readers = (
            Counter(x for each in sequences for x in self._touched(each)) if self._passing else Counter()
        )
        self._left: dict[int, int] = {}

    def _touched(self, sequence: OpSequence) -> set[int]:
        operations = [self._graph.operations[at] for at in sequence.positions]
        return self._passing.intersection(x for each in operations for x in (*each.inputs, *each.outputs))

    def wrap(self, kernel: Kernel, sequence: OpSequence) -> Kernel:
        touched = self._touched(sequence) if self._passing else set()
        made = {x: self._readers[x] for x in touched if self._graph.producer[x] in sequence.positions}

        def release(_: Kernel) -> None:
            with self._lock:
                self._left.update(made)
                for operand in touched:
                    self._left[operand] -= 1
                    if not self._left[operand]:
                        self._loose.pop(operand, None)

        return _then(kernel, release) if touched else kernel
