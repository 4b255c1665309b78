"""Restructures the main graph of an .onnx file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onert_train.files.scratch import mapped_copy
from onert_train.formats.exporting.editor import (
    BIAS,
    COUNT_GUARD,
    KERNEL,
    FileEditor,
    Pooling,
    Role,
    free_name,
)
from onert_train.formats.importing.tracing import FileTracer
from onert_train.formats.onnx.file import METADATA_PROPS, GraphProto, Kind, Layer
from onert_train.formats.onnx.reader import FileSource, read, trace_main
from onert_train.formats.onnx.tensors import CODES, tensor_content
from onert_train.formats.onnx.wire import Chunks, Message, bytes_field, edited, integer_field, spliced
from onert_train.ir import FLOAT32, INT64, Array, DType, Shape
from onert_train.ir.quantization import Quantization
from onert_train.model.metadata import ENTRY
from onert_train.model.model import Model

_ROLES = {
    **dict.fromkeys(("Gemm", "Conv"), Role.LAYER),
    **dict.fromkeys(("Cast", "Identity", "Unsqueeze"), Role.RELAY),
    "MatMul": Role.PRODUCT,
    "Add": Role.ADD,
    "Concat": Role.JOIN,
    "Reshape": Role.RESHAPE,
    "Sigmoid": Role.SIGMOID,
}
# From these opsets on, the axes are an input and no attribute.
_AXES_AS_INPUT = {"ReduceMean": 18, "ReduceSum": 13, "Unsqueeze": 13}


@dataclass(eq=False)
class _Node:
    kind: str
    inputs: list[str]
    outputs: Sequence[str]
    attributes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)  # Besides those of `old`.
    old: Layer | None = None

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *(self.old.captured if self.old else ())]

    def content(self) -> Chunks:
        if self.old is None:
            fields = [*_texts(1, self.inputs), *_texts(2, self.outputs), *_texts(3, self.outputs)]
            chunks = [*fields, *_texts(4, [self.kind])]
        else:
            changes = {1: _texts(1, self.inputs)} if tuple(self.inputs) != self.old.inputs else {}
            changes |= {4: _texts(4, [self.kind])} if self.kind != self.old.origin.kind else {}
            chunks = edited(self.old.message, changes)
        for name, value in self.attributes.items():
            kind, number, values = (Kind.INT, 3, [value]) if isinstance(value, int) else (Kind.INTS, 8, value)
            numbers = [integer_field(number, each) for each in values]
            chunks += bytes_field(5, [*_texts(1, [name]), *numbers, integer_field(20, kind)])
        return chunks


class OnnxEditor(FileEditor[str]):
    def __init__(self, source: FileSource, shapes: Sequence[Shape]) -> None:
        self._source, self._main = source, source.file.main
        main, tracer = self._main, FileTracer(source.evaluate)
        layers = [
            (_ROLES.get(x.origin.kind, Role.OTHER), (*x.inputs, *x.captured), x.outputs) for x in main.layers
        ]
        # With the dead operations too: a QuantizeLinear is one, and must follow its DequantizeLinear.
        graph = trace_main(source.file, shapes, tracer).with_operations(tracer.operations)
        super().__init__(tracer, graph, main.inputs, layers)
        self._old = [_Node(x.origin.kind, list(x.inputs), x.outputs, old=x) for x in main.layers]
        self._nodes, self._outputs = list(self._old), list(main.outputs)
        self._arrays: dict[str, Array] = {}  # The new initializers.
        self._dropped: set[str] = set()  # Of the file's own names.
        self._resized: dict[str, tuple[int, int, int]] = {}  # The rank, an axis and its size.
        self._new_output = Chunks()

    def set_input(
        self, node: int, slot: int, array: Array, quantization: Quantization | None = None, name: str = ""
    ) -> str:
        reader = self._old[node]
        reader.inputs += [""] * (slot + 1 - len(reader.inputs))
        old, reader.inputs[slot] = reader.inputs[slot], ""
        self._drop_unread([old])
        stored = quantization.stored(array) if quantization else array
        reader.inputs[slot] = name = self._constant(stored, name or "head/input")
        if quantization:
            shape, attributes = quantization.scale.shape, {}
            if shape:
                attributes["axis"] = int(np.argmax(shape))
            scale, zero_point = (
                x.reshape(-1 if shape else ()) for x in (quantization.scale, quantization.zero_point)
            )
            parameters = [
                self._constant(scale, f"{name}/scale"),
                self._constant(zero_point.astype(quantization.dtype), f"{name}/zero_point"),
            ]
            reader.inputs[slot] = real = self._name(f"{name}/real")
            dequantizer = _Node("DequantizeLinear", [name, *parameters], [real], attributes)
            self._nodes.insert(self._nodes.index(reader), dequantizer)
        return name

    def resize(self, node: int, axis: int, size: int) -> None:
        operand = self.nodes[node].output
        assert operand is not None
        self._resized[self._old[node].outputs[0]] = self.graph.operands[operand].type.rank, axis, size

    def set_range(self, node: int, low: Array, high: Array) -> None:
        own = self.nodes[node]
        integers = {"QuantizeLinear": own.output, "DequantizeLinear": own.inputs[0]}.get(self._old[node].kind)
        if integers is not None and own.inputs[1] is not None:
            dtype, real = (type.dtype for type in self.graph.types((integers, own.inputs[1])))
            new = Quantization(dtype, np.ones((), FLOAT32), np.zeros((), FLOAT32)).spanning(low, high)
            self.set_input(node, 1, new.scale.astype(real), name="logits/scale")
            self.set_input(node, 2, new.zero_point.astype(dtype), name="logits/zero_point")

    def use_softmax(self, node: int) -> None:
        operand = self.nodes[node].output
        assert operand is not None
        # Old opsets take no negative axis.
        self._old[node].kind = "Softmax"
        self._old[node].attributes = {"axis": self.graph.operands[operand].type.rank - 1}

    def append_head(self, features: int, pooling: Pooling, kernel: Array, bias: Array) -> list[str]:
        x, old_outputs, type = self._key(features), self._outputs, self.graph.operands[features].type
        self._outputs = [x]
        self._drop_unread(old_outputs)
        batch = self._batch(x, type.shape[0])
        if type.dtype != FLOAT32:
            x = self._append("Cast", [x], to=CODES[FLOAT32])
        if pooling.takes_first:
            x = self._append(
                "Gather", [x, self._constant(np.zeros((), INT64), "head/first")], axis=pooling.axes[0]
            )
        elif pooling.mask is not None:
            mask = self._append("Cast", [self._main.inputs[pooling.mask]], to=CODES[FLOAT32])
            mask = self._along("Unsqueeze", mask, (pooling.channel,))
            total = self._along("ReduceSum", self._append("Mul", [x, mask]), pooling.axes, keepdims=0)
            count = self._along("ReduceSum", mask, pooling.axes, keepdims=0)
            x = self._append(
                "Div", [total, self._append("Add", [count, self._constant(COUNT_GUARD, "head/guard")])]
            )
        elif pooling.axes:
            x = self._along("ReduceMean", x, pooling.axes, keepdims=0)
        weights = [self._constant(kernel, KERNEL), self._constant(bias, BIAS)]
        self._outputs = [self._append("Gemm", [x, *weights], "logits", transB=1)]
        self._new_output = _declaration(GraphProto.OUTPUT, self._outputs[0], FLOAT32, (batch, len(bias)))
        return weights

    def finish(self) -> Model:
        file = self._source.file
        graph = file.root.child(7)
        kept = [x for x in graph.children(GraphProto.INITIALIZER) if x.text(8) not in self._dropped]
        tensors = [*(edited(x, {}) for x in kept), *(tensor_content(*x) for x in self._arrays.items())]
        fields: dict[int, Chunks] = {
            GraphProto.NODE: _repeated(GraphProto.NODE, [node.content() for node in self._nodes]),
            GraphProto.INITIALIZER: _repeated(GraphProto.INITIALIZER, tensors),
        }
        for number in (GraphProto.INPUT, GraphProto.OUTPUT, GraphProto.VALUE_INFO):
            declared = [self._declared(x) for x in graph.children(number) if x.text(1) not in self._dropped]
            fields[number] = _repeated(number, declared)
        fields[GraphProto.OUTPUT] = self._new_output or fields[GraphProto.OUTPUT]
        if file.root.integer(1) < 4:  # These versions must list every initializer as an input.
            for name, array in self._arrays.items():
                fields[GraphProto.INPUT] += _declaration(GraphProto.INPUT, name, array.dtype, array.shape)
        stale = [(x, Chunks()) for x in file.root.children(METADATA_PROPS) if x.text(1) == ENTRY]
        data = mapped_copy(
            spliced(file.root, [(graph, bytes_field(7, edited(graph, fields))), *stale]), "the changed model"
        )
        return read(data, file.path, self._source.evaluate, file.data_files)

    def _declared(self, value_info: Message) -> Chunks:
        shape = value_info.child(2).child(1).child(2)
        rank, axis, size = self._resized.get(value_info.text(1), (-1, 0, 0))
        if len(dimensions := shape.children(1)) != rank:
            return edited(value_info, {})
        new = edited(dimensions[axis], {1: [integer_field(1, size)], 2: []})
        return spliced(value_info, [(dimensions[axis], bytes_field(1, new))])

    def _batch(self, features: str, traced: int) -> int | str:
        """What to declare for axis 0 of the new output."""
        declarations = self._main.declarations
        for name in (features, *self._main.inputs[:1]):
            sizes = declarations[name].sizes if name in declarations else None
            if sizes and (isinstance(sizes[0], str) or sizes[0] == traced):
                return sizes[0]
        return ""

    def _drop_unread(self, names: Sequence[str]) -> None:
        """Removes what gives these values, and all that serves only them."""
        reads = Counter(
            [*self._outputs, *self._main.inputs, "", *(x for node in self._nodes for x in node.reads)]
        )
        makers, pending = {name: node for node in self._nodes for name in node.outputs}, list(names)
        while pending:
            name = pending.pop()
            node = makers.get(name)
            if node is None and not reads[name]:
                self._arrays.pop(name, None)
                self._dropped.add(name)
            elif node in self._nodes and not any(reads[x] for x in node.outputs if x):
                self._nodes.remove(node)
                self._dropped.update(node.outputs)
                reads.subtract(filter(None, node.reads))
                pending += node.reads

    def _name(self, stem: str) -> str:
        main = self._main
        old = {*self._source.file.constants, *main.declarations, *main.initializers} - self._dropped
        nodes = [(*node.outputs, node.old.origin.name if node.old else "") for node in self._nodes]
        return free_name(stem, {*old, *self._arrays, *(name for names in nodes for name in names)})

    def _constant(self, array: Array, stem: str) -> str:
        self._arrays[name := self._name(stem)] = array
        return name

    def _append(
        self, kind: str, inputs: list[str], name: str = "", /, **attributes: int | Sequence[int]
    ) -> str:
        name = self._name(name or f"head/{kind}")
        self._nodes.append(_Node(kind, inputs, [name], attributes))
        return name

    def _along(self, kind: str, x: str, axes: Sequence[int], **attributes: int) -> str:
        if self._source.file.opsets.get("", 0) < _AXES_AS_INPUT[kind]:
            return self._append(kind, [x], axes=axes, **attributes)
        return self._append(kind, [x, self._constant(np.array(axes, INT64), "head/axes")], **attributes)


def _repeated(number: int, contents: Sequence[Chunks]) -> Chunks:
    return [chunk for content in contents for chunk in bytes_field(number, content)]


def _texts(number: int, texts: Sequence[str]) -> Chunks:
    return _repeated(number, [[text.encode()] for text in texts])


def _declaration(number: int, name: str, dtype: DType, sizes: Sequence[int | str]) -> Chunks:
    dimensions: list[Chunks] = [
        [integer_field(1, size)] if isinstance(size, int) else _texts(2, [size] if size else [])
        for size in sizes
    ]
    tensor = [integer_field(1, CODES[dtype]), *bytes_field(2, _repeated(1, dimensions))]
    return bytes_field(number, [*_texts(1, [name]), *bytes_field(2, bytes_field(1, tensor))])
