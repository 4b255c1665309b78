"""A model: a graph, and the file that it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from onert_train.ir.errors import DataError, ShapeError
from onert_train.ir.graph import Graph, Origin
from onert_train.ir.op import Op
from onert_train.ir.types import Array, Shape, TensorType, shown

# Computes one operation on the host. Importers are handed one, since they know no backend.
Evaluator: TypeAlias = Callable[[Op, Sequence[Array]], Sequence[Array]]


class Source(Protocol):
    """The file behind a model."""

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        """The graph for inputs of these shapes, with the same names for its constants. Raises `ShapeError`."""

    def export(self, weights: Mapping[str, Array], path: Path) -> None:
        """Writes the file, with the named constants replaced, in the format that `path`'s suffix names."""


@dataclass(frozen=True, eq=False)
class Model:
    """Immutable: trainers and sessions that share a model do not affect each other."""

    name: str
    graph: Graph  # At the file's own shapes, or at some that fit. Constants that can be replaced have unique names.
    layers: tuple[Origin, ...]  # One for each of the file's operators, in the file's order.
    source: Source
    # Each input's shape with UNKNOWN where the file leaves a size open. Empty if it leaves none.
    open_shapes: tuple[Shape, ...] = ()
    inference_only: str = ""  # Why it cannot be trained, if its graph does not show that.

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        """With UNKNOWN for each open size."""
        types = self.graph.types(self.graph.inputs)
        return tuple(map(TensorType.with_shape, types, self.open_shapes)) or types

    def graph_at(self, shapes: Sequence[Shape]) -> Graph:
        """The graph for inputs of these shapes, which must differ from the file's only in open sizes."""
        if list(shapes) == [type.shape for type in self.graph.types(self.graph.inputs)]:
            return self.graph
        try:
            return self.source.trace(shapes)
        except ShapeError as error:
            given = " and ".join(map(shown, shapes))
            raise DataError(f"the model cannot take {given}: {error}. Pad or cut the data to fit") from None

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(str, side)) for side in (self.input_types, self.graph.types(self.graph.outputs))
        )
        return f"<Model {self.name!r}: {inputs} -> {outputs}, {len(self.layers)} operators>"
