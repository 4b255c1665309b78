"""The graphs, nodes and functions of a file, parsed once however often they are traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.formats.importing.tracing import unique_names
from onert_train.formats.onnx.constant_nodes import parameter_nodes
from onert_train.formats.onnx.order import in_order
from onert_train.formats.onnx.tensors import DataFileError, DataFiles, Tensor, dtype_of
from onert_train.formats.onnx.wire import Message
from onert_train.ir import FLOAT32, Array, DType, Origin
from onert_train.ir.errors import FileError, GraphError, UnsupportedError
from onert_train.ir.limits import enough_memory

METADATA_PROPS = 14  # The field of a ModelProto.
_MAX_DEPTH = 32  # Protocol buffers themselves stop at about this many graphs inside each other.


class GraphProto(IntEnum):
    NODE = 1
    INITIALIZER = 5
    INPUT = 11
    OUTPUT = 12
    VALUE_INFO = 13
    SPARSE_INITIALIZER = 15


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
        """Whether `tensor` is stored for another weight."""
        return self.alias is not None and self.alias.origin.kind == "Identity"

    @cached_property
    def array(self) -> Array:
        return self.tensor.array()

    @cached_property
    def is_uniform(self) -> bool:
        """Whether it holds one float throughout."""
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
        if not self.root.has(7):
            raise FileError("it has no graph")
        self.opsets = _opsets(self.root.children(8))
        self.main = self._graph(self.root.child(7), 0)
        self.functions = dict(map(self._function, self.root.children(25)))
        names = unique_names((each.name for each in self._initializers), "initializer")
        self.constants = dict(zip(names, self._initializers, strict=True))
        for name, initializer in self.constants.items():
            initializer.name = name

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
            for x, tensor in parameter_nodes(layers, tensors)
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
        kind = _kind(_domain(message.text(10)), message.text(1))
        layers = self._layers(message.children(7), 0)
        body = Body(f"function {kind!r}", layers, message.texts(4), message.texts(5), {}, [])
        opsets = self.opsets | _opsets(message.children(9))
        return (kind, message.text(13)), Function(body, opsets, self._attributes(message.children(11), 0))

    def _layers(self, nodes: list[Message], depth: int) -> list[Layer]:
        layers = []
        for position, node in enumerate(nodes):
            inputs, outputs, domain = tuple(node.texts(1)), tuple(node.texts(2)), _domain(node.text(7))
            origin = Origin(position, _kind(domain, node.text(4)), node.text(3) or "".join(outputs[:1]))
            attributes = self._attributes(node.children(5), depth)
            graphs = [each.value for each in attributes.values() if isinstance(each.value, Body)]
            captured = tuple(dict.fromkeys(name for graph in graphs for name in graph.captured))
            layers.append(Layer(node, origin, domain, node.text(8), inputs, outputs, attributes, captured))
        return [x._replace(origin=x.origin._replace(position=at)) for at, x in enumerate(in_order(layers))]

    def _attributes(self, messages: list[Message], depth: int) -> dict[str, Attribute]:
        return {
            each.text(1): Attribute(each.integer(20), self._attribute_value(each, depth), each.text(21))
            for each in messages
        }

    def _attribute_value(self, message: Message, depth: int) -> object:
        match message.integer(20):
            case Kind.FLOAT:
                return [0.0, *message.reals(2, FLOAT32).tolist()][-1]
            case Kind.INT:
                return message.integer(3)
            case Kind.STRING:
                return message.text(4)
            case Kind.TENSOR:
                return self._tensor(message.child(5))
            case Kind.GRAPH:
                return self._graph(message.child(6), depth + 1)
            case Kind.FLOATS:
                return message.reals(7, FLOAT32).tolist()
            case Kind.INTS:
                return message.integers(8)
            case Kind.STRINGS:
                return message.texts(9)
        return None


def _deduplicated(layers: list[Layer], initializers: dict[str, Initializer]) -> Iterator[Initializer]:
    """The weights that PyTorch stored as an Identity of another, because they were equal.

    Weights that hold one number throughout, like the ones and zeros of new layers, are equal by chance. Any
    others are equal because they are one weight.
    """
    for layer in layers:
        if layer.origin.kind != "Identity" or len(layer.inputs) != 1 or len(layer.outputs) != 1:
            continue
        source, (name,) = initializers.get(layer.inputs[0]), layer.outputs
        if source is not None and name and name not in initializers and source.is_uniform:
            yield Initializer(name, source.tensor, layer)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _kind(domain: str, name: str) -> str:
    return f"{domain}:{name}" if domain else name


def _opsets(entries: list[Message]) -> dict[str, int]:
    return {_domain(entry.text(1)): entry.integer(2) for entry in entries}


def _declaration(value_info: Message) -> Declaration:
    tensor = value_info.child(2).child(1)
    sizes = tuple(
        size if (size := dimension.integer(1, -1)) >= 0 else dimension.text(2)
        for dimension in tensor.child(2).children(1)
    )
    return Declaration(value_info.text(1), tensor.integer(1), sizes if tensor.has(2) else None)


@contextmanager
def blaming(path: Path, faults: tuple[type[Exception], ...] = (FileError, GraphError)) -> Iterator[None]:
    """Reports whatever is wrong inside the block as a fault of the file."""
    try:
        with enough_memory(str(path)):
            yield
    except DataFileError:
        raise
    except faults as error:
        raise FileError(f"{path} is damaged or not valid: {error}. Copy or export the model again.") from None
