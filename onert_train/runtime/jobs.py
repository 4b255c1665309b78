"""Generates each op sequence's kernel, and wraps it in what the run needs and in nothing else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from threading import Lock

from onert_train.backends.contract import Kernel
from onert_train.backends.memory import REPLICA, SHARED, Memory
from onert_train.compiler.lowering.lowered_graph import LoweredGraph
from onert_train.compiler.lowering.sequences import OpSequence
from onert_train.compiler.memory.plan import MemoryPlan
from onert_train.compiler.options import Options
from onert_train.ir import Array, Graph, Phase, Stage
from onert_train.ops.layout import Permute
from onert_train.runtime.executors.observer import Compiled, Event, Observer
from onert_train.runtime.executors.program import Job


def generate_jobs(lowered: LoweredGraph, memory: Memory, options: Options) -> tuple[Job, ...]:
    graph, jobs = lowered.graph, []
    releaser = _Releaser(graph, lowered.sequences, memory)
    ranks = [0.0] * len(lowered.sequences) if options.executor == "linear" else _ranks(lowered)
    for sequence, rank in zip(lowered.sequences, ranks, strict=True):
        context = lowered.contexts[sequence.backend]
        running = [graph.operations[at] for at in sequence.positions if graph.operations[at].op.has_kernel]
        kernel = context.generate(graph, running, memory) if running else _nothing
        # An observer's clock, and another backend's worker, need the results and not a promise of them.
        if running and (options.is_watched or options.executor == "parallel"):
            kernel = _then(kernel, context.wait)
        if options.is_watched:
            kernel = _observed(kernel, graph, sequence, memory, options)
        kernel = releaser.wrap(kernel, sequence)
        jobs.append(
            Job(sequence.stage, sequence.backend, kernel, sequence.runs_micro_batches, sequence.after, rank)
        )
    return tuple(jobs)


def show_compiled(kind: str, lowered: LoweredGraph, plan: MemoryPlan, options: Options) -> None:
    if not options.observers:
        return
    arenas = {SHARED: "shared", REPLICA: "lane"}
    compiled = Compiled(
        kind=kind,
        graph=lowered.graph,
        sequences=tuple(sequence.positions for sequence in lowered.sequences),
        offsets={
            x: (arenas[region], offset) for x, (region, offset) in plan.places.items() if region in arenas
        },
        shared_bytes=plan.shared_bytes,
        lane_bytes=plan.lane_bytes,
        lanes=lowered.team.lanes,
    )
    for observer in options.observers:
        observer.after_compile(compiled)


def _nothing(slices: range) -> None:
    pass


def _then(kernel: Kernel, follow: Callable[[Kernel], None]) -> Kernel:
    def run(slices: range) -> None:
        kernel(slices)
        follow(kernel)

    return run


def _ranks(lowered: LoweredGraph) -> list[float]:
    """The work on the longest path from each job to the end. Permutes come first: another backend is waiting."""
    graph, sequences = lowered.graph, lowered.sequences
    beyond, ranks = [0.0] * len(sequences), [0.0] * len(sequences)
    for index in reversed(range(len(sequences))):
        operations = [graph.operations[at] for at in sequences[index].positions]
        path = beyond[index] + sum(graph.work(operation) for operation in operations)
        for earlier in sequences[index].after:
            beyond[earlier] = max(beyond[earlier], path)
        ranks[index] = inf if isinstance(operations[0].op, Permute) else path
    return ranks


def _observed(kernel: Kernel, graph: Graph, sequence: OpSequence, memory: Memory, options: Options) -> Kernel:
    operations = [graph.operations[at] for at in sequence.positions]
    defined = [output for operation in operations for output in operation.outputs]
    inputs = [x for x in dict.fromkeys(x for each in operations for x in each.inputs) if x not in defined]
    outputs = [x for x in defined if x in graph.outputs or not set(graph.users[x]) <= set(sequence.positions)]
    spaces = {backend.space.name: backend.space for backend in options.backends.values() if backend.space}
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
    observers: list[Observer] = [observer for observer in options.observers if observer.watches_layers]

    def run(slices: range) -> None:
        nonlocal current
        current = slices.start
        for observer in observers:
            observer.before_layer(event)
        kernel(slices)
        # Nested, so that the last observer's clock sees none of the others' work.
        for observer in reversed(observers):
            observer.after_layer(event)

    return run


def _is_layer_result(graph: Graph, operand: int) -> bool:
    """A layer's forward operations read all else that they make, copies of its inputs included."""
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
        # What a later stage reads is read again for the next slice or step, and so stays until it is replaced.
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
