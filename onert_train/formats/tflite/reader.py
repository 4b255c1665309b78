"""Traces a file's operators into a graph."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onert_train.formats.tflite.file import File, Tensor, blaming, item
from onert_train.formats.tflite.flatbuffer import Table
from onert_train.formats.tflite.operators import OPERATORS
from onert_train.formats.tflite.schema import ABSENT, CIRCLE, builtin_code
from onert_train.formats.tflite.source import FileSource
from onert_train.formats.tracing import FileTracer
from onert_train.ir import Array, Origin, Storage
from onert_train.ir.errors import FileError, GraphError, UnsupportedError
from onert_train.ir.model import Evaluator, Model
from onert_train.ops.base import Unsupported
from onert_train.ops.value import Value


def read(data: Array, path: Path, evaluate: Evaluator) -> Model:
    with blaming(path):
        file, tracer = File(data), FileTracer(evaluate)
        subgraph = SubgraphTracer(file, 0, tracer)
        if file.dialect is CIRCLE and subgraph.table["data_format"]:
            raise UnsupportedError(f"{path} stores images channels first. Convert it to channels last.")
        outputs = subgraph.trace(subgraph.declare_inputs())
        if not outputs:
            raise FileError("it has no outputs")
        subgraph.check_outputs(outputs)
        graph = tracer.finish([output.index for output in outputs])
    return Model(path.stem, graph, tuple(subgraph.layers), FileSource(data, path))


class SubgraphTracer:
    """One walk over one subgraph. Shapes follow from the inputs; declared ones may be stale."""

    def __init__(self, file: File, index: int, tracer: FileTracer) -> None:
        self.file = file
        self.tracer = tracer
        self.table = item(file.subgraphs, index, "subgraph")
        self.tensors = file.tensors[index]
        self.kinds = [self._kind(code) for code in file.model["operator_codes"]]
        self.values: dict[int, Value] = {}
        self.layers: list[Origin] = []

    def declare_inputs(self) -> list[Value]:
        tensors = map(self._tensor, self.table["inputs"])
        return [self.tracer.declare(Storage.INPUT, tensor.type, tensor.name) for tensor in tensors]

    def trace(self, inputs: Sequence[Value]) -> list[Value]:
        self.values = dict(zip(self.table["inputs"], inputs, strict=True))
        if len(self.values) != len(inputs):
            raise FileError("it lists one tensor as an input twice")
        for position, operator in enumerate(self.table["operators"]):
            origin = Origin(position, "an operator", "")
            try:
                origin = origin._replace(kind=item(self.kinds, operator["opcode_index"], "operator code"))
                outputs = operator["outputs"]
                origin = origin._replace(name=self._tensor(outputs[0]).name if outputs else "")
                self.tracer.origin = origin
                self._trace_operator(operator, origin.kind, outputs)
            except (FileError, GraphError) as error:
                cause = str(error).replace(f" in {origin}", "")
                raise FileError(f"{origin}: {cause}") from None
            self.layers.append(origin)
        return [self._value(index) for index in self.table["outputs"]]

    def check_outputs(self, outputs: Sequence[Value]) -> None:
        """Holds the outputs, at the file's own input shapes, against the shapes that it promises."""
        for index, output in zip(self.table["outputs"], outputs, strict=True):
            tensor = self.tensors[index]
            is_open = tensor.type.rank < 2 or -1 in (*tensor.table["shape"], *tensor.table["shape_signature"])
            # Tools that change a file's batch size often leave the outputs as they were.
            agrees = tensor.type.shape[1:] == output.shape[1:] or tensor.type.size == output.type.size
            if not (is_open or agrees or self.tracer.is_guessed(output)):
                raise FileError(
                    f"output {tensor.name!r} is declared as {tensor.type}, but comes out as {output.type}"
                )

    def _trace_operator(self, operator: Table, kind: str, outputs: Sequence[int]) -> None:
        inputs = operator["inputs"]
        present = [index for index in inputs if index != ABSENT]
        declared = [self._tensor(index) for index in outputs]
        obstacles = [tensor for tensor in (*map(self._tensor, present), *declared) if tensor.obstacle]
        # The operator's own placeholder speaks for the constants and variables that cannot be read.
        known = [self._value(at) for at in present if at in self.values or not self.tensors[at].obstacle]

        def convert() -> Sequence[Value]:
            if kind not in OPERATORS:
                raise UnsupportedError("this operator is not supported")
            if obstacles:
                raise UnsupportedError(f"its tensor {obstacles[0].name!r} is {obstacles[0].obstacle}")
            return OPERATORS[kind].trace(operator, [self.values.get(index) for index in inputs])

        first_new = len(self.tracer.operands)
        results = self.tracer.attempt(convert, known, tuple([tensor.type for tensor in declared]))
        if len(results) != len(outputs):
            raise FileError(f"it gives {len(results)} output(s), but lists {len(outputs)}")
        for index, tensor, result in zip(outputs, declared, results, strict=True):
            if index in self.values or (tensor.span and not tensor.obstacle):
                raise FileError(f"it writes tensor {index}, which has a value already")
            if result.dtype != tensor.type.dtype:
                raise FileError(f"it gives {result.type}, but its output is declared as {tensor.type}")
            # An operator may hand on its input, which has a name, or a constant, which must not get one.
            if result.index >= first_new and self.tracer.operands[result.index].storage is Storage.COMPUTED:
                self.tracer.rename(result.index, tensor.name)
            self.values[index] = result

    def _value(self, index: int) -> Value:
        if index not in self.values:
            tensor = self._tensor(index)
            if tensor.obstacle:
                reason = f"the tensor {tensor.name!r} is {tensor.obstacle}"
                (self.values[index],) = self.tracer.emit(Unsupported(reason, (tensor.type,)))
            elif tensor.span or tensor.type.size == 0:
                tensor.type.check()
                name = tensor.name if tensor.span else ""
                self.values[index] = self.tracer.constant(self.file.array(tensor), name)
            else:
                raise FileError(f"tensor {index} ({tensor.name!r}) is read before anything gives it a value")
        return self.values[index]

    def _tensor(self, index: int) -> Tensor:
        return item(self.tensors, index, "tensor")

    def _kind(self, operator_code: Table) -> str:
        code = builtin_code(operator_code)
        name = self.file.dialect.operators.get(code, f"BUILTIN_{code}")
        return f"CUSTOM:{operator_code['custom_code']}" if name == "CUSTOM" else name
