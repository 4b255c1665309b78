"""What the compiler hands to an executor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onert_train.backends.contract import Kernel
from onert_train.backends.memory import Memory, Workspace
from onert_train.ir import Graph, Stage
from onert_train.runtime.executors.observer import Observer


class Job(NamedTuple):
    """The kernel of one op sequence."""

    stage: Stage
    backend: str
    kernel: Kernel
    runs_micro_batches: bool = False  # It is the whole body, and is called once for all slices.
    after: frozenset[int] = (
        frozenset()
    )  # The jobs of its stage that must end first, by position in the program.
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
