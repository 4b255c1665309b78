"""What `compile` chooses between, and what it returns. None of it holds a tensor's memory or a kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from onert_train.backends.contract import BackendContext
from onert_train.backends.memory import REPLICA, Place
from onert_train.compiler.lowering.lowered_graph import LoweredGraph
from onert_train.compiler.lowering.micro_batches import Choices
from onert_train.compiler.target import Target
from onert_train.compiler.training.interface import StepInterface
from onert_train.ir import Graph
from onert_train.ops.low_precision import To16Bits


@dataclass(frozen=True)
class Candidate:
    """A step whose kernels and their scratch are known, and whose order may still change."""

    choices: Choices
    graph: Graph
    contexts: Mapping[str, BackendContext]
    invocations: int  # In a whole batch.
    micro_batches: int
    interface: StepInterface | None
    backends_by_layer: Mapping[int, tuple[str, ...]]
    roundable: Mapping[int, To16Bits]  # The activations that may be saved in 16 bits.
    fixed_bytes: Mapping[str, int]  # All that can be counted without a memory plan.
    with_setup: Graph | None


@dataclass(frozen=True)
class MemoryPlan:
    places: Mapping[int, Place]
    # The regions outside the arena, by the operand that each holds: constants, variables, inputs, outputs.
    regions: Mapping[int, int]
    shared_bytes: int  # What the stages before the body leave for all replicas.
    replica_bytes: int  # What each replica has to itself. The stages after the body use the first replica's.

    @property
    def region_count(self) -> int:
        return REPLICA + 1 + len(self.regions)


class Paging(NamedTuple):
    """What waits in scratch files while a step runs, as sizes by name, and the bytes that each step moves."""

    variables: Mapping[str, int] = {}
    others: Mapping[str, int] = {}  # Activations and gradients.
    constants: Mapping[str, int] = {}  # Their operands. They are read from the model's own file.
    read_bytes: int = 0
    written_bytes: int = 0  # In whole pages. The system may merge writes that come within seconds.
    is_least: bool = False  # Paging more would save nothing.


@dataclass(frozen=True)
class Plan:
    """How one step runs."""

    bytes_by_kind: Mapping[str, int]
    slice_size: int  # The samples in a micro-batch.
    lanes: int  # The replicas: how many micro-batches run at once.
    backends_by_layer: Mapping[int, tuple[str, ...]]  # By the layer's position in the file.
    choices: tuple[str, ...] = ()  # What the planner did to save memory, in words.
    written_bytes: int = 0  # The most that paging writes to the disk in each step.

    @property
    def peak_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())


@dataclass(frozen=True)
class Artifact:
    """A compiled step. `bind` makes it run here, and the C export writes it out."""

    kind: str  # "inference", "training", "evaluation" or "gradients".
    target: Target
    choices: Choices
    lowered: LoweredGraph  # Its operations stand in the linear order.
    memory: MemoryPlan
    interface: StepInterface | None  # Names the inputs and outputs. In inference they are the model's own.
    model_inputs: int  # How many of the graph's inputs are the model's.
    micro_batches: int  # In a whole batch.
    bytes_by_kind: Mapping[str, int]
    backends_by_layer: Mapping[int, tuple[str, ...]]
    savings: tuple[str, ...]  # What was done to save memory, in words.
    with_setup: Graph | None  # For constants in ROM: the graph whose set-up stage computes them.
    paging: Paging

    @property
    def peak_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())

    @property
    def plan(self) -> Plan:
        """Returns what users are shown of a step."""
        assert self.interface is not None
        samples, replicas = self.interface.micro_batch_size, self.choices.replicas
        written = self.paging.written_bytes
        return Plan(self.bytes_by_kind, samples, replicas, self.backends_by_layer, self.savings, written)
