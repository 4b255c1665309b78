"""Runs a program's jobs in their fixed order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.backends.memory import LANE
from onert_train.executors.program import Program
from onert_train.ir import Array, Stage


class LinearExecutor:
    def __init__(self, program: Program) -> None:
        self.program = program
        graph, places = program.graph, program.memory.places
        self._inputs = [(places[each].region, graph.operands[each].type) for each in graph.inputs]
        self._outputs = [
            (places[each].region, graph.operands[each].type)
            for each in graph.outputs
            if (definition := graph.definition(each)) is not None and definition.stage is Stage.BODY
        ]
        self._setup = [job for job in program.jobs if job.stage is Stage.SETUP]
        self._before = [job for job in program.jobs if job.stage is Stage.PROLOGUE]
        self._body = [job for job in program.jobs if job.stage is Stage.BODY]
        self._after = [job for job in program.jobs if job.stage > Stage.BODY]

    def slice_count(self, runs: int) -> int:
        """Every lane gets a slice, so that none holds sums from an earlier step."""
        return max(-(-runs // self.program.runs_per_slice), self.program.lanes)

    def run(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        """Runs on contiguous arrays that hold `runs` runs each, and returns the outputs as [runs, elements]."""
        slices = self.slice_count(runs)
        padded_runs = slices * self.program.runs_per_slice
        outputs = self.run_slices([repeated(array, runs, padded_runs) for array in inputs], slices)
        return [output.reshape(padded_runs, output.size // padded_runs)[:runs] for output in outputs]

    def run_slices(self, inputs: Sequence[Array], slices: int) -> list[Array]:
        """Runs on the caller's own arrays, each of exactly `slices` slices, and returns the per-slice outputs."""
        program, memory = self.program, self.program.memory
        outputs = [np.empty((slices, *type.shape), type.dtype) for _, type in self._outputs]
        bound = list(zip((*self._inputs, *self._outputs), (*inputs, *outputs), strict=True))
        for (region, type), array in bound:
            # Kernels trust these, so they are checked here, whatever the caller has checked.
            if array.dtype != type.dtype or array.size != slices * type.size or not array.flags.c_contiguous:
                raise ValueError(f"{slices} contiguous slices of {type} were expected")
            memory.bind(region, array, slice_stride=type.nbytes)
        program.workspace.lend(memory, LANE, program.lane_bytes, program.lanes)
        try:
            self._run_jobs(slices)
        finally:
            for (region, _), _array in bound:
                memory.release(region)
        return outputs

    def _run_jobs(self, slices: int) -> None:
        once = range(1)
        for job in self._setup + self._before:
            job.kernel(once)
        self._setup = []
        if self._body and self._body[0].runs_slices:
            self._body[0].kernel(range(slices))
        else:
            for index in range(slices):
                for job in self._body:
                    job.kernel(range(index, index + 1))
        for job in self._after:
            job.kernel(once)


def repeated(array: Array, count: int, wanted: int) -> Array:
    """`array`, which holds `count` items, filled up to `wanted` items by repeating them.

    Real items, unlike zeros, cannot lead the model to a NaN that a weight of zero would not cancel.
    """
    if count == wanted:
        return array
    return array.reshape(count, array.size // count).take(range(wanted), axis=0, mode="wrap")
