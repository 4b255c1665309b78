"""What the compiler decided, for the user."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onert_train.ir import Graph


@dataclass(frozen=True)
class Plan:
    """How one step runs."""

    bytes_by_kind: Mapping[str, int]
    slice_size: int  # In samples.
    lanes: int  # How many slices run at once.
    backends_by_layer: Mapping[int, tuple[str, ...]]  # By the layer's position in the file.
    choices: tuple[str, ...] = ()  # What the planner did to save memory, in words.

    @property
    def peak_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())


def backends_by_layer(placed: Graph) -> dict[int, tuple[str, ...]]:
    backends: dict[int, dict[str, None]] = {}
    for operation in placed.operations:
        if operation.origin.position >= 0 and not operation.op.is_view:
            backends.setdefault(operation.origin.position, {})[operation.backend] = None
    return {position: tuple(names) for position, names in backends.items()}
