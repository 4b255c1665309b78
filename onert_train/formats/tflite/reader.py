"""Traces a file into a graph, at its own input shapes or at others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onert_train.formats.importing.dynamic_shapes import trace_at_any_size
from onert_train.formats.importing.tracing import FileTracer, blaming
from onert_train.formats.tflite.metadata.archive import ARCHIVE, archive_start
from onert_train.formats.tflite.metadata.convention import TFLiteMetadata
from onert_train.formats.tflite.metadata.schema import ENTRY
from onert_train.formats.tflite.operators.variables import VariableTracer
from onert_train.formats.tflite.parsing.file import Tensor, metadata_entry
from onert_train.formats.tflite.parsing.quantization import parsed
from onert_train.formats.tflite.parsing.schema import CIRCLE
from onert_train.formats.tflite.signatures import entry_point, own_entry_name
from onert_train.formats.tflite.subgraph import Subgraph, Subgraphs
from onert_train.ir import Array, Graph, Shape
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.ir.types import UNKNOWN
from onert_train.model.model import FileInfo, Model
from onert_train.ops.value import Value


class TfliteSource(NamedTuple):
    data: Array  # The mapping outlives the path, so the file may be replaced or deleted.
    path: Path
    evaluate: HostEvaluator
    entry: int  # The signature's subgraph.

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        with blaming(self.path, faults=(FileError,)):
            return trace_entry(
                Subgraphs(parsed(self.data)), self.entry, shapes, VariableTracer(self.evaluate)
            )

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        from onert_train.formats.tflite.export import export

        export(self.data, self.path, weights, path, metadata)

    def metadata(self, name: str) -> bytes:
        with blaming(self.path):
            if name == ARCHIVE:
                return self.data[archive_start(self.data) :].tobytes()
            return metadata_entry(self.data, name)


def read(data: Array, path: Path, evaluate: HostEvaluator, signature: str | None = None) -> Model:
    with blaming(path):
        subgraphs = Subgraphs(parsed(data))
        entry = entry_point(subgraphs.file, signature)
        main = subgraphs[entry]
        if subgraphs.file.dialect is CIRCLE and main.table["data_format"]:
            raise UnsupportedError(f"{path} stores images channels first. Convert it to channels last.")
        inputs = list(map(main.tensor, main.inputs))
        declared, signatures = [tensor.type.shape for tensor in inputs], tuple(map(_signature, inputs))
        graph = trace_at_any_size(
            lambda shapes: trace_entry(subgraphs, entry, shapes, VariableTracer(evaluate)),
            declared,
            signatures,
        )
    layers = tuple(layer.origin for layer in main.layers)
    dynamic_shapes = () if list(signatures) == declared else signatures
    source = TfliteSource(data, path, evaluate, entry)
    entries = {name: source.metadata(name) for name in (ENTRY, ARCHIVE)}
    convention = TFLiteMetadata(graph, entries, subgraph=entry)
    file = FileInfo(metadata_entry=own_entry_name(subgraphs.file, entry), convention=convention)
    return Model(path.stem, graph, layers, source, dynamic_shapes, file=file)


def trace_entry(subgraphs: Subgraphs, entry: int, shapes: Sequence[Shape], tracer: VariableTracer) -> Graph:
    main = subgraphs[entry]
    tensors = list(map(main.tensor, main.inputs))
    inputs = [
        tracer.input(tensor.type.with_shape(shape), tensor.name)
        for tensor, shape in zip(tensors, shapes, strict=True)
    ]
    outputs = subgraphs.trace(tracer, entry, inputs)
    if not outputs:
        raise FileError("it has no outputs")
    if list(shapes) == [tensor.type.shape for tensor in tensors]:
        _check_outputs(main, outputs, tracer)
    return tracer.finish([output.index for output in outputs])


def _signature(tensor: Tensor) -> Shape:
    """Returns the shape, with UNKNOWN for each dynamic dimension."""
    shape, signature = tensor.table["shape"], tensor.table["shape_signature"]
    marks = signature if len(signature) == len(shape) else shape
    return tuple(UNKNOWN if mark == -1 else size for size, mark in zip(shape, marks, strict=True))


def _check_outputs(main: Subgraph, outputs: Sequence[Value], tracer: FileTracer) -> None:
    """Holds the outputs, at the file's own input shapes, against the shapes that it promises."""
    for tensor, output in zip(map(main.tensor, main.outputs), outputs, strict=True):
        is_open = tensor.type.rank < 2 or -1 in (*tensor.table["shape"], *tensor.table["shape_signature"])
        # Tools that change a file's batch size often leave the outputs as they were.
        agrees = tensor.type.shape[1:] == output.shape[1:] or tensor.type.size == output.type.size
        if not (is_open or agrees or tracer.is_guessed(output) or output.type.is_dynamic):
            raise ShapeError(
                f"output {tensor.name!r} is declared as {tensor.type}, but comes out as {output.type}"
            )
