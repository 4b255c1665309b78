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

_ONCE = range(1)


class Job(NamedTuple):
    """The kernel of one op sequence."""

    stage: Stage
    backend: str
    kernel: Kernel
    runs_micro_batches: bool = False  # It is the whole body, and is called once for all slices.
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
    lane_bytes: int
    lanes: int
    invocations_per_micro_batch: int  # Of the model at the file's own batch size.
    model_inputs: int  # How many of the graph's inputs are the model's.
    host_reads: tuple[str, ...]  # The variables that kernels read in host memory,
    host_writes: tuple[str, ...]  # and those that they overwrite there.
    observers: tuple[Observer, ...]
    stages_inputs: bool  # A batch is read a slice for each lane at a time, and never held whole.


class Executor(ABC):
    def __init__(self, program: Program) -> None:
        self.program = program
        graph, places = program.graph, program.memory.places
        per_slice = {
            *graph.inputs,
            *(x for op in graph.operations if op.stage is Stage.BODY for x in op.outputs),
        }
        self._inputs = [(places[x].region, graph.operands[x].type) for x in graph.inputs if x in places]
        self._outputs = [
            (places[each].region, graph.operands[each].type)
            for each in graph.outputs
            if each in places and each in per_slice and each not in graph.inputs
        ]
        self._dynamic_ends = [
            x for x in (*graph.inputs, *graph.outputs) if x in per_slice and x not in places
        ]
        stages = list(dict.fromkeys(job.stage for job in program.jobs))
        self._before = [stage for stage in stages if stage < Stage.BODY]
        self._after = [stage for stage in stages if stage > Stage.BODY]
        self._is_set_up = False
        self._body_runs_slices = any(job.runs_micro_batches for job in program.jobs)

    @abstractmethod
    def run_stage(self, stage: Stage, slices: range) -> None:
        """Runs each job of a stage once, and returns or raises only when none is running."""

    def slice_count(self, runs: int) -> int:
        """Gives every lane a slice, so that none holds sums from an earlier step."""
        return max(-(-runs // self.program.invocations_per_micro_batch), self.program.lanes)

    def run(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        """Runs on contiguous arrays that hold `runs` runs each, and returns the outputs as [runs, elements]."""
        slices = self.slice_count(runs)
        padded_runs = slices * self.program.invocations_per_micro_batch
        outputs = self.run_slices([repeated(array, runs, padded_runs) for array in inputs], slices)
        return [output.reshape(padded_runs, output.size // padded_runs)[:runs] for output in outputs]

    def run_once(self, *inputs: Array) -> list[Array]:
        """Runs a plan for one invocation, in the tensors' own shapes, which may be known only now."""
        graph, memory, planned = self.program.graph, self.program.memory, []
        for operand, array in zip(graph.inputs, inputs, strict=True):
            if operand in memory.places:
                planned.append(np.asarray(array, order="C"))
            else:
                memory.loose[operand] = array
        try:
            outputs = iter(self.run_slices(planned, 1))
            return [
                next(outputs)[0, ...] if x in memory.places else np.array(memory.loose[x], order="C")
                for x in graph.outputs
            ]
        finally:
            for operand in self._dynamic_ends:
                memory.loose.pop(operand, None)

    def run_slices(self, inputs: Sequence[Array], slices: int) -> list[Array]:
        """Runs on the caller's own arrays, each of exactly `slices` slices, and returns the per-slice outputs."""
        try:
            outputs = [np.empty((slices, *type.shape), type.dtype) for _, type in self._outputs]
            self.run_rounds(lambda _: (*inputs, *outputs), 1, slices)
        except MemoryError as error:
            raise out_of_memory("running the model", error) from None
        return outputs

    def run_rounds(self, arrays_of: Callable[[int], Sequence[Array]], rounds: int, slices: int) -> None:
        """Runs one step whose body goes over `slices` slices in each round. The arrays are inputs, then outputs."""
        program, memory = self.program, self.program.memory
        is_intact = program.workspace.lend(memory, program.shared_bytes, program.lane_bytes, program.lanes)
        self._is_set_up &= is_intact or not program.shared_bytes
        memory.variables.update_host(program.host_reads)
        self._bind(arrays_of(0), slices, announce=True)
        try:
            self._run_prologue()
            for number in range(rounds):
                if number:
                    self._release()
                    self._bind(arrays_of(number), slices)
                for part in (
                    [range(slices)] if self._body_runs_slices else (range(at, at + 1) for at in range(slices))
                ):
                    self.run_stage(Stage.BODY, part)
            for stage in self._after:
                self.run_stage(stage, _ONCE)
        finally:
            memory.variables.host_changed(program.host_writes)
            self._release()
            for observer in program.observers:
                observer.after_run()

    def _bind(self, arrays: Sequence[Array], slices: int, announce: bool = False) -> None:
        program = self.program
        for (region, type), array in zip((*self._inputs, *self._outputs), arrays, strict=True):
            # Kernels trust these, so they are checked here, whatever the caller has checked.
            if array.dtype != type.dtype or array.size != slices * type.size or not array.flags.c_contiguous:
                raise ValueError(f"{slices} contiguous slices of {type} were expected")
            program.memory.bind(region, array, micro_batch_stride=type.nbytes)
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

    def run_stage(self, stage: Stage, slices: range) -> None:
        for kernel in self._kernels[stage]:
            kernel(slices)


def repeated(array: Array, count: int, wanted: int) -> Array:
    """Fills `array`, which holds `count` items, up to `wanted` items by repeating them.

    Real items, unlike zeros, cannot lead the model to a NaN that a weight of zero would not cancel.
    """
    if count == wanted:
        return array
    return array.reshape(count, array.size // count).take(range(wanted), axis=0, mode="wrap")
