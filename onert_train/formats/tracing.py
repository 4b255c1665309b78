"""What all importers share. An importer walks a file's operators at concrete shapes and emits IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from onert_train.ir import Array, Op, Operation, Shape, Storage, TensorType
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ir.model import Evaluator
from onert_train.ops.base import Unsupported
from onert_train.ops.value import Tracer, Value
from onert_train.ops.window import Sliding

# Attributes are a few numbers each. These limits keep a damaged file from making the load slow or large.
MAX_STATIC_WORK = 2**24
MAX_ATTRIBUTE_LENGTH = 2**16

_UNKNOWN_SHAPE = "its input follows an unsupported operator, so its shape is not known"


class FileTracer(Tracer):
    """A tracer that can compute the values that do not depend on the model's inputs."""

    def __init__(self, evaluate: Evaluator) -> None:
        super().__init__()
        self._evaluate = evaluate
        self._definitions: dict[int, Operation] = {}  # Of the operands that depend on constants alone.
        self._computed: dict[int, Array] = {}
        self._guessed: set[int] = set()
        self._work = 0

    def add_operation(self, op: Op, inputs: Sequence[int]) -> tuple[int, ...]:
        outputs = super().add_operation(op, inputs)
        if isinstance(op, Unsupported) or not self._guessed.isdisjoint(inputs):
            self._guessed.update(outputs)
        elif not isinstance(op, Sliding) and all(map(self._is_static, inputs)):
            self._definitions.update(dict.fromkeys(outputs, self.operations[-1]))
        return outputs

    def is_guessed(self, value: Value) -> bool:
        """True if the value's shape rests on what the file declares for an unsupported operator."""
        return value.index in self._guessed

    def attempt(
        self,
        convert: Callable[[], Sequence[Value]],
        inputs: Sequence[Value],
        declared: tuple[TensorType, ...],
    ) -> Sequence[Value]:
        """The outputs of `convert`. If it raises UnsupportedError, a placeholder stands for the operator."""
        start = len(self.operations)
        try:
            return convert()
        except UnsupportedError as error:
            reason = str(error)
        except ShapeError:
            # Declared shapes may be stale, so a misfit behind a placeholder proves no damage.
            if not any(map(self.is_guessed, inputs)):
                raise
            reason = _UNKNOWN_SHAPE
        del self.operations[start:]
        return self.emit(Unsupported(reason, declared), *inputs)

    def static(self, operand: int, role: str) -> Array:
        if not self._is_static(operand):
            if operand in self._guessed:
                raise UnsupportedError(f"an unsupported operator computes its {role}")
            raise UnsupportedError(f"its {role} must be constant, not computed while the model runs")
        pending = [operand]  # Not recursion, which a long chain would overflow.
        while pending:
            if self._data(pending[-1]) is not None:
                pending.pop()
                continue
            operation = self._definitions[pending[-1]]
            missing = [index for index in operation.inputs if self._data(index) is None]
            pending += missing
            if not missing:
                self._compute(operation, role)
        return self._known(operand)

    def _compute(self, operation: Operation, role: str) -> None:
        inputs = [self._known(index) for index in operation.inputs]
        types = tuple(map(TensorType.of, inputs))
        self._work += sum(x.size for x in types)
        for output in operation.op.output_types(*types):
            self._work += output.size + operation.op.multiply_adds(types, output)
        if self._work > MAX_STATIC_WORK:
            raise UnsupportedError(f"its {role} takes over {MAX_STATIC_WORK:,} steps to compute")
        self._computed.update(zip(operation.outputs, self._evaluate(operation.op, inputs), strict=True))

    def _is_static(self, operand: int) -> bool:
        return operand in self._definitions or self.operands[operand].storage is Storage.CONSTANT

    def _data(self, operand: int) -> Array | None:
        return self._computed.get(operand, self.operands[operand].data)

    def _known(self, operand: int) -> Array:
        data = self._data(operand)
        assert data is not None
        return data


def static(value: Value, role: str = "attribute") -> Array:
    """The content of a value that depends on constants alone. The graph keeps the operations behind it."""
    assert isinstance(value.tracer, FileTracer)
    return value.tracer.static(value.index, role)


def known_shape(value: Value) -> Shape:
    """The shape, where it is to become data. A guess would outlive the placeholder that it came from."""
    assert isinstance(value.tracer, FileTracer)
    if value.tracer.is_guessed(value):
        raise UnsupportedError(_UNKNOWN_SHAPE)
    return value.shape


def integers(value: Value, role: str) -> list[int]:
    """The elements of a static value that gives a shape, axes or the like."""
    if value.dtype.kind not in "iu" or value.type.size > MAX_ATTRIBUTE_LENGTH:
        raise ShapeError(f"the {role} must be a few integers, not {value.type}")
    return list(static(value, role).ravel().tolist())


def scalar(value: Value, role: str) -> float:
    if value.type.size != 1:
        raise ShapeError(f"the {role} must be one number, not {value.type}")
    return float(static(value, role).item())


def unique_names(wanted: Iterable[str], fallback: str) -> list[str]:
    """The first use of each name keeps it. Later uses, and empty names, are numbered."""
    names = list(wanted)
    reserved = {"", *names}
    uses = {"": 1}
    for position, name in enumerate(names):
        number = uses.get(name, 0)
        if number:
            while (numbered := f"{name or fallback}_{number}") in reserved:
                number += 1
            names[position] = numbered
            reserved.add(numbered)
        uses[name] = number + 1
    return names
