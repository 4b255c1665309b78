"""Restructures the entry point of a .tflite or .circle file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onert_train.files.scratch import mapped_copy
from onert_train.formats.exporting.editor import BIAS, KERNEL, FileEditor, Role, Step, free_name
from onert_train.formats.tflite.export import TfliteEdit
from onert_train.formats.tflite.operators.custom import flex_options
from onert_train.formats.tflite.operators.variables import VariableTracer
from onert_train.formats.tflite.parsing import schema
from onert_train.formats.tflite.parsing.quantization import affine_record, parsed, quantization_record
from onert_train.formats.tflite.reader import TfliteSource, read, trace_entry
from onert_train.formats.tflite.signatures import own_entry_name, signature_of
from onert_train.formats.tflite.subgraph import Subgraphs
from onert_train.formats.tflite.writer import options_fields
from onert_train.formats.wire.flatbuffer import Record, Table
from onert_train.ir import FLOAT32, INT32, INT64, Array, DType, Shape
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import UNKNOWN
from onert_train.model.model import Model

_ROLES = {
    **dict.fromkeys(
        ("FULLY_CONNECTED", "CONV_2D", "CONV_3D", "CUSTOM:Convolution2DTransposeBias"), Role.LAYER
    ),
    **dict.fromkeys(("PACK", "CONCATENATION"), Role.JOIN),
    **dict.fromkeys(("CAST", "EXPAND_DIMS"), Role.RELAY),
    "TRANSPOSE_CONV": Role.SIZED_LAYER,
    "BATCH_MATMUL": Role.MATMUL,
    "ADD": Role.ADD,
    "LOGISTIC": Role.SIGMOID,
    "SOFTMAX": Role.SOFTMAX,
    "RESHAPE": Role.RESHAPE,
}
# The first versions that take 8-bit and 16-bit integers.
_QUANTIZED_VERSION = {1: 2, 2: 3}


class TfliteEditor(FileEditor[int]):
    def __init__(self, source: TfliteSource, shapes: Sequence[Shape]) -> None:
        self._source, self._file = source, parsed(source.data)
        subgraphs, tracer = Subgraphs(self._file), VariableTracer(source.evaluate)
        self._main = main = subgraphs[source.entry]
        layers = [(_ROLES.get(x.origin.kind, Role.OTHER), x.inputs, x.outputs) for x in main.layers]
        super().__init__(tracer, trace_entry(subgraphs, source.entry, shapes, tracer), main.inputs, layers)
        self._edit = TfliteEdit(self._file)
        self._tensors: list[Table | Record] = [tensor.table for tensor in main.tensors]
        self._operators: list[Table | Record] = main.table["operators"]
        self._codes: list[Table | Record] = self._file.model["operator_codes"]
        self._outputs = list(main.outputs)
        self._sizes: dict[
            int, Sequence[tuple[int, int]]
        ] = {}  # A head's shapes, paired with their signatures.
        self._stale = [own_entry_name(self._file, source.entry)]

    def bias_dtype(self, activations: DType) -> DType:
        return INT64 if activations.itemsize == 2 else INT32

    def set_input(
        self, node: int, slot: int, array: Array, quantization: Quantization | None = None, name: str = ""
    ) -> str:
        inputs = list(self._operators[node]["inputs"])
        inputs += [schema.ABSENT] * (slot + 1 - len(inputs))
        old, layers = inputs[slot], self._main.layers
        is_own = old != schema.ABSENT and self._readers(old) == 1
        maker = next((at for at, layer in enumerate(layers) if old in layer.outputs), None)
        if maker is not None and layers[maker].origin.kind == "DEQUANTIZE":
            stored = self._main.tensor(layers[maker].inputs[0])
            if is_own and stored.span:
                _change(self._tensors, old, shape=array.shape, shape_signature=None)
                return self.set_input(maker, 0, array.astype(stored.type.dtype), quantization, name)
            quantization = None  # The node itself reads floats.
        if is_own and maker is None:
            inputs[slot] = old
            _change(self._tensors, old, name="")  # The new one may have its name.
        else:
            inputs[slot] = self._add(Record(self._file.dialect.tensor, name=""))
        self._tensors[inputs[slot]] = tensor = self._constant(array, quantization, name or "head/shape")
        _change(self._operators, node, inputs=inputs)
        return str(tensor["name"])

    def resize(self, node: int, axis: int, size: int, result: int = 0) -> None:
        layer, operand = self._main.layers[node], self.nodes[node].output
        assert operand is not None
        rank = self.graph.operands[operand].type.rank

        def resized(sizes: Sequence[int]) -> list[int]:
            is_stated = len(sizes) == rank and sizes[axis] != UNKNOWN
            return [size if at == axis and is_stated else old for at, old in enumerate(sizes)]

        table = self._tensors[layer.outputs[result]]
        fields = {name: resized(table[name]) for name in ("shape", "shape_signature") if table[name]}
        _change(self._tensors, layer.outputs[result], **fields)
        if layer.origin.kind == "RESHAPE" and (sizes := layer.options["new_shape"]):
            _change(self._operators, node, **options_fields("RESHAPE", new_shape=resized(sizes)))

    def set_parts(self, node: int, axis: int, parts: Sequence[range]) -> None:
        kind, sizes = self._main.layers[node].origin.kind, [len(part) for part in parts]
        if kind == "SPLIT_V":
            self.set_input(node, 1, np.array(sizes, INT32))
        second = {"SLICE": sizes[0], "STRIDED_SLICE": parts[0].stop}.get(kind)
        for slot, number in () if second is None else ((1, parts[0].start), (2, second)):
            numbers = np.array(self.known(self.nodes[node].inputs[slot] or 0))
            numbers[axis : axis + 1] = number
            self.set_input(node, slot, numbers)
        for result, size in enumerate(sizes):
            self.resize(node, axis, size, result)

    def set_range(self, node: int, low: Array, high: Array) -> None:
        index = self._main.layers[node].outputs[0]
        tensor = self._main.tensor(index)
        # Several int16 kernels want the scales that they have.
        if (old := tensor.quantization) and old.dtype.itemsize == 1:
            new = quantization_record(tensor.table, old.spanning(low, high))
            _change(self._tensors, index, quantization=new)

    def use_softmax(self, node: int) -> None:
        # Both fix the quantization of their result, and alike.
        code = self._code("SOFTMAX", self._main.layers[node].inputs[0])
        _change(self._operators, node, opcode_index=code, **options_fields("SOFTMAX", beta=1.0))

    def set_custom_options(self, node: int, **changes: int) -> None:
        """Changes options that are a FlexBuffers map."""
        from flatbuffers import flexbuffers

        options: Any = self._main.layers[node].options
        _change(
            self._operators, node, custom_options=bytes(flexbuffers.Dumps(flex_options(options) | changes))
        )

    def use_sigmoid(self, node: int) -> None:
        code = self._code("LOGISTIC", self._main.layers[node].inputs[0])
        _change(self._operators, node, opcode_index=code, builtin_options_type=0, builtin_options=None)

    def _cut_at(self, operand: int) -> int:
        needed, kept = {self._key(operand)}, []
        for layer, operator in zip(self._main.layers[::-1], self._operators[::-1], strict=True):
            if not layer.outputs or not needed.isdisjoint(layer.outputs):  # No result: it assigns a variable.
                needed.update(layer.inputs)
                kept.append(operator)
        self._operators = kept[::-1]
        self._stale.append("CIRCLE_TRAINING")  # Its loss and operator numbers are those of the old graph.
        return self._as_float(operand)

    def _as_float(self, operand: int) -> int:
        x, traced = self._key(operand), self.graph.operands[operand].type.shape
        tensor = self._main.tensor(x)
        shape = tensor.table["shape"] if tensor.type.rank == len(traced) else traced
        marks = tensor.table["shape_signature"]
        self._sizes[x] = list(zip(shape, marks if len(marks) == len(traced) else shape, strict=True))
        if tensor.table["type"] == schema.TYPE_CODES[FLOAT32]:
            return x
        is_stored = tensor.quantization or (tensor.type.is_float and x not in self._main.inputs)
        return self._append("DEQUANTIZE" if is_stored else "CAST", [x], self._sizes[x])

    def _emit(self, step: Step, inputs: Sequence[int | Array], axes: tuple[int, ...] = ()) -> int:
        sizes = self._sizes[int(inputs[0])]
        if step == "expand":
            sizes = [*sizes[: axes[0]], (1, 1), *sizes[axes[0] :]]
            return self._append("EXPAND_DIMS", [*inputs, np.array(axes, INT32)], sizes)
        sizes = [size for axis, size in enumerate(sizes) if axis not in axes]
        if step == "gather":
            return self._append("GATHER", inputs, sizes, axis=axes[0])
        return self._append(step.upper(), [*inputs, np.array(axes, INT32)] if axes else inputs, sizes)

    def _end_with_dense(self, x: int, features: int, kernel: Array, bias: Array) -> list[str]:
        weights = [self._add(self._constant(w, None, name)) for w, name in ((kernel, KERNEL), (bias, BIAS))]
        sizes = [self._sizes[x][0], (len(bias), len(bias))]
        self._outputs = [self._append("FULLY_CONNECTED", [x, *weights], sizes, "logits")]
        output = Record(schema.TENSOR_MAP, name=self._tensors[-1]["name"], tensor_index=self._outputs[0])
        if entries := self._file.model["signature_defs"]:
            self._edit.model_fields["signature_defs"] = [
                Record(x.layout, x, outputs=[output]) if x["subgraph_index"] == self._source.entry else x
                for x in entries
            ]
        return [self._tensors[index]["name"] for index in weights]

    def finish(self) -> Model:
        source, edit = self._source, self._edit
        self._drop_unread()
        edit.subgraph_fields[source.entry] = {
            "tensors": self._tensors,
            "operators": self._operators,
            "outputs": self._outputs,
        }
        edit.model_fields["operator_codes"] = self._codes
        edit.replace_metadata(dict.fromkeys(self._stale, b""))
        chunks, patches = edit.finish(self._file.dialect)
        data = mapped_copy(chunks, "the changed model", patches)
        return read(data, source.path, source.evaluate, signature_of(self._file, source.entry))

    def _readers(self, tensor: int) -> int:
        return sum(list(operator["inputs"]).count(tensor) for operator in self._operators) + (
            tensor in self._outputs
        )

    def _drop_unread(self) -> None:
        """Removes what computed the old head's weights, and empties the constants that nothing reads any more."""
        main = self._main
        was_read = {x for layer in main.layers for x in layer.inputs}
        needed, kept = {*self._outputs, *main.inputs}, []
        for operator in self._operators[::-1]:
            results = set(operator["outputs"])
            if results & needed or not results & was_read:
                needed.update(operator["inputs"])
                kept.append(operator)
        self._operators = kept[::-1]
        for index in was_read - needed - {schema.ABSENT}:
            if self._tensors[index]["buffer"]:
                _change(
                    self._tensors,
                    index,
                    buffer=0,
                    shape=(),
                    shape_signature=None,
                    quantization=None,
                    sparsity=None,
                )

    def _name(self, stem: str) -> str:
        others = [each for each in self._file.tensors if each is not self._main.tensors]
        taken = {tensor.name for tensors in others for tensor in tensors}
        return free_name(stem, taken | {tensor["name"] for tensor in self._tensors})

    def _tensor(self, name: str, dtype: DType, **fields: Any) -> Record:
        layout = self._file.dialect.tensor
        return Record(layout, name=self._name(name), type=schema.TYPE_CODES[dtype], has_rank=True, **fields)

    def _constant(self, array: Array, quantization: Quantization | None, name: str) -> Record:
        fields = {}
        if quantization:
            array, fields["quantization"] = quantization.stored(array), affine_record(quantization)
        buffer = self._edit.add_buffer(array.tobytes())
        return self._tensor(name, array.dtype, shape=array.shape, buffer=buffer, **fields)

    def _add(self, tensor: Record) -> int:
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _code(self, kind: str, input: int) -> int:
        dtype = schema.DTYPES[self._tensors[input]["type"]]
        version = 1 if kind == "CAST" or dtype == np.uint8 else _QUANTIZED_VERSION.get(dtype.itemsize, 1)
        self._codes.append(Record(schema.OPERATOR_CODE, version=version, **self._file.dialect.code_of(kind)))
        return len(self._codes) - 1

    def _append(
        self,
        kind: str,
        given: Sequence[int | Array],
        sizes: Sequence[tuple[int, int]],
        name: str = "",
        **options: int,
    ) -> int:
        """Appends an operator with a float result."""
        name = name or f"head/{kind.lower()}"
        inputs = [
            x if isinstance(x, int) else self._add(self._constant(x, None, f"{name}/input")) for x in given
        ]
        shape, marks = zip(*sizes, strict=True)
        output = self._add(
            self._tensor(name, FLOAT32, shape=shape, shape_signature=marks if UNKNOWN in marks else None)
        )
        fields = {"opcode_index": self._code(kind, inputs[0]), **options_fields(kind, **options)}
        self._operators.append(Record(schema.OPERATOR, inputs=inputs, outputs=[output], **fields))
        self._sizes[output] = sizes
        return output


def _change(tables: list[Table | Record], at: int, **fields: Any) -> None:
    old = tables[at]
    base, earlier = (old, {}) if isinstance(old, Table) else (old.base, dict(old))
    tables[at] = Record(old.layout, base, **(earlier | fields))
