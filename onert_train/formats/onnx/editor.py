"""Restructures the main graph of an .onnx file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from onert_train.files.scratch import mapped_copy
from onert_train.formats.exporting.editor import BIAS, KERNEL, FileEditor, Role, Step, free_name
from onert_train.formats.importing.tracing import FileTracer
from onert_train.formats.onnx.halves import half_tensors
from onert_train.formats.onnx.parsing.file import Layer, integer_attribute, tensor_type
from onert_train.formats.onnx.parsing.quantized import Port, QuantizedNodes, input_name
from onert_train.formats.onnx.parsing.schema import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfo,
)
from onert_train.formats.onnx.parsing.tensors import CODES, tensor_content
from onert_train.formats.onnx.reader import OnnxSource, given_inputs, read, trace_main
from onert_train.formats.onnx.writing.blockwise import BNB4, N_BITS
from onert_train.formats.wire.protobuf import (
    Chunks,
    Message,
    bytes_field,
    edited,
    integer_field,
    repeated,
    spliced,
    text_fields,
)
from onert_train.ir import FLOAT32, INT64, Array, DType, Shape
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.model.metadata import ENTRY
from onert_train.model.model import Model
from onert_train.ops.quantization import FLOAT16, Dequantize, FakeQuantize
from onert_train.ops.stored import Decode

_ROLES = {
    **dict.fromkeys(("Gemm", "Conv", "ConvTranspose"), Role.LAYER),
    **dict.fromkeys(("com.microsoft:FusedGemm", "com.microsoft:FusedConv"), Role.LAYER),
    "com.microsoft:FusedMatMul": Role.MATMUL,
    **dict.fromkeys(("Cast", "Identity", "Unsqueeze"), Role.RELAY),
    "MatMul": Role.MATMUL,
    "Add": Role.ADD,
    "Concat": Role.JOIN,
    "Reshape": Role.RESHAPE,
    "Resize": Role.RESIZE,
    "Sigmoid": Role.SIGMOID,
    "Softmax": Role.SOFTMAX,
}
# From these opsets on, the axes are an input and no attribute.
_AXES_AS_INPUT = {"mean": ("ReduceMean", 18), "sum": ("ReduceSum", 13), "expand": ("Unsqueeze", 13)}


@dataclass(eq=False)
class _EditedNode:
    kind: str
    inputs: list[str]
    outputs: Sequence[str]
    attributes: Mapping[str, int | Sequence[int]] = field(default_factory=dict)  # Over those of `old`.
    old: Layer | None = None

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *(self.old.captured if self.old else ())]

    def content(self) -> Chunks:
        inputs, kind = text_fields(NodeProto.INPUT, *self.inputs), text_fields(NodeProto.OP_TYPE, self.kind)
        if self.old:
            changes = {NodeProto.INPUT: inputs} if tuple(self.inputs) != self.old.inputs else {}
            if tuple(self.outputs) != self.old.outputs:
                changes[NodeProto.OUTPUT] = text_fields(NodeProto.OUTPUT, *self.outputs)
            if self.attributes:
                kept = [
                    x
                    for x in self.old.message.children(NodeProto.ATTRIBUTE)
                    if x.text(AttributeProto.NAME) not in self.attributes
                ]
                changes[NodeProto.ATTRIBUTE] = repeated(NodeProto.ATTRIBUTE, (edited(x, {}) for x in kept))
            if self.kind != self.old.origin.kind:
                changes |= {NodeProto.OP_TYPE: kind, NodeProto.ATTRIBUTE: [], NodeProto.DOMAIN: []}
            chunks = edited(self.old.message, changes)
        else:
            chunks = inputs + text_fields(NodeProto.OUTPUT, *self.outputs)
            chunks += text_fields(NodeProto.NAME, *self.outputs) + kind
        chunks += repeated(
            NodeProto.ATTRIBUTE, (integer_attribute(*each) for each in self.attributes.items())
        )
        return chunks


class OnnxEditor(FileEditor[str]):
    def __init__(self, source: OnnxSource, shapes: Sequence[Shape]) -> None:
        self._source, self._main = source, source.file.main
        main, tracer = self._main, FileTracer(source.evaluate)
        self._quantized, self._halves = QuantizedNodes(main), half_tensors(main)
        traced = [self._quantized.layers.get(at, x) for at, x in enumerate(main.layers)]
        layers = [
            (self._role(x), (*(input_name(x, slot) for slot in self._slots(x)), *x.captured), x.outputs)
            for x in traced
        ]
        # With the dead operations too: a QuantizeLinear is one, and must follow its DequantizeLinear.
        graph = trace_main(source.file, shapes, tracer, source.cache).with_operations(tracer.operations)
        super().__init__(tracer, graph, [x.name for x in given_inputs(source.file, source.cache)], layers)
        self._keys.update({x: graph.operands[x].name for x in graph.outputs if x not in self._keys})
        self._traced = traced
        self._read_real_inputs()
        self._old = [_EditedNode(x.origin.kind, list(x.inputs), x.outputs, old=x) for x in main.layers]
        self._nodes, self._outputs = list(self._old), list(main.outputs)
        self._arrays: dict[str, Array] = {}  # The new initializers.
        self._dropped: set[str] = set()  # Of the file's own names.
        self._resized: dict[str, tuple[int, int, int]] = {}  # The rank, an axis and its size.
        self._new_output = Chunks()

    def _role(self, layer: Layer) -> Role:
        if layer.origin.position in self._quantized.relays:
            return Role.RELAY
        form, kind = self._quantized.form(layer), layer.origin.kind
        if kind in (N_BITS, BNB4) or (form and form.real in ("MatMul", "Conv", "Gemm")):
            biased = len(slots := self._slots(layer)) > 2 and input_name(layer, slots[2])
            return Role.LAYER if biased or (form and form.has_integer_bias) else Role.MATMUL
        return Role.ADD if form and form.real == "Add" else _ROLES.get(kind, Role.OTHER)

    def _slots(self, layer: Layer) -> Sequence[int]:
        """Returns where the node has the inputs of the float operator that it stands for."""
        if layer.origin.kind in (N_BITS, BNB4):
            return 0, 1, 5
        form = self._quantized.form(layer)
        return (
            [slots[0] for slots in form.inputs]
            if form and form.real != "Identity"
            else range(len(layer.inputs))
        )

    def _read_real_inputs(self) -> None:
        """Shows each quantized layer with the real values of its inputs, as if other nodes dequantized them."""
        graph, reals = self.graph, dict[int, list[int]]()
        for each in graph.operations:
            if (
                isinstance(each.op, Dequantize | FakeQuantize | Decode)
                and graph.types(each.inputs)[0].dtype != FLOAT16
            ):
                reals.setdefault(each.origin.position, []).append(each.outputs[0])
        for node in self.nodes:
            if node.role in (Role.LAYER, Role.MATMUL, Role.ADD) and (found := reals.get(node.position)):
                stored = [
                    at
                    for at, x in enumerate(node.inputs)
                    if x is not None and not graph.operands[x].type.is_float
                ]
                real = dict(zip(stored, found, strict=False))
                self.nodes[node.position] = node._replace(inputs=tuple(map(real.get, count(), node.inputs)))

    def set_input(
        self, node: int, slot: int, array: Array, quantization: Quantization | None = None, name: str = ""
    ) -> str:
        layer, name = self._traced[node], name or "head/input"
        if layer.origin.kind in (N_BITS, BNB4):
            return self._set_unpacked(self._old[node], slot, array, name)
        form = self._quantized.form(layer)
        if form is None or form.real == "Identity":
            return self._set(self._old[node], slot, array, quantization, name)
        port = self._quantized.inputs(layer)[slot]
        if quantization is None and (port or form.has_integer_bias):
            raise UnsupportedError(f"{layer.origin} needs integers, with scales that are constant")
        if port and quantization:
            self._set_parameters(port, quantization, name, layer.origin.kind == "ConvInteger")
        stored = quantization.stored(array) if quantization else array
        return self._set(self._old[node], form.inputs[slot][0], stored, None, name)

    def _set_unpacked(self, reader: _EditedNode, slot: int, array: Array, name: str) -> str:
        """Makes a layer of 4-bit weights a MatMul and an Add of floats, which can be trained."""
        if slot == 2:
            result, reader.outputs = reader.outputs, [self._name(f"{reader.outputs[0]}/product")]
            self._halves.update(reader.outputs if result[0] in self._halves else ())
            adder = _EditedNode("Add", list(reader.outputs), result)
            self._nodes.insert(self._nodes.index(reader) + 1, adder)
            return self._set(adder, 1, array, None, name)
        old, reader.inputs, reader.kind = reader.inputs[1:], reader.inputs[:1], "MatMul"
        self._drop_unread(old)
        return self._set(reader, 1, np.ascontiguousarray(array.T), None, name)

    def _set_parameters(self, port: Port, new: Quantization, stem: str, keeps_axes: bool = False) -> None:
        shape = (-1,) if new.scale.ndim else ()
        scale = new.scale.reshape((-1, *new.scale.shape[2:]) if keeps_axes and shape else shape)
        for (node, slot), array, role in (
            (port.scale, scale, "scale"),
            (port.zero_point, new.zero_point.astype(new.dtype).reshape(shape), "zero_point"),
        ):
            self._set(self._old[node], slot, array, None, f"{stem}/{role}")

    def _set(
        self, reader: _EditedNode, slot: int, array: Array, quantization: Quantization | None, name: str
    ) -> str:
        reader.inputs += [""] * (slot + 1 - len(reader.inputs))
        old, reader.inputs[slot] = reader.inputs[slot], ""
        self._drop_unread([old])
        floats = FLOAT16 if (old or reader.outputs[0]) in self._halves else FLOAT32
        array = array.astype(floats) if array.dtype == FLOAT32 and not quantization else array
        stored = quantization.stored(array) if quantization else array
        reader.inputs[slot] = name = self._constant(stored, name)
        if quantization:
            shape, attributes = quantization.scale.shape, {}
            if shape:
                attributes["axis"] = int(np.argmax(shape))
            scale, zero_point = (
                x.reshape(-1 if shape else ()) for x in (quantization.scale, quantization.zero_point)
            )
            parameters = [
                self._constant(scale.astype(floats), f"{name}/scale"),
                self._constant(zero_point.astype(quantization.dtype), f"{name}/zero_point"),
            ]
            reader.inputs[slot] = real = self._name(f"{name}/real")
            dequantizer = _EditedNode("DequantizeLinear", [name, *parameters], [real], attributes)
            self._nodes.insert(self._nodes.index(reader), dequantizer)
        return name

    def resize(self, node: int, axis: int, size: int) -> None:
        operand = self.nodes[node].output
        assert operand is not None
        self._resized[self._old[node].outputs[0]] = self.graph.operands[operand].type.rank, axis, size

    def set_parts(self, node: int, axis: int, parts: Sequence[range]) -> None:
        cut, sizes = self._old[node], [len(part) for part in parts]
        if cut.kind == "Split":
            settings, first_opset = {"split": sizes}, 13
        else:
            settings, first_opset = {"starts": [parts[0].start], "ends": [parts[0].stop], "axes": [axis]}, 10
        if self._source.file.opsets.get("", 0) < first_opset:
            cut.attributes = settings
        else:
            for slot, numbers in enumerate(settings.values(), 1):
                self.set_input(node, slot, np.array(numbers, INT64), name="head/parts")
        rank = self.graph.operands[self.nodes[node].inputs[0] or 0].type.rank
        self._resized |= {name: (rank, axis, size) for name, size in zip(cut.outputs, sizes, strict=True)}

    def set_range(self, node: int, low: Array, high: Array) -> None:
        output = self.nodes[node].output
        if (port := self._quantized.output(self._traced[node])) and output is not None:
            dtype = self.graph.operands[output].type.dtype
            new = Quantization(dtype, np.ones((), FLOAT32), np.zeros((), FLOAT32)).spanning(low, high)
            for end in (port, *self._quantized.readers(port)):
                self._set_parameters(end, new, "logits")

    def use_softmax(self, node: int) -> None:
        operand = self.nodes[node].output
        assert operand is not None
        # Old opsets take no negative axis.
        self._old[node].kind = "Softmax"
        self._old[node].attributes = {"axis": self.graph.operands[operand].type.rank - 1}

    def use_sigmoid(self, node: int) -> None:
        self._old[node].kind = "Sigmoid"

    def _cut_at(self, operand: int) -> str:
        old, self._outputs = self._outputs, [self._key(operand)]
        self._drop_unread(old)
        is_float32 = self.graph.operands[operand].type.dtype == FLOAT32
        is_float32 = is_float32 and self._outputs[0] not in self._halves
        return self._outputs[0] if is_float32 else self._as_float(operand)

    def _as_float(self, operand: int) -> str:
        return self._append("Cast", [self._key(operand)], to=CODES[FLOAT32])

    def _emit(self, step: Step, inputs: Sequence[str | Array], axes: tuple[int, ...] = ()) -> str:
        kind, first_opset = _AXES_AS_INPUT.get(step, (step.title(), 0))
        names = [x if isinstance(x, str) else self._constant(x, f"head/{kind}/input") for x in inputs]
        attributes: dict[str, int | Sequence[int]] = {"keepdims": 0} if step in ("sum", "mean") else {}
        if step == "gather":
            attributes["axis"] = axes[0]
        elif self._source.file.opsets.get("", 0) < first_opset:
            attributes = {"axes": axes, **attributes}
        elif axes:
            names.append(self._constant(np.array(axes, INT64), "head/axes"))
        return self._append(kind, names, "", **attributes)

    def _end_with_dense(self, x: str, features: int, kernel: Array, bias: Array) -> list[str]:
        batch = self._batch(self._key(features), self.graph.operands[features].type.shape[0])
        weights = [self._constant(kernel, KERNEL), self._constant(bias, BIAS)]
        self._outputs = [self._append("Gemm", [x, *weights], "logits", transB=1)]
        self._new_output = _declaration(GraphProto.OUTPUT, self._outputs[0], FLOAT32, (batch, len(bias)))
        return weights

    def finish(self) -> Model:
        file = self._source.file
        graph = file.root.child(ModelProto.GRAPH)
        stored = graph.children(GraphProto.INITIALIZER)
        kept = [x for x in stored if x.text(TensorProto.NAME) not in self._dropped]
        tensors = [*(edited(x, {}) for x in kept), *(tensor_content(*x) for x in self._arrays.items())]
        fields: dict[int, Chunks] = {
            GraphProto.NODE: repeated(GraphProto.NODE, [node.content() for node in self._nodes]),
            GraphProto.INITIALIZER: repeated(GraphProto.INITIALIZER, tensors),
        }
        for number in (GraphProto.INPUT, GraphProto.OUTPUT, GraphProto.VALUE_INFO):
            kept = [x for x in graph.children(number) if x.text(ValueInfo.NAME) not in self._dropped]
            fields[number] = repeated(number, map(self._declared, kept))
        fields[GraphProto.OUTPUT] = self._new_output or fields[GraphProto.OUTPUT]
        if (
            file.root.integer(ModelProto.IR_VERSION) < 4
        ):  # These versions must list every initializer as an input.
            for name, array in self._arrays.items():
                fields[GraphProto.INPUT] += _declaration(GraphProto.INPUT, name, array.dtype, array.shape)
        stale = [(x, Chunks()) for key, x in file.properties() if key == ENTRY]
        chunks = spliced(file.root, [(graph, bytes_field(ModelProto.GRAPH, edited(graph, fields))), *stale])
        data = mapped_copy(chunks, "the changed model")
        return read(data, file.path, self._source.evaluate, file.data_files, self._source.cache)

    def _declared(self, value_info: Message) -> Chunks:
        shape = tensor_type(value_info).child(ValueInfo.SHAPE)
        rank, axis, size = self._resized.get(value_info.text(ValueInfo.NAME), (-1, 0, 0))
        if len(dimensions := shape.children(ValueInfo.DIM)) != rank:
            return edited(value_info, {})
        new = edited(dimensions[axis], {ValueInfo.DIM_VALUE: _dimension(size), ValueInfo.DIM_PARAM: []})
        return spliced(value_info, [(dimensions[axis], bytes_field(ValueInfo.DIM, new))])

    def _batch(self, features: str, traced: int) -> int | str:
        """Returns what to declare for axis 0 of the new output."""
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
        self._nodes.append(_EditedNode(kind, inputs, [name], attributes))
        return name


def _declaration(number: int, name: str, dtype: DType, sizes: Sequence[int | str]) -> Chunks:
    shape = bytes_field(ValueInfo.SHAPE, repeated(ValueInfo.DIM, map(_dimension, sizes)))
    tensor = bytes_field(ValueInfo.TENSOR_TYPE, [integer_field(ValueInfo.ELEM_TYPE, CODES[dtype]), *shape])
    return bytes_field(number, text_fields(ValueInfo.NAME, name) + bytes_field(ValueInfo.TYPE, tensor))


def _dimension(size: int | str) -> Chunks:
    if isinstance(size, int):
        return [integer_field(ValueInfo.DIM_VALUE, size)]
    return text_fields(ValueInfo.DIM_PARAM, size) if size else []
