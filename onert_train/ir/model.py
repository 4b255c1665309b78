"""A model: a graph, and the file that it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from onert_train.ir import notes
from onert_train.ir.convention import Convention
from onert_train.ir.errors import DataError, FileError, OptionError, ShapeError
from onert_train.ir.graph import Graph, Origin
from onert_train.ir.op import Op
from onert_train.ir.types import Array, Shape, TensorType, shown

# Computes one operation on the host. Importers are handed one, since they know no backend.
Evaluator: TypeAlias = Callable[[Op, Sequence[Array]], Sequence[Array]]


class Source(Protocol):
    """The file behind a model."""

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        """The graph for inputs of these shapes, with the same names for its constants. Raises `ShapeError`."""

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        """Writes the file, with the named constants replaced, in the format that `path`'s suffix names.

        Quantized constants are given as real values. `Quantization.named` adds activations' new parameters.
        Each entry of `metadata` replaces the file's own of that name, and an empty one removes it.
        """

    def metadata(self, name: str) -> bytes:
        """The content of the file's metadata entry of that name. Empty if it has none."""


@dataclass(frozen=True, eq=False)
class Model:
    """Immutable: trainers and sessions that share a model do not affect each other."""

    name: str
    graph: Graph  # At the file's own shapes, or at some that fit. Constants that can be replaced have unique names.
    layers: tuple[Origin, ...]  # One for each of the file's operators, in the file's order.
    source: Source
    # Each input's shape with UNKNOWN where the file leaves a size open. Empty if it leaves none.
    dynamic_shapes: tuple[Shape, ...] = ()
    inference_only: str = ""  # Why it cannot be trained, if its graph does not show that.
    # The names of the classes, in the order of the output. Saved with an export.
    classes: tuple[str, ...] = ()
    # How files became its inputs, as JSON values. Saved with an export.
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    added: tuple[str, ...] = ()  # The weights that a new head or an adapter brought.
    head_calls: tuple[
        Mapping[str, Any], ...
    ] = ()  # What made its new head, as JSON, for an adapter to repeat.
    is_adapted: bool = False  # It has adapters, so by default only `added` trains.
    files: tuple[Path, ...] = ()  # The file or package that it was loaded from, and any external data.
    # How it was opened: its signature, and the argument of each `with_outputs`. An export is opened likewise.
    signature: str | None = None
    redirections: tuple[tuple[str | int, ...], ...] = ()
    metadata_entry: str = notes.ENTRY  # Where its file keeps what `convention` cannot state.
    convention: Convention | None = None  # The metadata that applications read in its format.
    # Writes the package that it came in to a path, given what writes the model's own file.
    package: Callable[[Path, Callable[[Path], None]], None] | None = None

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        """With UNKNOWN for each open size."""
        types = self.graph.types(self.graph.inputs)
        return tuple(map(TensorType.with_shape, types, self.dynamic_shapes)) or types

    def graph_at(self, shapes: Sequence[Shape]) -> Graph:
        """The graph for inputs of these shapes, which must differ from the file's only in open sizes."""
        if list(shapes) == [type.shape for type in self.graph.types(self.graph.inputs)]:
            return self.graph
        try:
            return self.source.trace(shapes)
        except ShapeError as error:
            given = " and ".join(map(shown, shapes))
            raise DataError(f"the model cannot take {given}: {error}. Pad or cut the data to fit") from None

    def with_outputs(self, outputs: Sequence[str | int]) -> Model:
        """The model with other outputs, which is where a loss attaches. Export still writes the whole file.

        Each is a tensor's name, the position of a present output, or "op:N" for the result of operator N.
        """
        chosen = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
        if not chosen:
            raise OptionError("a model needs at least one output")
        source = OtherOutputs(self.source, chosen)
        graph = source.redirect(self.graph)
        model = replace(self, graph=graph, source=source, redirections=(*self.redirections, chosen))
        return model._with_own_labels()

    def _with_own_labels(self) -> Model:
        """Takes the classes from the metadata of the one output that was chosen among the file's several."""
        old, chosen = self.convention, [self.graph.operands[each].name for each in self.graph.outputs]
        names = [[old.graph.operands[each].name] for each in old.graph.outputs] if old else []
        if not old or len(names) < 2 or chosen not in names or names.index(chosen) == old.output:
            return self
        new = replace(old, output=names.index(chosen))
        others = () if self.classes == old.stated().classes else self.classes
        return replace(self, convention=new, classes=new.stated().classes or others)

    def with_classes(self, names: Sequence[str]) -> Model:
        """The model with names for its classes, in the order of its output. An export saves them."""
        classes, counts = notes.class_names(names), notes.class_counts(self.graph)
        if classes and len(classes) not in counts:
            outputs = " and ".join(map(str, self.graph.types(self.graph.outputs)))
            raise OptionError(
                f"{len(classes)} class name(s) do not fit a model that gives {outputs}. "
                "Name every class, or change their number with ot.replace_head or ot.add_classes"
            )
        return replace(self, classes=classes)

    def with_preprocessing(self, preprocessing: Mapping[str, Any]) -> Model:
        """The model with a record, in JSON values, of how its inputs are made. An export saves it."""
        return replace(self, preprocessing=notes.json_object(preprocessing))

    def _export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        """Writes the file with these constants and entries replaced, and with metadata that is true of the model."""
        if self.package and path.suffix.lower() not in (".tflite", ".circle", ".onnx"):
            return self.package(
                path, lambda file: replace(self, package=None)._export(weights, file, metadata)
            )
        own, saved = notes.Notes(self.classes, self.preprocessing), notes.Notes()
        entries, own = self.convention.exported(own, path.suffix.lower()) if self.convention else ({}, own)
        with suppress(FileError):  # Notes that cannot be read are kept, unless there are new ones.
            saved = notes.decoded(self.source.metadata(self.metadata_entry))
        entry = {} if own.encoded() == saved.encoded() else {self.metadata_entry: own.encoded()}
        return self.source.export(weights, path, {**entries, **entry, **metadata})

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(str, side)) for side in (self.input_types, self.graph.types(self.graph.outputs))
        )
        return f"<Model {self.name!r}: {inputs} -> {outputs}, {len(self.layers)} operators>"


class OtherOutputs(NamedTuple):
    """The source of a model whose outputs are not its file's."""

    source: Source
    outputs: tuple[object, ...]

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        return self.redirect(self.source.trace(shapes))

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        self.source.export(weights, path, metadata)

    def metadata(self, name: str) -> bytes:
        return self.source.metadata(name)

    def redirect(self, graph: Graph) -> Graph:
        known: dict[object, int] = {}
        for operation in graph.operations:
            for output in operation.outputs:
                known[graph.operands[output].name] = known[f"op:{operation.origin.position}"] = output
        known.update(enumerate(graph.outputs))
        for wanted in self.outputs:
            if not isinstance(wanted, str | int) or wanted == "" or wanted not in known:
                names = ", ".join(repr(graph.operands[output].name) for output in graph.outputs)
                raise OptionError(
                    f"the model computes no tensor {wanted!r}. Its outputs are {names}; `onert-train inspect` lists "
                    "the operators, whose results are 'op:0', 'op:1' and so on"
                )
        return replace(graph, outputs=tuple([known[wanted] for wanted in self.outputs]))
