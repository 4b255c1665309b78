"""Traces a file into a graph, at its own input shapes or at others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onert_train.formats.importing.dynamic_shapes import trace_at_any_size
from onert_train.formats.importing.tracing import FileTracer, blaming
from onert_train.formats.onnx.metadata import Properties
from onert_train.formats.onnx.parsing.file import Declaration, File
from onert_train.formats.onnx.parsing.schema import (
    Entry,
)
from onert_train.formats.onnx.parsing.tensors import DataFiles
from onert_train.formats.onnx.walk import Context, trace
from onert_train.ir import Array, Graph, Shape, TensorType
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.ir.types import UNKNOWN
from onert_train.model.model import FileInfo, Model

_ANONYMOUS = ("", "?", "None", "-1")  # What exporters write for a size that they have no name for.


class OnnxSource(NamedTuple):
    file: File
    evaluate: HostEvaluator
    graph: Graph  # At any shapes. It tells export what is quantized.

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        with blaming(self.file.path, faults=(FileError,)):
            return trace_main(self.file, shapes, FileTracer(self.evaluate))

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        from onert_train.formats.onnx.export import export

        export(self.file, self.graph, weights, path, metadata)

    def metadata(self, name: str) -> bytes:
        with blaming(self.file.path):
            return _entries(self.file).get(name, b"")


def read(data: Array, path: Path, evaluate: HostEvaluator, data_files: DataFiles | None = None) -> Model:
    """`data_files` are those of an earlier version of the file, which may no longer be on the disk."""
    with blaming(path):
        file = File(data, path, data_files)
        signatures = tuple(_input_type(file, each).shape for each in _inputs(file))
        smallest = [tuple(1 if size == UNKNOWN else size for size in shape) for shape in signatures]
        graph = trace_at_any_size(
            lambda shapes: trace_main(file, _tied(file, shapes), FileTracer(evaluate)), smallest, signatures
        )
        entries = _entries(file)
    layers = tuple(layer.origin for layer in file.main.layers)
    dynamic_shapes = () if list(signatures) == smallest else signatures
    return Model(
        path.stem,
        graph,
        layers,
        OnnxSource(file, evaluate, graph),
        dynamic_shapes,
        file=FileInfo(tuple(file.data_files.paths), convention=Properties(graph, entries)),
    )


def _entries(file: File) -> dict[str, bytes]:
    return {key: bytes(entry.blob(Entry.VALUE)) for key, entry in file.properties()}


def _inputs(file: File) -> list[Declaration]:
    return [file.main.declarations[name] for name in file.main.inputs]


def _input_type(file: File, declared: Declaration) -> TensorType:
    """With UNKNOWN where the file leaves a size open."""
    try:
        dtype = declared.dtype
        if declared.sizes is None:
            raise UnsupportedError("the file must state how many axes it has")
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{file.path} cannot be given its input {declared.name!r}: {error}. Export it with another input."
        ) from None
    return TensorType(dtype, tuple(UNKNOWN if isinstance(size, str) else size for size in declared.sizes))


def _symbols(file: File, shapes: Sequence[Shape]) -> dict[str, set[int]]:
    """The sizes that these input shapes give to each named dimension."""
    sizes = defaultdict(set)
    for declared, shape in zip(_inputs(file), shapes, strict=True):
        for symbol, size in zip(declared.sizes or (), shape, strict=False):
            if isinstance(symbol, str) and symbol not in _ANONYMOUS:
                sizes[symbol].add(size)
    return sizes


def _tied(file: File, shapes: Sequence[Shape]) -> list[Shape]:
    """Trial shapes, made to agree wherever one name stands for several sizes."""
    smallest: dict[int | str, int] = {symbol: min(sizes) for symbol, sizes in _symbols(file, shapes).items()}
    return [
        tuple(map(smallest.get, declared.sizes or (), shape))
        for declared, shape in zip(_inputs(file), shapes, strict=True)
    ]


def trace_main(file: File, shapes: Sequence[Shape], tracer: FileTracer) -> Graph:
    symbols = {}
    for symbol, sizes in _symbols(file, shapes).items():
        if len(sizes) > 1:
            raise ShapeError(f"its size {symbol!r} cannot be both {min(sizes)} and {max(sizes)}")
        (symbols[symbol],) = sizes
    inputs = [
        tracer.input(TensorType(declared.dtype, tuple(shape)), declared.name)
        for declared, shape in zip(_inputs(file), shapes, strict=True)
    ]
    outputs = trace(Context(file, file.opsets, symbols, {}), tracer, {}, file.main, inputs)
    if not outputs:
        raise FileError("it has no outputs")
    return tracer.finish([output.index for output in outputs])
