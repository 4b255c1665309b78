"""A model: a graph, and the file that it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from onert_train.ir.graph import Graph, Origin
from onert_train.ir.op import Op
from onert_train.ir.types import Array

# Computes one operation on the host. Importers are handed one, since they know no backend.
Evaluator: TypeAlias = Callable[[Op, Sequence[Array]], Sequence[Array]]


class Source(Protocol):
    """The file behind a model."""

    def export(self, weights: Mapping[str, Array], path: Path) -> None:
        """Writes the file, with the named constants replaced, in the format that `path`'s suffix names."""


@dataclass(frozen=True, eq=False)
class Model:
    """Immutable: trainers and sessions that share a model do not affect each other."""

    name: str
    graph: Graph  # At the file's own shapes. Constants that can be replaced have unique names.
    layers: tuple[Origin, ...]  # One for each of the file's operators, in the file's order.
    source: Source

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(str, self.graph.types(side))) for side in (self.graph.inputs, self.graph.outputs)
        )
        return f"<Model {self.name!r}: {inputs} -> {outputs}, {len(self.layers)} operators>"
