"""What the compiler hands to an executor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onert_train.backends.contract import Kernel
from onert_train.backends.memory import Memory, Workspace
from onert_train.ir import Graph, Stage


class Job(NamedTuple):
    """The kernel of one op sequence."""

    stage: Stage
    kernel: Kernel
    runs_slices: bool  # It is the whole body, and is called once for all slices.


@dataclass(frozen=True)
class Program:
    graph: Graph
    jobs: tuple[Job, ...]  # In linear order.
    memory: Memory
    workspace: Workspace  # Holds the lanes.
    lane_bytes: int
    lanes: int
    runs_per_slice: int  # Of the model at the file's own batch size.
