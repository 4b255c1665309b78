"""Runs a program's jobs in their fixed order."""

from __future__ import annotations

from onert_train.ir import Stage
from onert_train.runtime.executors.base import Executor
from onert_train.runtime.executors.program import Program


class LinearExecutor(Executor):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._kernels = {stage: [job.kernel for job in program.jobs if job.stage is stage] for stage in Stage}

    def run_stage(self, stage: Stage, slices: range) -> None:
        for kernel in self._kernels[stage]:
            kernel(slices)
