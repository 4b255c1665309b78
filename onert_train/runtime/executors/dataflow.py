"""Runs each job once all that it depends on has ended, the highest rank first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from heapq import heappop, heappush

from onert_train.ir import Stage
from onert_train.runtime.executors.base import Executor, Job, Program


class JobGraph:
    """One stage's jobs by position, with the links that a run counts down."""

    def __init__(self, program: Program, stage: Stage) -> None:
        self.jobs = {index: job for index, job in enumerate(program.jobs) if job.stage is stage}
        self.followers: dict[int, list[int]] = {index: [] for index in self.jobs}
        for index, job in self.jobs.items():
            for earlier in job.after:
                self.followers[earlier].append(index)


class ReadyJobs:
    """The state of one run of a job graph. `queue_of` sorts the ready jobs into queues."""

    def __init__(self, graph: JobGraph, queue_of: Callable[[Job], str]) -> None:
        self._graph, self._queue_of = graph, queue_of
        self._unmet = {index: len(job.after) for index, job in graph.jobs.items()}
        self._queues: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for index, job in graph.jobs.items():
            if not job.after:
                self._enqueue(index)

    def take(self, queue: str) -> int | None:
        return heappop(self._queues[queue])[1] if self._queues[queue] else None

    def finish(self, index: int) -> None:
        for follower in self._graph.followers[index]:
            self._unmet[follower] -= 1
            if not self._unmet[follower]:
                self._enqueue(follower)

    def _enqueue(self, index: int) -> None:
        job = self._graph.jobs[index]
        heappush(self._queues[self._queue_of(job)], (-job.rank, index))


class DataflowExecutor(Executor):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._graphs = {stage: JobGraph(program, stage) for stage in Stage}

    def run_stage(self, stage: Stage, micro_batches: range) -> None:
        graph = self._graphs[stage]
        ready = ReadyJobs(graph, lambda job: "")
        while (index := ready.take("")) is not None:
            graph.jobs[index].kernel(micro_batches)
            ready.finish(index)
