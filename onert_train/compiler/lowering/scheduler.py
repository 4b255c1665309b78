"""The heterogeneous scheduler: a variant of HEFT (Topcuoglu et al., 2002), as pure functions of costs.

Tasks are known by their index, and each comes after those that it reads. Times are in microseconds.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import NamedTuple


class Edge(NamedTuple):
    producer: int | None  # None for an input of the model.
    nbytes: int


class Task(NamedTuple):
    times: Mapping[str, float]  # On each backend that supports it. The first wins a tie.
    inputs: tuple[Edge, ...] = ()
    results: tuple[int, ...] = ()  # The bytes of each of the model's outputs that it makes.


@dataclass(frozen=True)
class Machine:
    # Returns the time to bring so many bytes from one backend to another.
    transfer: Callable[[str, str, int], float]
    host: str  # Where the model's inputs and outputs lie.
    parallel: bool = False  # Whether different backends work at the same time.
    handover: float = 0.0  # What it costs, besides, to pass a result between tasks on different backends.

    def delay(self, source: str | None, destination: str, nbytes: int) -> float:
        """Returns the transfer time from a task on `source`, or from the caller."""
        if source is None:
            return 0.0 if destination == self.host else self.transfer(self.host, destination, nbytes)
        return 0.0 if source == destination else self.handover + self.transfer(source, destination, nbytes)

    def delivery(self, task: Task, backend: str) -> float:
        """Returns the time to bring the task's results to the caller."""
        return sum(self.transfer(backend, self.host, size) for size in task.results if backend != self.host)


class Schedule(NamedTuple):
    backends: tuple[str, ...]  # By task.
    time: float  # Predicted, for the whole graph.


def ranks(tasks: Sequence[Task], machine: Machine) -> list[float]:
    """Measures each task's longest path to the end, on which tasks whose times differ weigh more."""
    beyond, found = [0.0] * len(tasks), [0.0] * len(tasks)
    for index in reversed(range(len(tasks))):
        task = tasks[index]
        times = list(task.times.values())
        found[index] = fmean(times) * (pstdev(times) or 1) + beyond[index]
        for producer, nbytes in task.inputs:
            if producer is not None:
                delay = fmean(machine.delay(a, b, nbytes) for a in tasks[producer].times for b in task.times)
                beyond[producer] = max(beyond[producer], found[index] + delay)
    return found


def earliest_finish(tasks: Sequence[Task], machine: Machine) -> Schedule:
    """Gives each task, in falling order of rank, the backend on which it ends first."""
    rank, next_in_chain, timeline = ranks(tasks, machine), _chains(tasks), _Timeline(tasks, machine)
    # The sort is stable, so a producer stays ahead of a consumer of equal rank.
    for index in sorted(range(len(tasks)), key=lambda index: -rank[index]):
        if index in timeline.slots:
            continue
        first = timeline.book(timeline.best_slot(index))
        while index in next_in_chain:
            index = next_in_chain[index]
            if (slot := timeline.best_slot(index)).backend != first.backend:
                break
            timeline.book(slot)
    return Schedule(tuple(timeline.slots[index].backend for index in range(len(tasks))), timeline.end)


def predict(tasks: Sequence[Task], machine: Machine, backends: Sequence[str]) -> float:
    """Returns the time for the whole graph with each task on the given backend."""
    fixed = [
        task._replace(times={backend: task.times[backend]})
        for task, backend in zip(tasks, backends, strict=True)
    ]
    return earliest_finish(fixed, machine).time


def _chains(tasks: Sequence[Task]) -> dict[int, int]:
    """Finds the task that follows each, wherever the graph neither forks nor joins between the two."""
    producers = [{edge.producer for edge in task.inputs if edge.producer is not None} for task in tasks]
    consumers: dict[int, list[int]] = defaultdict(list)
    for index, each in enumerate(producers):
        for producer in each:
            consumers[producer].append(index)
    return {
        index: first
        for index, (first, *others) in consumers.items()
        if not others and len(producers[first]) == 1
    }


class _Slot(NamedTuple):
    task: int
    backend: str
    start: float
    finish: float
    delivered: float  # When the caller has its results.


class _Timeline:
    def __init__(self, tasks: Sequence[Task], machine: Machine) -> None:
        self.slots: dict[int, _Slot] = {}
        self.end = 0.0
        self._tasks, self._machine = tasks, machine
        self._busy: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def best_slot(self, index: int) -> _Slot:
        slots = (self._slot(index, backend) for backend in self._tasks[index].times)
        return min(slots, key=lambda slot: slot.delivered)

    def book(self, slot: _Slot) -> _Slot:
        self.slots[slot.task] = slot
        self.end = max(self.end, slot.delivered)
        insort(self._busy[slot.backend], (slot.start, slot.finish))
        return slot

    def _slot(self, index: int, backend: str) -> _Slot:
        task, machine = self._tasks[index], self._machine
        duration, ready, delays = task.times[backend], 0.0, 0.0
        for producer, nbytes in task.inputs:
            source = None if producer is None else self.slots[producer]
            delay = machine.delay(source.backend if source else None, backend, nbytes)
            ready = max(ready, (source.finish if source else 0.0) + delay)
            delays += delay
        start = self._first_gap(backend, ready, duration) if machine.parallel else self.end + delays
        finish = start + duration
        return _Slot(index, backend, start, finish, finish + machine.delivery(task, backend))

    def _first_gap(self, backend: str, ready: float, duration: float) -> float:
        for start, finish in self._busy[backend]:
            if ready + duration <= start:
                break
            ready = max(ready, finish)
        return ready
