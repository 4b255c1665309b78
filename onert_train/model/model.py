"""A model: a graph, and the file that it came from."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from onert_train.ir.errors import DataError, FileError, OptionError, ShapeError
from onert_train.ir.graph import Graph, Origin
from onert_train.ir.types import Array, Shape, TensorType, shown
from onert_train.model.metadata import (
    ENTRY,
    Convention,
    Metadata,
    class_counts,
    class_names,
    json_object,
    without_background,
)


class ModelSource(Protocol):
    """The file behind a model."""

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        """Returns the graph for inputs of these shapes, with the same names for its constants. Raises `ShapeError`."""

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        """Writes the file, with the named constants replaced, in the format that `path`'s suffix names.

        Quantized constants are given as real values. `Quantization.named` adds activations' new parameters.
        Each entry of `metadata` replaces the file's own of that name, and an empty one removes it.
        """

    def metadata(self, name: str) -> bytes:
        """Returns the content of the file's metadata entry of that name. Empty if it has none."""


class FileInfo(NamedTuple):
    """How a model was opened, and where its file keeps metadata."""

    paths: tuple[Path, ...] = ()  # The file or package, and any external data.
    signature: str | None = None
    metadata_entry: str = ENTRY  # Holds what `convention` cannot state.
    convention: Convention | None = None  # The metadata that applications read in this format.
    # Writes the enclosing package to a path, given a function that writes the model's own file.
    package: Callable[[Path, Callable[[Path], None]], None] | None = None
    inference_only: str = ""  # Why it cannot be trained, if the graph does not show that.
    exports_in_turn: bool = False  # An export reads the weights one by one, and keeps none.
    parsed: object = None  # The format's own record of the file, for tasks that read more than the graph.
    cache: bool = True  # Whether a decoder's cache is among its inputs and outputs.


class Changes(NamedTuple):
    """What has been done to a model since it was opened."""

    redirections: tuple[tuple[str | int, ...], ...] = ()  # The argument of each `with_outputs`.
    head_calls: tuple[Mapping[str, Any], ...] = ()  # As JSON, for an adapter file to replay.
    added: tuple[str, ...] = ()
    has_adapters: bool = False


@dataclass(frozen=True, eq=False)
class Model:
    """A graph and its file. Immutable: trainers and sessions that share a model do not affect each other."""

    name: str
    graph: Graph  # At the file's own shapes, or at some that fit. Constants that can be replaced have unique names.
    layers: tuple[Origin, ...]  # One for each of the file's operators, in the file's order.
    source: ModelSource
    dynamic_shapes: tuple[Shape, ...] = ()  # Each input's shape, if any has a dynamic dimension.
    classes: tuple[str, ...] = ()  # In the order of the output.
    preprocessing: Mapping[str, Any] = field(default_factory=dict)  # How files become inputs, as JSON.
    file: FileInfo = field(default_factory=FileInfo)
    changes: Changes = field(default_factory=Changes)

    @property
    def input_types(self) -> tuple[TensorType, ...]:
        """Returns the inputs' types, with UNKNOWN for each dynamic dimension."""
        types = self.graph.types(self.graph.inputs)
        return tuple(map(TensorType.with_shape, types, self.dynamic_shapes)) or types

    @property
    def traced_shapes(self) -> list[Shape]:
        """Returns the input shapes at which `graph` was traced."""
        return [type.shape for type in self.graph.types(self.graph.inputs)]

    @property
    def added(self) -> tuple[str, ...]:
        """Names the weights that a new head or an adapter brought."""
        return self.changes.added

    @property
    def is_adapted(self) -> bool:
        """Tells whether it has LoRA adapters, so that by default only `added` trains."""
        return self.changes.has_adapters

    @property
    def whole_source(self) -> ModelSource:
        """Returns the source without the effect of `with_outputs`."""
        source = self.source
        while isinstance(source, _Redirected):
            source = source.source
        return source

    def graph_at(self, shapes: Sequence[Shape]) -> Graph:
        """Returns the graph for inputs of these shapes, which may differ from the file's in dynamic dimensions."""
        if list(shapes) == self.traced_shapes:
            return self.graph
        try:
            return self.source.trace(shapes)
        except ShapeError as error:
            given = " and ".join(map(shown, shapes))
            raise DataError(f"the model cannot take {given}: {error}. Pad or cut the data to fit") from None

    def with_outputs(self, outputs: Sequence[str | int]) -> Model:
        """Returns the model with other outputs, which is where a loss attaches. Export still writes the whole file.

        Each is a tensor's name, the position of a present output, or "op:N" for the result of operator N.
        """
        chosen = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
        if not chosen:
            raise OptionError("a model needs at least one output")
        source = _Redirected(self.source, chosen)
        graph = source.redirect(self.graph)
        changes = self.changes._replace(redirections=(*self.changes.redirections, chosen))
        return _with_own_classes(replace(self, graph=graph, source=source, changes=changes))

    def with_classes(self, names: Sequence[str]) -> Model:
        """Returns the model with names for its classes, in the order of its output. An export saves them."""
        classes, counts = tuple(without_background(class_names(names), self.graph)), class_counts(self.graph)
        if classes and len(classes) not in counts:
            outputs = " and ".join(map(str, self.graph.types(self.graph.outputs)))
            raise OptionError(
                f"{len(classes)} class name(s) do not fit a model that gives {outputs}. "
                "Name every class, or change their number with ot.replace_head or ot.add_classes"
            )
        return replace(self, classes=classes)

    def with_preprocessing(self, preprocessing: Mapping[str, Any]) -> Model:
        """Returns the model with a record, in JSON values, of how its inputs are made. An export saves it."""
        return replace(self, preprocessing=json_object(preprocessing))

    def write(
        self,
        path: str | os.PathLike[str],
        weights: Mapping[str, Array] = {},
        metadata: Mapping[str, bytes] = {},
    ) -> None:
        """Writes the file or package with these constants and entries replaced, and with true metadata."""

        def write_file(path: Path) -> None:
            own, saved = Metadata(self.classes, self.preprocessing), Metadata()
            convention = self.file.convention
            entries, own = convention.exported(own, path.suffix.lower()) if convention else ({}, own)
            with suppress(FileError):  # An entry that cannot be read is kept, unless there is a new one.
                saved = Metadata.decode(self.source.metadata(self.file.metadata_entry))
            entry = {} if own.encoded() == saved.encoded() else {self.file.metadata_entry: own.encoded()}
            self.source.export(weights, path, {**entries, **entry, **metadata})

        if self.file.package:
            self.file.package(as_path(path), write_file)
        else:
            write_file(as_path(path))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(str, side)) for side in (self.input_types, self.graph.types(self.graph.outputs))
        )
        return f"<Model {self.name!r}: {inputs} -> {outputs}, {len(self.layers)} operators>"


class _Redirected(NamedTuple):
    """The source of a model whose outputs are not its file's."""

    source: ModelSource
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


def _with_own_classes(model: Model) -> Model:
    """Takes the classes from the metadata of the one output that was chosen among the file's several."""
    old, chosen = model.file.convention, [model.graph.operands[each].name for each in model.graph.outputs]
    names = [[old.graph.operands[each].name] for each in old.graph.outputs] if old else []
    if not old or len(names) < 2 or chosen not in names or names.index(chosen) == old.output:
        return model
    new = replace(old, output=names.index(chosen))
    others = () if model.classes == old.stated().classes else model.classes
    return replace(model, file=model.file._replace(convention=new), classes=new.stated().classes or others)


def as_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise OptionError(f"expected the path of a file, but was given a {type(path).__name__}")
    return Path(path)


def require_model(model: object) -> Model:
    if not isinstance(model, Model):
        raise OptionError(
            f"expected a model, but was given a {type(model).__name__}; open it with ot.load(path)"
        )
    return model


def destination(path: object, model: Model, advice: str = "") -> Path:
    """Returns a path to write to, which is none of the model's own files and not one in its package."""
    target = as_path(path)
    for source in model.file.paths:
        with suppress(OSError, ValueError):
            real = Path(os.path.realpath(target))
            if real.exists() and any(map(source.samefile, (real, *real.parents))):
                raise OptionError(
                    f"{target} is a file that the model was loaded from. Choose another name{advice}"
                )
    return target
