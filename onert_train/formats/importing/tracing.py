"""What all importers share. An importer walks a file's operators at concrete shapes and emits IR."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from onert_train.ir import Array, Graph, Op, Operand, Operation, Origin, Shape, Storage, TensorType
from onert_train.ir.errors import FileError, GraphError, ShapeError, UnsupportedError
from onert_train.ir.limits import LimitError, enough_memory, require_operations
from onert_train.ir.op import HostEvaluator
from onert_train.ops.base import Unsupported
from onert_train.ops.composite import Composite, emit_parts
from onert_train.ops.control import Deferred, Specialized
from onert_train.ops.subgraphs import relabelled, without_dead_results
from onert_train.ops.value import Tracer, Value
from onert_train.ops.window import Sliding

# Emits one operator of a file, into the tracer of the inputs that it is given.
Converter: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]

# Attributes are a few numbers each. These limits keep a damaged file from making the load slow or large.
MAX_STATIC_WORK = 2**24
MAX_ATTRIBUTE_LENGTH = 2**16
MAX_NESTING = 8  # Of subgraphs inside the main graph.
# Operators and their inputs, over all walks of subgraphs. Unrolling stops at a quarter of it.
MAX_SUBGRAPH_WORK = 400_000

_UNKNOWN_SHAPE = "its input follows an unsupported operator, so its shape is not known"


class DataFileError(FileError):
    """A data file cannot be had, which is no fault of the model's own file."""


class _NotStatic(UnsupportedError):
    """An importer needs the content of a value that is computed while the model runs."""


class FileTracer(Tracer):
    """A tracer that can compute the values that do not depend on the model's inputs."""

    def __init__(self, evaluate: HostEvaluator) -> None:
        super().__init__()
        # It holds operands and no values, which refer to it, so that it lets go of the file as soon as it is dropped.
        self.scope: Mapping[Any, int] = {}  # The tensors of the graph whose walk ended last.
        self.stored_tensors: dict[int, object] = {}  # The file's own, by the operands that stand for them.
        self.unsalted = 0  # Operands that must not move the dropout masks of stored checkpoints.
        self._evaluate = evaluate
        self._definitions: dict[int, Operation] = {}  # Of the operands that depend on constants alone.
        self._computed: dict[int, Array] = {}
        self._guessed: set[int] = set()
        self._named: dict[tuple[str, str], int] = {}
        self._scopes: list[str] = []
        self._work = 0
        self._emitted = 0  # Operations, with those that were set aside.
        self._subgraph_work = 0
        self._composites: Counter[tuple[Composite, tuple[TensorType, ...]]] = Counter()

    def input(self, type: TensorType, name: str = "") -> Value:
        return self.value(self.add_operand(Operand(type, Storage.INPUT, name), allow_dynamic=True))

    def parameter(self, type: TensorType, like: Value) -> Value:
        """Stands for a value that a loop carries, starting as `like`, until its body is cut out."""
        value = self.value(self.add_operand(Operand(type), allow_dynamic=True))
        self.mark_guessed([value] if self.is_guessed(like) else [])
        return value

    def named_constant(self, name: str, read: Callable[[], Array], form: str = "") -> Value:
        """Returns the one operand of this name and form, however often its subgraph is traced."""
        if (name, form) not in self._named:
            self._named[name, form] = self.constant(read(), name).index
        return self.value(self._named[name, form])

    def end_walk(self, values: Mapping[Any, Value | None]) -> None:
        self.scope = {key: value.index for key, value in values.items() if value is not None}

    def add_operation(self, op: Op, inputs: Sequence[int]) -> tuple[int, ...]:
        if isinstance(op, Composite) and all(map(self._is_static, inputs)):
            # Only its parts can be computed now.
            return tuple([y.index for y in emit_parts(op, list(map(self.value, inputs)))])
        outputs = super().add_operation(op, inputs)
        if isinstance(op, Composite):
            types = tuple([self.operands[x].type for x in inputs])
            self._composites[op, types] += 1
            self._emitted += op.part_count(types)
        else:
            self._emitted += 1
        require_operations(self._emitted)
        if isinstance(op, Unsupported) or not self._guessed.isdisjoint(inputs):
            self._guessed.update(outputs)
        elif not (isinstance(op, Sliding) or op.allows_dynamic) and all(map(self._is_static, inputs)):
            self._definitions.update(dict.fromkeys(outputs, self.operations[-1]))
        return outputs

    def inner_operands(self) -> int:
        """Counts the operands that the composites so far would add if they were in parts."""
        return sum(op.inner_operands(types) * count for (op, types), count in self._composites.items())

    def finish(self, outputs: Iterable[int]) -> Graph:
        return without_dead_results(super().finish(outputs))

    def is_guessed(self, value: Value) -> bool:
        """Tells whether the value's shape rests on what the file declares for an unsupported operator."""
        return value.index in self._guessed

    def mark_guessed(self, values: Iterable[Value]) -> None:
        self._guessed.update(value.index for value in values)

    @contextmanager
    def inside(self, scope: str, work: int) -> Iterator[None]:
        """Counts and limits one walk of a graph of the file, the main one included."""
        if scope in self._scopes:
            raise UnsupportedError(f"{scope} calls itself, and recursion is not supported")
        if len(self._scopes) > MAX_NESTING:
            raise UnsupportedError(f"its subgraphs are nested more than {MAX_NESTING} deep")
        self._subgraph_work += 1 + work if self._scopes else 0
        if self._subgraph_work > MAX_SUBGRAPH_WORK:
            raise UnsupportedError(f"its subgraphs take over {MAX_SUBGRAPH_WORK:,} steps to trace")
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.pop()

    @property
    def may_unroll(self) -> bool:
        return self._subgraph_work < MAX_SUBGRAPH_WORK // 4

    @contextmanager
    def operator(self, origin: Origin) -> Iterator[str]:
        """Traces one operator, and names it in errors. One in a subgraph counts as the outer, and yields its place."""
        place = f"{origin} of {self._scopes[-1]}" if len(self._scopes) > 1 else ""
        self.origin = self.origin if place else origin
        try:
            yield place
        except (FileError, GraphError) as error:
            cause = str(error).replace(f" in {self.origin}", "")
            kind = ShapeError if isinstance(error, ShapeError) else FileError
            raise kind(f"{place or origin}: {cause}") from None

    def name_result(self, result: Value, name: str, first_new: int) -> None:
        """Names an operator's result, unless it hands on its input, which has a name, or a constant."""
        if result.index >= first_new and self.operands[result.index].storage is Storage.COMPUTED:
            self.rename(result.index, name)

    def attempt(
        self,
        convert: Converter,
        inputs: Sequence[Value],
        declared: tuple[TensorType, ...],
        place: str = "",
        allows_dynamic: bool = False,
        kind: str = "",
    ) -> Sequence[Value]:
        """Emits `convert`, or a placeholder if it is unsupported or has to wait for its inputs."""
        start = len(self.operations)
        try:
            if allows_dynamic or not any(value.type.is_dynamic for value in inputs):
                return convert(inputs)
            reason = None
        except LimitError:
            raise
        except _NotStatic:
            reason = None
        except UnsupportedError as error:
            reason = str(error)
        except ShapeError:
            # Declared shapes may be stale, so a misfit behind a placeholder proves no damage.
            if not any(map(self.is_guessed, inputs)):
                raise
            reason = _UNKNOWN_SHAPE
        del self.operations[start:]
        if reason is not None:
            return self.placeholder(reason, inputs, declared, place)
        specialize = partial(_specialize, self._evaluate, convert, self.origin)
        return self.emit(
            Deferred(specialize, tuple([type.made_dynamic() for type in declared]), kind), *inputs
        )

    def placeholder(
        self, reason: str, inputs: Sequence[Value], declared: tuple[TensorType, ...], place: str = ""
    ) -> Sequence[Value]:
        return self.emit(Unsupported(f"{place}: {reason}" if place else reason, declared), *inputs)

    def known(self, value: Value) -> Array | None:
        """Returns the value's content, if that can be had now."""
        try:
            return self.static(value.index, "value")
        except UnsupportedError:
            return None

    def static(self, operand: int, role: str) -> Array:
        if not self._is_static(operand):
            if operand in self._guessed:
                raise UnsupportedError(f"an unsupported operator computes its {role}")
            raise _NotStatic(f"its {role} must be constant, not computed while the model runs")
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


class _RunTimeTracer(FileTracer):
    """Its inputs have arrived, so their content is static too. It records which ones were looked at."""

    def __init__(self, evaluate: HostEvaluator, arrays: Sequence[Array]) -> None:
        super().__init__(evaluate)
        self._arrays = {self.input(TensorType.of(array)).index: array for array in arrays}
        self.read: set[int] = set()

    def _is_static(self, operand: int) -> bool:
        return operand in self._arrays or super()._is_static(operand)

    def _data(self, operand: int) -> Array | None:
        if operand not in self._arrays:
            return super()._data(operand)
        self.read.add(self.inputs.index(operand))
        return self._arrays[operand]


def _specialize(
    evaluate: HostEvaluator, convert: Converter, origin: Origin, arrays: Sequence[Array]
) -> Specialized:
    tracer = _RunTimeTracer(evaluate, arrays)
    graph = tracer.finish([output.index for output in convert(list(map(tracer.value, tracer.inputs)))])
    return Specialized(relabelled(graph, lambda _: origin), frozenset(tracer.read))


def tracer_of(value: Value) -> FileTracer:
    assert isinstance(value.tracer, FileTracer)
    return value.tracer


def static(value: Value, role: str = "attribute") -> Array:
    """Returns a value's content. If that depends on the model's inputs, the operator is deferred until they come."""
    return tracer_of(value).static(value.index, role)


def known_shape(value: Value) -> Shape:
    """Returns the shape, where it is to become data. A guess would outlive the placeholder that it came from."""
    if tracer_of(value).is_guessed(value):
        raise UnsupportedError(_UNKNOWN_SHAPE)
    return value.shape


def integers(value: Value, role: str) -> list[int]:
    """Returns the elements of a static value that gives a shape, axes or the like."""
    if value.dtype.kind not in "iu" or value.type.size > MAX_ATTRIBUTE_LENGTH:
        raise ShapeError(f"the {role} must be a few integers, not {value.type}")
    return list(static(value, role).ravel().tolist())


def scalar(value: Value, role: str) -> float:
    if value.type.size != 1:
        raise ShapeError(f"the {role} must be one number, not {value.type}")
    return float(static(value, role).item())


def unique_names(wanted: Iterable[str], fallback: str) -> list[str]:
    """Numbers repeated and empty names. The first use of each name keeps it."""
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


@contextmanager
def blaming(path: Path, faults: tuple[type[Exception], ...] = (FileError, GraphError)) -> Iterator[None]:
    """Reports whatever is wrong inside the block as a fault of the file."""
    try:
        with enough_memory(str(path)):
            yield
    except DataFileError:
        raise
    except faults as error:
        raise FileError(
            f"{path} is damaged or not valid: {error}. Copy or convert the model again."
        ) from None
