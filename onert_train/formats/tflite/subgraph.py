"""Traces a subgraph's operators, and through them the subgraphs that they call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onert_train.formats.importing.tracing import FileTracer, tracer_of
from onert_train.formats.tflite.constants import constant
from onert_train.formats.tflite.operators import OPERATORS
from onert_train.formats.tflite.operators.custom import is_supported
from onert_train.formats.tflite.operators.fourier import TAKE_COMPLEX, for_complex
from onert_train.formats.tflite.operators.registry import NO_OPTIONS, Site
from onert_train.formats.tflite.operators.variables import variables_of
from onert_train.formats.tflite.parsing.file import File, Tensor, item
from onert_train.formats.tflite.parsing.schema import ABSENT, builtin_code
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import FLOAT32, Origin, Storage
from onert_train.ir.errors import FileError, UnsupportedError
from onert_train.ops.quantization import fake_quantize, mark
from onert_train.ops.value import Value


class Layer(NamedTuple):
    origin: Origin  # Within its own subgraph.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # Then the inputs that it changes.
    options: Table
    unsupported_reason: str  # Why the operator cannot be imported, whatever its tensors.


class Subgraph:
    """Parsed once, however often it is traced."""

    def __init__(self, file: File, index: int, kinds: Sequence[str]) -> None:
        self.index = index
        self.table = item(file.subgraphs, index, "subgraph")
        self.tensors = file.tensors[index]
        self.inputs: tuple[int, ...] = self.table["inputs"]
        self.outputs: tuple[int, ...] = self.table["outputs"]
        if len(set(self.inputs)) != len(self.inputs):
            raise FileError("it lists one tensor as an input twice")
        self.layers = [self._layer(at, each, kinds) for at, each in enumerate(self.table["operators"])]

    def tensor(self, index: int) -> Tensor:
        return item(self.tensors, index, "tensor")

    def _layer(self, position: int, operator: Table, kinds: Sequence[str]) -> Layer:
        origin = Origin(position, "an operator", "")
        try:
            origin = origin._replace(kind=item(kinds, operator["opcode_index"], "operator code"))
            outputs = operator["outputs"]
            origin = origin._replace(name=self.tensor(outputs[0]).name if outputs else "")
            inputs, (options, unsupported_reason) = operator["inputs"], _options(origin.kind, operator)
            states = () if unsupported_reason else OPERATORS[origin.kind].states
            changed = tuple([item(inputs, at, "input") for at in states])
            return Layer(origin, inputs, (*outputs, *changed), options, unsupported_reason)
        except FileError as error:
            raise FileError(f"{origin}: {error}") from None


def _options(kind: str, operator: Table) -> tuple[Table, str]:
    try:
        if not is_supported(kind):
            raise UnsupportedError("this operator is not supported")
        return OPERATORS[kind].options.of(operator), ""
    except UnsupportedError as error:
        return NO_OPTIONS.of(operator), str(error)


class Subgraphs:
    """A file's subgraphs, as one trace meets them."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._kinds = [self._kind(code) for code in file.model["operator_codes"]]
        self._parsed: dict[int, Subgraph] = {}

    def __getitem__(self, index: int) -> Subgraph:
        if index not in self._parsed:
            self._parsed[index] = Subgraph(self.file, index, self._kinds)
        return self._parsed[index]

    def trace(self, tracer: FileTracer, index: int, inputs: Sequence[Value]) -> list[Value]:
        subgraph = self[index]
        with tracer.inside(f"subgraph {index}", sum(1 + len(layer.inputs) for layer in subgraph.layers)):
            return _Walk(self, subgraph, tracer).trace(inputs)

    def _kind(self, operator_code: Table) -> str:
        code = builtin_code(operator_code)
        name = self.file.dialect.operators.get(code, f"BUILTIN_{code}")
        return f"CUSTOM:{operator_code['custom_code']}" if name == "CUSTOM" else name


class _Walk:
    """One walk over one subgraph. Shapes follow from the inputs; declared ones may be stale."""

    def __init__(self, subgraphs: Subgraphs, subgraph: Subgraph, tracer: FileTracer) -> None:
        self.subgraphs, self.subgraph, self.tracer = subgraphs, subgraph, tracer
        self.values: dict[int, Value] = {}

    def trace(self, inputs: Sequence[Value]) -> list[Value]:
        subgraph = self.subgraph
        if len(inputs) != len(subgraph.inputs):
            raise FileError(
                f"subgraph {subgraph.index} takes {len(subgraph.inputs)} input(s), but is given {len(inputs)}"
            )
        self.values = dict(zip(subgraph.inputs, inputs, strict=True))
        for index, x in self.values.items():
            quantization = subgraph.tensor(index).quantization
            if quantization and self.tracer.operands[x.index].storage is Storage.INPUT:
                self.values[index] = self._rounded(mark(x, quantization), index)
        for layer in subgraph.layers:
            with self.tracer.operator(layer.origin) as place:
                self._trace_layer(layer, place)
        self.tracer.end_walk(self.values)
        return [self._value(index) for index in subgraph.outputs]

    def _trace_layer(self, layer: Layer, place: str) -> None:
        tracer, tensor = self.tracer, self.subgraph.tensor
        present = [index for index in layer.inputs if index != ABSENT]
        declared = tuple([tensor(index).type for index in layer.outputs])
        # A complex result must not leave the subgraph, where it would pass for floats.
        inner = (
            {*present, *layer.outputs} - {*self.subgraph.outputs} if layer.origin.kind in TAKE_COMPLEX else ()
        )
        plain = (
            at for at in (*present, *layer.outputs) if not (at in inner and tensor(at).is_computed_complex)
        )
        unreadable = next((each for each in map(tensor, plain) if each.unsupported_reason), None)
        # The operator's own placeholder speaks for the constants and variables that cannot be read.
        known = [self._value(at) for at in present if at in self.values or not tensor(at).unsupported_reason]
        first_new = len(tracer.operands)
        if layer.unsupported_reason:
            results = tracer.placeholder(layer.unsupported_reason, known, declared, place)
        elif unreadable is not None:
            reason = f"its tensor {unreadable.name!r} is {unreadable.unsupported_reason}"
            results = tracer.placeholder(reason, known, declared, place)
        else:
            convert = partial(_convert, self.subgraphs, layer, self.subgraph, None if present else tracer)
            results = tracer.attempt(
                convert,
                known,
                declared,
                place,
                OPERATORS[layer.origin.kind].allows_dynamic,
                layer.origin.kind,
            )
        for index, result in zip(layer.outputs, results, strict=True):
            if tensor(index).table["is_variable"]:
                variables_of(tracer).assign((self.subgraph.index, index), result)
                continue
            if index in layer.inputs and index in layer.outputs[1:]:
                continue  # A state that is no variable starts afresh in every run.
            if index in self.values or (tensor(index).span and not tensor(index).unsupported_reason):
                raise FileError(f"it writes tensor {index}, which has a value already")
            result = self._rounded(result, index)
            tracer.name_result(result, tensor(index).name, first_new)
            self.values[index] = result

    def _rounded(self, value: Value, index: int) -> Value:
        """Rounds a quantized result, since operators compute in floats."""
        tensor = self.subgraph.tensor(index)
        if (quantization := tensor.quantization) is None or tensor.span:
            return value
        return self.tracer.attempt(lambda x: [fake_quantize(x[0], quantization)], [value], (tensor.type,))[0]

    def _value(self, index: int) -> Value:
        if index not in self.values:
            tensor, tracer = self.subgraph.tensor(index), self.tracer
            if tensor.unsupported_reason:
                reason = f"the tensor {tensor.name!r} is {tensor.unsupported_reason}"
                (self.values[index],) = tracer.placeholder(reason, (), (tensor.type,))
            elif tensor.table["is_variable"]:
                return variables_of(tracer).read_or_zeros((self.subgraph.index, index), tensor.type)
            elif tensor.span:
                self.values[index] = constant(tracer, self.subgraphs.file, self.subgraph.tensors, tensor)
            elif tensor.type.size == 0:
                tensor.type.check()
                self.values[index] = tracer.constant(np.zeros(tensor.type.shape, tensor.type.dtype))
            else:
                raise FileError(f"tensor {index} ({tensor.name!r}) is read before anything gives it a value")
        return self.values[index]


def _convert(
    subgraphs: Subgraphs,
    layer: Layer,
    subgraph: Subgraph,
    fallback: FileTracer | None,
    present: Sequence[Value],
) -> Sequence[Value]:
    """Uses only the tracer of `present`, if there is any, since it may be called again while the model runs."""
    declared, given = [subgraph.tensor(index).type for index in layer.outputs], iter(present)
    tracer = fallback or tracer_of(present[0])
    site = Site(declared, partial(subgraphs.trace, tracer), tracer)
    inputs = [None if index == ABSENT else next(given) for index in layer.inputs]
    is_complex = any(subgraph.tensor(index).is_computed_complex for index in layer.outputs)
    operator = for_complex(layer.origin.kind) if is_complex else OPERATORS[layer.origin.kind]
    results = operator.trace(layer.options, inputs, site)
    if len(results) != len(declared):
        raise FileError(f"it gives {len(results)} output(s), but lists {len(declared)}")
    for result, type in zip(results, declared, strict=True):
        if result.dtype != (FLOAT32 if is_complex else type.dtype):
            raise FileError(f"it gives {result.type}, but its output is declared as {type}")
    return results
