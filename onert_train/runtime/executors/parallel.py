"""Runs the backends at the same time, with a worker for each."""

from __future__ import annotations

import os
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Condition

from onert_train.ir import Stage
from onert_train.runtime.executors.base import Executor, Program
from onert_train.runtime.executors.dataflow import JobGraph, ReadyJobs


class _Run:
    """One run of a stage. Kernels release the GIL, and no lock is held while one runs."""

    def __init__(self, graph: JobGraph, micro_batches: range) -> None:
        self.error: BaseException | None = None
        self._graph, self._micro_batches = graph, micro_batches
        self._ready = ReadyJobs(graph, lambda job: job.backend)
        self._changed = Condition()

    def work(self, backend: str, jobs: int) -> None:
        try:
            for _ in range(jobs):
                with self._changed:
                    while self.error is None and (index := self._ready.take(backend)) is None:
                        self._changed.wait()
                    if self.error is not None or index is None:
                        return
                self._graph.jobs[index].kernel(self._micro_batches)
                with self._changed:
                    self._ready.finish(index)
                    self._changed.notify_all()
        except BaseException as error:
            self.stop(error)

    def stop(self, error: BaseException) -> None:
        """Lets no further job start. The first error is the one that is raised."""
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()


class ParallelExecutor(Executor):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._graphs = {stage: JobGraph(program, stage) for stage in Stage}
        self._shares = {
            stage: Counter(job.backend for job in graph.jobs.values()).most_common()
            for stage, graph in self._graphs.items()
        }
        self._pools: dict[int, ThreadPoolExecutor] = {}  # By process: threads do not survive a fork.

    def run_stage(self, stage: Stage, micro_batches: range) -> None:
        if os.getpid() not in self._pools:
            workers = max(len(shares) for shares in self._shares.values())
            self._pools = {os.getpid(): ThreadPoolExecutor(workers or 1, "onert_train worker")}
        run, shares = _Run(self._graphs[stage], micro_batches), self._shares[stage]
        others: list[Future[None]] = []
        try:
            others.extend(self._pools[os.getpid()].submit(run.work, *share) for share in shares[1:])
            # The calling thread is the busiest backend's worker.
            for share in shares[:1]:
                run.work(*share)
            wait(others)
        except BaseException as interruption:
            run.stop(interruption)
            wait(others)
        if run.error is not None:
            raise run.error
