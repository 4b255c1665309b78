"""A bound program, what all its executors share, and the Linear executor."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onert_train.backends.contract import Kernel
from onert_train.backends.memory import Memory, Workspace
from onert_train.compiler.observer import Observer
from onert_train.files.pages import evict_pages
from onert_train.ir import Array, Graph, Stage
from onert_train.ir.limits import out_of_memory
from onert_train.ir.types import ceil_div

_ONCE = range(1)


class Job(NamedTuple):
    """The kernel of one op sequence."""

    stage: Stage
    backend: str
    kernel: Kernel
    runs_micro_batches: bool = False  # It is the whole body, and is called once for all micro-batches.
    after: frozenset[int] = frozenset()  # The jobs of its stage that must end first, by position.
    rank: float = 0.0  # Of the jobs that are ready, the highest goes first.


@dataclass(frozen=True)
class Program:
    kind: str  # What observers are told that a run is.
    graph: Graph
    jobs: tuple[Job, ...]  # In linear order.
    memory: Memory
    workspace: Workspace  # Holds the arena.
    shared_bytes: int
    replica_bytes: int
    replicas: int
    invocations_per_micro_batch: int  # Of the model at the file's own batch size.
    model_inputs: int  # How many of the graph's inputs are the model's.
    host_reads: tuple[str, ...]  # The variables that kernels read in host memory,
    host_writes: tuple[str, ...]  # and those that they overwrite there.
    paged: tuple[str, ...]  # The variables that must be in their file.
    observers: tuple[Observer, ...]
    stages_inputs: bool  # A batch is read a micro-batch for each replica at a time, and never held whole.


class Executor(ABC):
    def __init__(self, program: Program) -> None:
        self.program = program
        graph, places = program.graph, program.memory.places
        per_micro_batch = {
            *graph.inputs,
            *(x for op in graph.operations if op.stage is Stage.BODY for x in op.outputs),
        }
        self._inputs = [(places[x].region, graph.operands[x].type) for x in graph.inputs if x in places]
        self._outputs = [
            (places[each].region, graph.operands[each].type)
            for each in graph.outputs
            if each in places and each in per_micro_batch and each not in graph.inputs
        ]
        self._ends = [(region, type, type.size) for region, type in (*self._inputs, *self._outputs)]
        self._dynamic_ends = [
            x for x in (*graph.inputs, *graph.outputs) if x in per_micro_batch and x not in places
        ]
        stages = list(dict.fromkeys(job.stage for job in program.jobs))
        self._before = [stage for stage in stages if stage < Stage.BODY]
        self._after = [stage for stage in stages if stage > Stage.BODY]
        self._is_set_up = False
        self._body_loops = any(job.runs_micro_batches for job in program.jobs)

    @abstractmethod
    def run_stage(self, stage: Stage, micro_batches: range) -> None:
        """Runs each job of a stage once, and returns or raises only when none is running."""

    def micro_batch_count(self, invocations: int) -> int:
        """Gives every replica a micro-batch, so that none holds sums from an earlier step."""
        return max(ceil_div(invocations, self.program.invocations_per_micro_batch), self.program.replicas)

    def run(self, inputs: Sequence[Array], invocations: int) -> list[Array]:
        """Runs on contiguous arrays of so many invocations, and returns each output as [invocations, elements]."""
        micro_batches = self.micro_batch_count(invocations)
        padded = micro_batches * self.program.invocations_per_micro_batch
        outputs = self.run_micro_batches(
            [repeated(array, invocations, padded) for array in inputs], micro_batches
        )
        return [output.reshape(padded, output.size // padded)[:invocations] for output in outputs]

    def run_once(self, *inputs: Array) -> list[Array]:
        """Runs a plan for one invocation, in the tensors' own shapes, which may be known only now."""
        graph, memory, planned = self.program.graph, self.program.memory, []
        for operand, array in zip(graph.inputs, inputs, strict=True):
            if operand in memory.places:
                planned.append(np.asarray(array, order="C"))
            else:
                memory.loose[operand] = array
        try:
            outputs = iter(self.run_micro_batches(planned, 1))
            return [
                next(outputs)[0, ...] if x in memory.places else np.array(memory.loose[x], order="C")
                for x in graph.outputs
            ]
        finally:
            for operand in self._dynamic_ends:
                memory.loose.pop(operand, None)

    def run_micro_batches(self, inputs: Sequence[Array], micro_batches: int) -> list[Array]:
        """Runs on the caller's own arrays, each of exactly so many micro-batches, and returns the body's outputs."""
        try:
            outputs = [np.empty((micro_batches, *type.shape), type.dtype) for _, type in self._outputs]
            self.run_rounds(lambda _: (*inputs, *outputs), 1, micro_batches)
        except MemoryError as error:
            raise out_of_memory("running the model", error) from None
        return outputs

    def run_rounds(
        self, arrays_of: Callable[[int], Sequence[Array]], rounds: int, micro_batches: int
    ) -> None:
        """Runs one step, with so many micro-batches in each round. The arrays are inputs, then outputs."""
        program, memory = self.program, self.program.memory
        is_intact = program.workspace.lend(
            memory, program.shared_bytes, program.replica_bytes, program.replicas
        )
        self._is_set_up &= is_intact or not program.shared_bytes
        memory.variables.arrange(program.paged, program.host_reads)
        memory.variables.update_host(program.host_reads)
        self._bind(arrays_of(0), micro_batches, announce=True)
        try:
            self._run_prologue()
            for number in range(rounds):
                if number:
                    self._release()
                    self._bind(arrays_of(number), micro_batches)
                for part in (
                    [range(micro_batches)]
                    if self._body_loops
                    else (range(at, at + 1) for at in range(micro_batches))
                ):
                    self.run_stage(Stage.BODY, part)
            for stage in self._after:
                self.run_stage(stage, _ONCE)
        finally:
            memory.variables.host_changed(program.host_writes)
            self._release()
            for observer in program.observers:
                observer.after_run()

    def _bind(self, arrays: Sequence[Array], micro_batches: int, announce: bool = False) -> None:
        program = self.program
        for (region, type, size), array in zip(self._ends, arrays, strict=True):
            # Kernels trust these, so they are checked here, whatever the caller has checked.
            if (
                array.dtype != type.dtype
                or array.size != micro_batches * size
                or not array.flags.c_contiguous
            ):
                raise ValueError(f"{micro_batches} contiguous micro-batches of {type} were expected")
            program.memory.bind(region, array, micro_batch_stride=size * array.itemsize)
        for observer in program.observers if announce else ():
            observer.before_run(program.kind, list(arrays[: program.model_inputs]))

    def _release(self) -> None:
        for region, _ in (*self._inputs, *self._outputs):
            self.program.memory.release(region)

    def _run_prologue(self) -> None:
        if not self._is_set_up and Stage.SETUP in self._before:
            self.run_stage(Stage.SETUP, _ONCE)
            evict_pages(x.data for x in self.program.graph.operands if x.data is not None)
        self._is_set_up = True
        if Stage.PROLOGUE in self._before:
            self.run_stage(Stage.PROLOGUE, _ONCE)


class LinearExecutor(Executor):
    """Runs the jobs in their fixed order."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._kernels = {stage: [job.kernel for job in program.jobs if job.stage is stage] for stage in Stage}

    def run_stage(self, stage: Stage, micro_batches: range) -> None:
        for kernel in self._kernels[stage]:
            kernel(micro_batches)


def repeated(array: Array, count: int, wanted: int) -> Array:
    """Fills `array`, which holds `count` items, up to `wanted` items by repeating them.

    Real items, unlike zeros, cannot lead the model to a NaN that a weight of zero would not cancel.
    """
    if count == wanted:
        return array
    return array.reshape(count, array.size // count).take(range(wanted), axis=0, mode="wrap")
