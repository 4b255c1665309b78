"""Restructures the entry point of a .tflite or .circle file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
from onert_train.formats.tflite import schema
from onert_train.formats.tflite.export import Edit
from onert_train.formats.tflite.file import File
from onert_train.formats.tflite.flatbuffer import Table
from onert_train.formats.tflite.operators import OPERATORS
from onert_train.formats.tflite.quantization import quantization_record
from onert_train.formats.tflite.reader import FileSource, read, trace_entry
from onert_train.formats.tflite.records import Record
from onert_train.formats.tflite.signatures import own_entry_name, signature_of
from onert_train.formats.tflite.subgraph import Subgraphs
from onert_train.formats.tflite.variables import VariableTracer
from onert_train.ir import FLOAT32, INT32, INT64, Array, DType, Shape
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import UNKNOWN
from onert_train.model.model import Model

_ROLES = {
    **dict.fromkeys(("FULLY_CONNECTED", "CONV_2D"), Role.LAYER),
    **dict.fromkeys(("PACK", "CONCATENATION"), Role.JOIN),
    **dict.fromkeys(("CAST", "EXPAND_DIMS"), Role.RELAY),
    "BATCH_MATMUL": Role.PRODUCT,
    "ADD": Role.ADD,
    "LOGISTIC": Role.SIGMOID,
    "RESHAPE": Role.RESHAPE,
}
_CODES = {dtype: code for code, dtype in schema.DTYPES.items()}
# The first versions that take 8-bit and 16-bit integers.
_QUANTIZED_VERSION = {1: 2, 2: 3}


class TfliteEditor(FileEditor[int]):
    def __init__(self, source: FileSource, shapes: Sequence[Shape]) -> None:
        self._source, self._file = source, File(source.data)
        subgraphs, tracer = Subgraphs(self._file), VariableTracer(source.evaluate)
        self._main = main = subgraphs[source.entry]
        layers = [(_ROLES.get(x.origin.kind, Role.OTHER), x.inputs, x.outputs) for x in main.layers]
        super().__init__(tracer, trace_entry(subgraphs, source.entry, shapes, tracer), main.inputs, layers)
        self._edit = Edit(self._file)
        self._tensors: list[Table | Record] = [tensor.table for tensor in main.tensors]
        self._operators: list[Table | Record] = main.table["operators"]
        self._codes: list[Table | Record] = self._file.model["operator_codes"]
        self._outputs = list(main.outputs)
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

    def resize(self, node: int, axis: int, size: int) -> None:
        layer, operand = self._main.layers[node], self.nodes[node].output
        assert operand is not None
        rank = self.graph.operands[operand].type.rank

        def resized(sizes: Sequence[int]) -> list[int]:
            is_stated = len(sizes) == rank and sizes[axis] != UNKNOWN
            return [size if at == axis and is_stated else old for at, old in enumerate(sizes)]

        table = self._tensors[layer.outputs[0]]
        fields = {name: resized(table[name]) for name in ("shape", "shape_signature") if table[name]}
        _change(self._tensors, layer.outputs[0], **fields)
        if layer.origin.kind == "RESHAPE" and (sizes := layer.options["new_shape"]):
            _change(self._operators, node, **_options("RESHAPE", new_shape=resized(sizes)))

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
        _change(self._operators, node, opcode_index=code, **_options("SOFTMAX", beta=1.0))

    def append_head(self, features: int, pooling: Pooling, kernel: Array, bias: Array) -> list[str]:
        x = self._key(features)
        self._keep_only(x)
        self._stale.append("CIRCLE_TRAINING")  # Its loss and operator numbers are those of the old graph.
        # Each size as the file declares it, and as its signature does.
        table, traced = self._tensors[x], self.graph.operands[features].type.shape
        shape = table["shape"] if len(table["shape"]) == len(traced) else traced
        marks = table["shape_signature"] if len(table["shape_signature"]) == len(traced) else shape
        sizes = list(zip(shape, marks, strict=True))
        axes, one = np.array(pooling.axes, np.int32), (1, 1)
        pooled = [sizes[0], (kernel.shape[1],) * 2]
        if self._tensors[x]["type"] != _CODES[FLOAT32]:
            x = self._append("DEQUANTIZE", [x], sizes)
        if pooling.takes_first:
            x = self._append("GATHER", [x, np.zeros((), np.int32)], pooled, axis=pooling.axes[0])
        elif pooling.mask is not None:
            mask, channel = self._main.inputs[pooling.mask], pooling.channel
            before, after = sizes[:channel], sizes[channel + 1 :]
            if self._tensors[mask]["type"] != _CODES[FLOAT32]:
                kind = "DEQUANTIZE" if self._main.tensor(mask).quantization else "CAST"
                mask = self._append(kind, [mask], [*before, *after])
            mask = self._append("EXPAND_DIMS", [mask, np.array([channel], np.int32)], [*before, one, *after])
            total = self._append("SUM", [self._append("MUL", [x, mask], sizes), axes], pooled)
            count = self._append("SUM", [mask, axes], [sizes[0], one])
            x = self._append(
                "DIV", [total, self._append("ADD", [count, COUNT_GUARD], [sizes[0], one])], pooled
            )
        elif pooling.axes:
            x = self._append("MEAN", [x, axes], pooled)
        weights = [
            self._add(self._constant(array, None, name)) for array, name in ((kernel, KERNEL), (bias, BIAS))
        ]
        self._outputs = [
            self._append("FULLY_CONNECTED", [x, *weights], [sizes[0], (len(bias),) * 2], "logits")
        ]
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
                _change(self._tensors, index, buffer=0, shape=(), shape_signature=None, quantization=None)

    def _keep_only(self, tensor: int) -> None:
        """Drops the operators that served only the old outputs. Those without a result assign variables."""
        needed, kept = {tensor}, []
        for layer, operator in zip(self._main.layers[::-1], self._operators[::-1], strict=True):
            if not layer.outputs or not needed.isdisjoint(layer.outputs):
                needed.update(layer.inputs)
                kept.append(operator)
        self._operators = kept[::-1]

    def _name(self, stem: str) -> str:
        others = [each for each in self._file.tensors if each is not self._main.tensors]
        taken = {tensor.name for tensors in others for tensor in tensors}
        return free_name(stem, taken | {tensor["name"] for tensor in self._tensors})

    def _tensor(self, name: str, dtype: DType, **fields: Any) -> Record:
        layout = self._file.dialect.tensor
        return Record(layout, name=self._name(name), type=_CODES[dtype], has_rank=True, **fields)

    def _constant(self, array: Array, quantization: Quantization | None, name: str) -> Record:
        fields = {}
        if quantization:
            array, shape = quantization.stored(array), quantization.scale.shape
            fields["quantization"] = Record(
                schema.QUANTIZATION,
                scale=quantization.scale.ravel().tolist(),
                zero_point=list(map(int, quantization.zero_point.ravel())),
                quantized_dimension=int(np.argmax(shape)) if shape else 0,
            )
        buffer = self._edit.add_buffer(array.tobytes())
        return self._tensor(name, array.dtype, shape=array.shape, buffer=buffer, **fields)

    def _add(self, tensor: Record) -> int:
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _code(self, kind: str, input: int) -> int:
        code = next(code for code, name in self._file.dialect.operators.items() if name == kind)
        dtype = schema.DTYPES[self._tensors[input]["type"]]
        version = 1 if kind == "CAST" or dtype == np.uint8 else _QUANTIZED_VERSION.get(dtype.itemsize, 1)
        self._codes.append(Record(schema.OPERATOR_CODE, version=version, **schema.code_fields(code)))
        return len(self._codes) - 1

    def _append(
        self,
        kind: str,
        given: Sequence[int | Array],
        sizes: Sequence[tuple[int, int]],
        name: str = "",
        **options: int,
    ) -> int:
        """An operator with a float result."""
        name = name or f"head/{kind.lower()}"
        inputs = [
            x if isinstance(x, int) else self._add(self._constant(x, None, f"{name}/input")) for x in given
        ]
        shape, marks = zip(*sizes, strict=True)
        output = self._add(
            self._tensor(name, FLOAT32, shape=shape, shape_signature=marks if UNKNOWN in marks else None)
        )
        self._operators.append(
            Record(
                schema.OPERATOR,
                opcode_index=self._code(kind, inputs[0]),
                inputs=inputs,
                outputs=[output],
                **_options(kind, **options),
            )
        )
        return output


def _options(kind: str, **values: Any) -> dict[str, Any]:
    layout = OPERATORS[kind].options
    return (
        {"builtin_options_type": layout.tag, "builtin_options": Record(layout, **values)}
        if layout.tag
        else {}
    )


def _change(tables: list[Table | Record], at: int, **fields: Any) -> None:
    old = tables[at]
    base, earlier = (old, {}) if isinstance(old, Table) else (old.base, dict(old))
    tables[at] = Record(old.layout, base, **(earlier | fields))
