"""The graphs, nodes and functions of a file, parsed once however often they are traced."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.formats.importing.tracing import unique_names
from onert_train.formats.onnx.parsing.schema import (
    AttributeProto,
    Entry,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfo,
)
from onert_train.formats.onnx.parsing.tensors import DataFiles, Tensor, dtype_of
from onert_train.formats.wire.protobuf import Chunks, Message, integer_field, text_fields
from onert_train.ir import FLOAT32, Array, DType, Origin
from onert_train.ir.errors import FileError, UnsupportedError

_MAX_DEPTH = 32  # Protocol buffers themselves stop at about this many graphs inside each other.
_BIASED = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization")


class Kind(IntEnum):
    """The types of attribute that operators read."""

    FLOAT = 1
    INT = 2
    STRING = 3
    TENSOR = 4
    GRAPH = 5
    FLOATS = 6
    INTS = 7
    STRINGS = 8


class Attribute(NamedTuple):
    kind: int
    value: object
    reference: str  # In a function: the caller's attribute that stands here.


class Declaration(NamedTuple):
    """What the file says of a value's type."""

    name: str
    element_type: int  # 0 if it is no tensor, or not declared.
    sizes: tuple[int | str, ...] | None  # A symbol is a string, and an empty one is unknown.

    @property
    def dtype(self) -> DType:
        if not self.element_type:
            raise UnsupportedError("only tensors are supported, not sequences, maps or optional values")
        return dtype_of(self.element_type)


class Layer(NamedTuple):
    """A NodeProto."""

    message: Message
    origin: Origin  # Within its own graph. The kind starts with the domain, unless that is ONNX's own.
    domain: str
    overload: str
    inputs: tuple[str, ...]  # An absent one is empty.
    outputs: tuple[str, ...]
    attributes: dict[str, Attribute]
    captured: tuple[str, ...]  # The outer names that its graphs read.


class Initializer:
    """A stored tensor that can be a weight."""

    def __init__(self, name: str, tensor: Tensor, alias: Layer | None = None) -> None:
        self.name = name  # `File` makes it unique among all graphs.
        self.tensor = tensor
        self.alias = alias  # The Constant node that holds it, or the Identity node that stands for it.

    @property
    def is_shared(self) -> bool:
        """Tells whether `tensor` is stored for another weight."""
        return self.alias is not None and self.alias.origin.kind == "Identity"

    @cached_property
    def array(self) -> Array:
        return self.tensor.array()

    @cached_property
    def is_uniform(self) -> bool:
        """Tells whether it holds one float throughout."""
        try:
            flat = self.array.reshape(-1)
        except UnsupportedError:
            return False
        # The first elements rule out most weights without reading more.
        return flat.dtype.kind == "f" and all(np.all(part == flat[:1]) for part in (flat[:64], flat))


class Body:
    """A graph, or a function's nodes."""

    def __init__(
        self,
        label: str,
        layers: list[Layer],
        inputs: list[str],
        outputs: list[str],
        initializers: dict[str, Initializer],
        declarations: list[Declaration],
    ) -> None:
        self.label, self.layers, self.inputs, self.outputs = label, layers, inputs, outputs
        self.initializers = initializers
        self.declarations = {each.name: each for each in declarations}
        if len(set(inputs)) != len(inputs):
            raise FileError(f"{label} lists one input twice")
        reads = [name for layer in layers for name in (*layer.inputs, *layer.captured)]
        self.read = dict.fromkeys(filter(None, (*reads, *outputs)))
        own = {*inputs, *initializers, *(name for layer in layers for name in layer.outputs)}
        self.captured = [name for name in self.read if name not in own]
        self.work = len(layers) + len(reads)


class Function(NamedTuple):
    body: Body
    opsets: dict[str, int]
    defaults: dict[str, Attribute]


class File:
    def __init__(self, data: Array, path: Path, data_files: DataFiles | None = None) -> None:
        self.path = path
        self.root = Message(data.data)
        self.data_files = data_files or DataFiles(path)
        self.tensors: list[Tensor] = []  # All that it stores, attributes included.
        self._initializers: list[Initializer] = []
        self._graphs = 0
        if not self.root.has(ModelProto.GRAPH):
            raise FileError("it has no graph")
        self.opsets = _opsets(self.root.children(ModelProto.OPSET_IMPORT))
        self.main = self._graph(self.root.child(ModelProto.GRAPH), 0)
        self.functions = dict(map(self._function, self.root.children(ModelProto.FUNCTIONS)))
        names = unique_names((each.name for each in self._initializers), "initializer")
        self.constants = dict(zip(names, self._initializers, strict=True))
        for name, initializer in self.constants.items():
            initializer.name = name

    def properties(self) -> list[tuple[str, Message]]:
        """Lists the metadata entries with their keys."""
        return [(each.text(Entry.KEY), each) for each in self.root.children(ModelProto.METADATA_PROPS)]

    def _tensor(self, message: Message) -> Tensor:
        self.tensors.append(Tensor(message, self.data_files))
        return self.tensors[-1]

    def _graph(self, message: Message, depth: int) -> Body:
        if depth > _MAX_DEPTH:
            raise FileError(f"its graphs are nested more than {_MAX_DEPTH} deep")
        label = f"subgraph {self._graphs}" if depth else "the graph"
        self._graphs += 1
        tensors = list(map(self._tensor, message.children(GraphProto.INITIALIZER)))
        initializers = {tensor.name: Initializer(tensor.name, tensor) for tensor in tensors}
        if len(initializers) != len(tensors):
            raise FileError(f"{label} has two initializers of one name")
        if message.has(GraphProto.SPARSE_INITIALIZER):
            raise UnsupportedError(f"{self.path} has sparse initializers. Export it with dense ones.")
        self._initializers += initializers.values()
        layers = self._layers(message.children(GraphProto.NODE), depth)
        aliases = list(_deduplicated(layers, initializers))
        aliases += [
            Initializer(x.outputs[0], tensor, x)
            for x, tensor in _parameter_nodes(layers, tensors)
            if x.outputs[0] not in initializers
        ]
        self._initializers += aliases
        initializers.update((alias.name, alias) for alias in aliases)
        inputs, outputs, inner = (
            list(map(_declaration, message.children(field)))
            for field in (GraphProto.INPUT, GraphProto.OUTPUT, GraphProto.VALUE_INFO)
        )
        # Old files list the initializers as inputs too.
        given = [each.name for each in inputs if each.name not in initializers]
        results = [each.name for each in outputs]
        return Body(label, layers, given, results, initializers, [*inner, *outputs, *inputs])

    def _function(self, message: Message) -> tuple[tuple[str, str], Function]:
        kind = _kind(_domain(message.text(FunctionProto.DOMAIN)), message.text(FunctionProto.NAME))
        layers = self._layers(message.children(FunctionProto.NODE), 0)
        inputs, outputs = message.texts(FunctionProto.INPUT), message.texts(FunctionProto.OUTPUT)
        body = Body(f"function {kind!r}", layers, inputs, outputs, {}, [])
        opsets = self.opsets | _opsets(message.children(FunctionProto.OPSET_IMPORT))
        return (kind, message.text(FunctionProto.OVERLOAD)), Function(
            body, opsets, self._attributes(message.children(FunctionProto.ATTRIBUTE_PROTO), 0)
        )

    def _layers(self, nodes: list[Message], depth: int) -> list[Layer]:
        layers = []
        for position, node in enumerate(nodes):
            inputs, outputs = tuple(node.texts(NodeProto.INPUT)), tuple(node.texts(NodeProto.OUTPUT))
            domain, overload = _domain(node.text(NodeProto.DOMAIN)), node.text(NodeProto.OVERLOAD)
            name = node.text(NodeProto.NAME) or "".join(outputs[:1])
            origin = Origin(position, _kind(domain, node.text(NodeProto.OP_TYPE)), name)
            attributes = self._attributes(node.children(NodeProto.ATTRIBUTE), depth)
            graphs = [each.value for each in attributes.values() if isinstance(each.value, Body)]
            captured = tuple(dict.fromkeys(name for graph in graphs for name in graph.captured))
            layers.append(Layer(node, origin, domain, overload, inputs, outputs, attributes, captured))
        return [x._replace(origin=x.origin._replace(position=at)) for at, x in enumerate(_in_order(layers))]

    def _attributes(self, messages: list[Message], depth: int) -> dict[str, Attribute]:
        return {
            each.text(AttributeProto.NAME): Attribute(
                each.integer(AttributeProto.TYPE),
                self._attribute_value(each, depth),
                each.text(AttributeProto.REF_ATTR_NAME),
            )
            for each in messages
        }

    def _attribute_value(self, message: Message, depth: int) -> object:
        match message.integer(AttributeProto.TYPE):
            case Kind.FLOAT:
                return [0.0, *message.reals(AttributeProto.FLOAT, FLOAT32).tolist()][-1]
            case Kind.INT:
                return message.integer(AttributeProto.INT)
            case Kind.STRING:
                return message.text(AttributeProto.STRING)
            case Kind.TENSOR:
                return self._tensor(message.child(AttributeProto.TENSOR))
            case Kind.GRAPH:
                return self._graph(message.child(AttributeProto.GRAPH), depth + 1)
            case Kind.FLOATS:
                return message.reals(AttributeProto.FLOATS, FLOAT32).tolist()
            case Kind.INTS:
                return message.integers(AttributeProto.INTS)
            case Kind.STRINGS:
                return message.texts(AttributeProto.STRINGS)
        return None


def _deduplicated(layers: list[Layer], initializers: dict[str, Initializer]) -> Iterator[Initializer]:
    """Returns the weights that PyTorch stored as an Identity of another, because they were equal.

    Weights that hold one number throughout, like the ones and zeros of new layers, are equal by chance. Any
    others are equal because they are one weight.
    """
    for layer in layers:
        if layer.origin.kind != "Identity" or len(layer.inputs) != 1 or len(layer.outputs) != 1:
            continue
        source, (name,) = initializers.get(layer.inputs[0]), layer.outputs
        if source is not None and name and name not in initializers and source.is_uniform:
            yield Initializer(name, source.tensor, layer)


def _parameter_nodes(layers: Sequence[Layer], initializers: Iterable[Tensor]) -> list[tuple[Layer, Tensor]]:
    """Lists a graph's Constant nodes if they hold its parameters. Among initializers, they hold only literals."""
    nodes = {
        layer.outputs[0]: (layer, value.value)
        for layer in layers
        if layer.origin.kind == "Constant" and len(layer.outputs) == len(layer.attributes) == 1
        if layer.outputs[0] and (value := layer.attributes.get("value")) and isinstance(value.value, Tensor)
    }
    # A new head adds initializers, which may outweigh the rest.
    holds_a_layer = any(
        layer.origin.kind in _BIASED and len(layer.inputs) > 2 and all(x in nodes for x in layer.inputs[1:])
        for layer in layers
    )
    holds_most = _matrix_elements(tensor for _, tensor in nodes.values()) > _matrix_elements(initializers)
    return list(nodes.values()) if holds_a_layer or holds_most else []


def _matrix_elements(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        with suppress(UnsupportedError):
            type = tensor.type
            total += type.size if type.rank > 1 and (type.is_float or type.dtype.name.endswith("int8")) else 0
    return total


def _in_order(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Yields each node after those that it reads, as ONNX Runtime does. A file in order keeps its own."""
    writers = {name: at for at, layer in enumerate(layers) for name in layer.outputs if name}
    started: set[int] = set()
    done: set[int] = set()
    pending = list(reversed(range(len(layers))))  # Not recursion, which a long chain would overflow.
    while pending:
        layer = layers[at := pending[-1]]
        needed = {writers[name] for name in (*layer.inputs, *layer.captured) if name in writers} - done
        if needed and at in started:
            raise FileError(f"{layer.origin} depends on its own result")
        started.add(at)
        pending += sorted(needed, reverse=True)
        if not needed and pending.pop() not in done:
            done.add(at)
            yield layer


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _kind(domain: str, name: str) -> str:
    return f"{domain}:{name}" if domain else name


def _opsets(entries: list[Message]) -> dict[str, int]:
    return {_domain(entry.text(Entry.KEY)): entry.integer(Entry.VALUE) for entry in entries}


def integer_attribute(name: str, value: int | Sequence[int]) -> Chunks:
    """Returns the fields of a new AttributeProto."""
    if isinstance(value, int):
        type, numbers = Kind.INT, [integer_field(AttributeProto.INT, value)]
    else:
        type, numbers = Kind.INTS, [integer_field(AttributeProto.INTS, each) for each in value]
    return [*text_fields(AttributeProto.NAME, name), *numbers, integer_field(AttributeProto.TYPE, type)]


def tensor_type(value_info: Message) -> Message:
    return value_info.child(ValueInfo.TYPE).child(ValueInfo.TENSOR_TYPE)


def _declaration(value_info: Message) -> Declaration:
    tensor = tensor_type(value_info)
    sizes = tuple(
        size if (size := each.integer(ValueInfo.DIM_VALUE, -1)) >= 0 else each.text(ValueInfo.DIM_PARAM)
        for each in tensor.child(ValueInfo.SHAPE).children(ValueInfo.DIM)
    )
    name, element_type = value_info.text(ValueInfo.NAME), tensor.integer(ValueInfo.ELEM_TYPE)
    return Declaration(name, element_type, sizes if tensor.has(ValueInfo.SHAPE) else None)
