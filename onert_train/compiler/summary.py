"""What the compiler decided, for the user."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from onert_train.compiler.lowering import LoweredGraph
from onert_train.compiler.memory.plan import MemoryPlan
from onert_train.ir import Graph, Storage


@dataclass(frozen=True)
class Plan:
    """How one step runs."""

    bytes_by_kind: Mapping[str, int]
    slice_size: int  # In samples.
    lanes: int  # How many slices run at once.
    backends_by_layer: Mapping[int, tuple[str, ...]]  # By the layer's position in the file.

    @property
    def peak_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())


def summarise(
    placed: Graph,
    lowered: LoweredGraph,
    memory: MemoryPlan,
    weights: Collection[int],
    slice_size: int,
    slices: int,
) -> Plan:
    operands, lanes = lowered.graph.operands, lowered.team.lanes

    def nbytes(storage: Storage) -> int:
        return sum(
            operands[index].type.nbytes for index in memory.places if operands[index].storage is storage
        )

    trainable = sum(operands[index].type.nbytes for index in weights)
    accumulators = nbytes(Storage.ACCUMULATOR)
    backends: dict[int, dict[str, None]] = {}
    for operation in placed.operations:
        if operation.origin.position >= 0 and not operation.op.is_view:
            backends.setdefault(operation.origin.position, {})[operation.backend] = None
    return Plan(
        bytes_by_kind={
            "trainable weights": trainable,
            "frozen weights": nbytes(Storage.CONSTANT),
            "packed weights": memory.shared_bytes,
            "optimizer state": nbytes(Storage.VARIABLE) - trainable,
            "gradients": accumulators * lanes,
            "activations and scratch": (memory.lane_bytes - accumulators) * lanes,
            "batch": nbytes(Storage.INPUT) * slices,
        },
        slice_size=slice_size,
        lanes=lanes,
        backends_by_layer={position: tuple(names) for position, names in backends.items()},
    )
