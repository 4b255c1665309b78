"""Writes a complete file from a graph that has no file behind it, fusing operations as the converter does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onert_train.files.atomic import replacing
from onert_train.files.scratch import mapped_copy
from onert_train.formats.exporting.weights import checked_weights
from onert_train.formats.tflite.metadata.archive import ARCHIVE, placed
from onert_train.formats.tflite.metadata.convention import TFLiteMetadata
from onert_train.formats.tflite.operators import OPERATORS
from onert_train.formats.tflite.operators.arithmetic import BINARY, REDUCTIONS, UNARY
from onert_train.formats.tflite.parsing import schema
from onert_train.formats.tflite.parsing.schema import CLIPS, SAME, VALID
from onert_train.formats.tflite.reader import TfliteSource
from onert_train.formats.wire.flatbuffer import Record, serialize
from onert_train.ir import INT32, Array, Graph, Operation, Origin, Shape, TensorType
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.op import HostEvaluator
from onert_train.model.model import FileInfo, Model
from onert_train.ops.convolution import Conv2D, DepthwiseConv2D
from onert_train.ops.elementwise import BiasAdd, Clip
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Concat, Pad, Reshape, Transpose
from onert_train.ops.pooling import AveragePool2D, MaxPool2D
from onert_train.ops.reduction import Reduction, Softmax
from onert_train.ops.window import Sliding, image_size

_KINDS: dict[type, str] = {
    Conv2D: "CONV_2D",
    DepthwiseConv2D: "DEPTHWISE_CONV_2D",
    MaxPool2D: "MAX_POOL_2D",
    AveragePool2D: "AVERAGE_POOL_2D",
    BiasAdd: "ADD",
    **{type(op): kind for kind, (op, _) in BINARY.items()},
    **{op: kind for kind, op in REDUCTIONS.items()},
}
_UNARY_KINDS = {op: kind for kind, op in UNARY.items()}
_ACTIVATIONS = {Clip(low, high): code for code, (_, low, high) in CLIPS.items()}
_TAKE_BIAS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_TAKE_ACTIVATION = (*_TAKE_BIAS, *BINARY, "MAX_POOL_2D", "AVERAGE_POOL_2D")


def model_of(graph: Graph, name: str) -> Model:
    """Returns the graph as a model whose layers are the operators that it is exported as."""
    layers, origins, operations = _fuse(graph), [], list(graph.operations)
    for position, layer in enumerate(layers):
        output_name = graph.operands[layer.output].name or f"{layer.kind.lower()}:{position}"
        origins.append(Origin(position, layer.kind, output_name))
        for at in layer.operations:
            operations[at] = operations[at]._replace(origin=origins[-1])
    graph = graph.with_operations(operations)
    file = FileInfo(convention=TFLiteMetadata(graph, {}))
    return Model(name, graph, tuple(origins), GraphSource(graph, layers, name), file=file)


class GraphSource(NamedTuple):
    graph: Graph
    layers: list[FusedLayer]
    name: str

    def trace(self, shapes: Sequence[Shape]) -> Graph:
        return self.graph  # It has no dynamic dimensions.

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


@dataclass
class FusedLayer:
    """One operator of the file."""

    kind: str
    inputs: list[int | Array | None]  # An operand, a constant that only the file has, or an absent input.
    options: dict[str, Any] = field(default_factory=dict)
    operations: list[int] = field(default_factory=list)  # The positions of those that it computes.
    output: int = -1
    is_writable: bool = True


def _fuse(graph: Graph) -> list[FusedLayer]:
    """Returns the layers, in an order in which they can run."""
    layers: dict[int, FusedLayer] = {}  # By output, so that a layer that grows moves behind its new inputs.
    for position, operation in enumerate(graph.operations):
        first = operation.inputs[0] if operation.inputs else -1
        if _is_private(graph, layers, first) and _absorb(graph, layers, layers[first], operation):
            layer = layers.pop(first)
        else:
            layer = _layer(graph, operation) or FusedLayer(operation.op.name, [], is_writable=False)
        layer.operations.append(position)
        layer.output = operation.outputs[0]
        layers[layer.output] = layer
    return list(layers.values())


def _is_private(graph: Graph, layers: dict[int, FusedLayer], operand: int) -> bool:
    """Tells whether the operand is a layer's output that can vanish inside a larger one."""
    return operand in layers and len(graph.users[operand]) == 1 and operand not in graph.outputs


def _absorb(graph: Graph, layers: dict[int, FusedLayer], layer: FusedLayer, operation: Operation) -> bool:
    """Extends `layer` by the operation that reads its output, if the operator has an option for that."""
    op, last = operation.op, graph.operations[layer.operations[-1]].op
    if isinstance(op, BiasAdd) and layer.kind in _TAKE_BIAS and not isinstance(last, BiasAdd | Clip):
        layer.inputs[2] = operation.inputs[1]
        return True
    if isinstance(op, Clip) and op in _ACTIVATIONS and layer.kind in _TAKE_ACTIVATION:
        if isinstance(last, Clip):
            return False
        layer.options["fused_activation_function"] = _ACTIVATIONS[op]
        return True
    if isinstance(op, Reshape) and isinstance(last, Reduction) and layer.is_writable:
        shape = graph.operands[layer.output].type.shape
        layer.options["keep_dims"] = op.shape != tuple(np.delete(shape, last.axes).tolist())
        return not layer.options["keep_dims"]
    if isinstance(op, Reshape) and isinstance(last, MatMul) and layer.is_writable:
        return _absorb_rows(graph, layers, layer, op)
    return False


def _absorb_rows(graph: Graph, layers: dict[int, FusedLayer], dense: FusedLayer, after: Reshape) -> bool:
    """Absorbs the Reshape into rows and the one back, which surround a dense layer on another rank than 2."""
    rows, weights = graph.operations[dense.operations[0]].inputs
    if not _is_private(graph, layers, rows) or layers[rows].kind != "RESHAPE":
        return False
    (x,) = graph.operations[layers[rows].operations[0]].inputs
    shape, (units, depth) = graph.operands[x].type.shape, graph.operands[weights].type.shape
    if shape[-1:] != (depth,) or after.shape != (*shape[:-1], units):
        return False
    dense.inputs[0] = x
    dense.options["keep_num_dims"] = True
    dense.operations[:0] = layers.pop(rows).operations
    return True


def _layer(graph: Graph, operation: Operation) -> FusedLayer | None:
    op, inputs, types = operation.op, operation.inputs, graph.types(operation.inputs)
    if op in _UNARY_KINDS:
        return FusedLayer(_UNARY_KINDS[op], [*inputs])
    match op:
        case Sliding() if type(op) in _KINDS:
            return _sliding_layer(graph, operation, op)
        case MatMul(transpose_a=False, transpose_b=True) if types[0].rank == types[1].rank == 2:
            return FusedLayer("FULLY_CONNECTED", [*inputs, None])
        case Reduction() if type(op) in _KINDS:
            return FusedLayer(_KINDS[type(op)], [*inputs, np.array(op.axes, INT32)], {"keep_dims": True})
        case Softmax() if op.axis == types[0].rank - 1:
            return FusedLayer("SOFTMAX", [*inputs], {"beta": 1.0})
        case Reshape():
            return FusedLayer("RESHAPE", [*inputs, np.array(op.shape, INT32)], {"new_shape": op.shape})
        case Transpose():
            return FusedLayer("TRANSPOSE", [*inputs, np.array(op.order, INT32)])
        case Concat():
            return FusedLayer("CONCATENATION", [*inputs], {"axis": op.axis})
        case Pad(fill=0):
            return FusedLayer("PAD", [*inputs, np.array(op.widths, INT32)])
        case Pad():
            return FusedLayer(
                "PADV2", [*inputs, np.array(op.widths, INT32), np.array(op.fill, types[0].dtype)]
            )
    return FusedLayer(_KINDS[type(op)], [*inputs]) if type(op) in _KINDS else None


def _sliding_layer(graph: Graph, operation: Operation, op: Sliding) -> FusedLayer | None:
    window, (x, y) = op.window, graph.types((operation.inputs[0], *operation.outputs))
    is_padded = window.padding != ((0, 0), (0, 0))
    if is_padded and window != window.same(image_size(x)):
        return None
    options = {"padding": SAME if is_padded else VALID}
    options["stride_h"], options["stride_w"] = window.stride
    layer = FusedLayer(_KINDS[type(op)], [*operation.inputs], options)
    if isinstance(op, MaxPool2D | AveragePool2D):
        options["filter_height"], options["filter_width"] = window.size
        return layer if window.dilation == (1, 1) else None
    options["dilation_h_factor"], options["dilation_w_factor"] = window.dilation
    if isinstance(op, DepthwiseConv2D):
        options["depth_multiplier"] = y.shape[3] // x.shape[3]
    layer.inputs.append(np.zeros(y.shape[3], y.dtype))  # The runtimes want a bias.
    return layer
