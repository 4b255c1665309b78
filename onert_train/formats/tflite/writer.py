"""Writes a complete file from a graph that has no file behind it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.files.atomic import replacing
from onert_train.files.scratch import mapped_copy
from onert_train.formats.exporting.weights import checked_weights
from onert_train.formats.tflite.fusion import FusedLayer, fuse
from onert_train.formats.tflite.metadata.archive import ARCHIVE, placed
from onert_train.formats.tflite.metadata.convention import TFLiteMetadata
from onert_train.formats.tflite.operators import OPERATORS
from onert_train.formats.tflite.parsing import schema
from onert_train.formats.tflite.reader import TfliteSource
from onert_train.formats.wire.records import Record, serialize
from onert_train.ir import Array, Graph, Origin, Shape, TensorType
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.model.model import FileInfo, Model


def model_of(graph: Graph, name: str) -> Model:
    """The graph as a model whose layers are the operators that it is exported as."""
    layers, origins, operations = fuse(graph), [], list(graph.operations)
    for position, layer in enumerate(layers):
        output_name = graph.operands[layer.output].name or f"{layer.kind.lower()}:{position}"
        origins.append(Origin(position, layer.kind, output_name))
        for at in layer.operations:
            operations[at] = operations[at]._replace(origin=origins[-1])
    graph = graph.with_operations(operations)
    return Model(
        name,
        graph,
        tuple(origins),
        GraphSource(graph, layers, name),
        file=FileInfo(convention=TFLiteMetadata(graph, {})),
    )


class GraphSource(NamedTuple):
    graph: Graph
    layers: list[FusedLayer]
    name: str

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        return self.graph  # It has no open sizes.

    def export(self, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes] = {}) -> None:
        content = self.content(weights, schema.dialect_for(path), metadata)
        with replacing(path) as file:
            file.write(content)

    def as_file(self, evaluate: HostEvaluator) -> TfliteSource:
        data = mapped_copy([self.content({}, schema.TFLITE, {})], "the model")
        return TfliteSource(data, Path(self.name), evaluate, 0)

    def content(
        self, weights: Mapping[str, Array], dialect: schema.Dialect, metadata: Mapping[str, bytes]
    ) -> bytes:
        unwritable = [self.graph.operations[x.operations[0]] for x in self.layers if not x.is_writable]
        if unwritable:
            listed = ", ".join(
                f"{operation.op!r} (operator {operation.origin.position})" for operation in unwritable
            )
            raise UnsupportedError(
                f"there is no {dialect.suffix} form of {listed}. Build the model from other operations."
            )
        types = {x.name: x.type for x in self.graph.operands if x.name and x.data is not None}
        writer = _Writer(self.graph, checked_weights(weights, types), dialect)
        entries = {name: content for name, content in metadata.items() if name != ARCHIVE}
        content = serialize(writer.model(self.layers, self.name, entries), dialect.identifier)
        return content + placed(metadata.get(ARCHIVE, b""), len(content))

    def metadata(self, name: str) -> bytes:
        return b""


def options_fields(kind: str, **values: Any) -> dict[str, Any]:
    """Returns the fields of an Operator that hold these options."""
    if not (layout := OPERATORS[kind].options).tag:
        return {}
    return {"builtin_options_type": layout.tag, "builtin_options": Record(layout, **values)}


class _Writer:
    def __init__(self, graph: Graph, weights: Mapping[str, Array], dialect: schema.Dialect) -> None:
        self.graph = graph
        self.weights = weights
        self.dialect = dialect
        self.buffers = [Record(schema.BUFFER)]  # Buffer 0 stands for no data.
        self.tensors: list[Record] = []
        self.tensor_of: dict[int, int] = {}
        self.kinds: dict[str, int] = {}

    def model(self, layers: list[FusedLayer], name: str, metadata: Mapping[str, bytes]) -> Record:
        subgraph = Record(
            self.dialect.subgraph,
            inputs=[self._operand(operand, "input") for operand in self.graph.inputs],
            operators=[self._operator(layer) for layer in layers],
            outputs=[self._operand(operand, "output") for operand in self.graph.outputs],
            tensors=self.tensors,
            name=name,
        )
        entries = [
            Record(schema.METADATA, name=key, buffer=self._buffer(x)) for key, x in metadata.items() if x
        ]
        return Record(
            self.dialect.model,
            version=self.dialect.version,
            operator_codes=[Record(schema.OPERATOR_CODE, **self.dialect.code_of(x)) for x in self.kinds],
            subgraphs=[subgraph],
            description="onert-train",
            buffers=self.buffers,
            metadata=entries or None,
        )

    def _operator(self, layer: FusedLayer) -> Record:
        name = self.graph.operations[layer.operations[0]].origin.name
        return Record(
            schema.OPERATOR,
            opcode_index=self.kinds.setdefault(layer.kind, len(self.kinds)),
            inputs=[self._input(source, f"{name}/input:{at}") for at, source in enumerate(layer.inputs)],
            outputs=[self._operand(layer.output, name)],
            **options_fields(layer.kind, **layer.options),
        )

    def _input(self, source: int | Array | None, name: str) -> int:
        if source is None:
            return schema.ABSENT
        if isinstance(source, int):
            return self._operand(source, name)
        return self._tensor(TensorType.of(source), name, source)

    def _operand(self, index: int, default_name: str) -> int:
        if index not in self.tensor_of:
            operand = self.graph.operands[index]
            data = None if operand.data is None else self.weights.get(operand.name, operand.data)
            self.tensor_of[index] = self._tensor(operand.type, operand.name or default_name, data)
        return self.tensor_of[index]

    def _tensor(self, type: TensorType, name: str, data: Array | None) -> int:
        if (code := schema.TYPE_CODES.get(type.dtype)) is None:
            raise UnsupportedError(f"a {self.dialect.suffix} file cannot hold {name!r}, which is {type}")
        buffer = 0 if data is None else self._buffer(data.tobytes())
        self.tensors.append(
            Record(self.dialect.tensor, shape=type.shape, type=code, buffer=buffer, name=name, has_rank=True)
        )
        return len(self.tensors) - 1

    def _buffer(self, content: bytes) -> int:
        self.buffers.append(Record(schema.BUFFER, data=content))
        return len(self.buffers) - 1
