"""The graph: operands and operations by index, with use-def links."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from onert_train.ir.op import Op, Phase, Stage
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import FLOAT32, Array, TensorType


class Storage(Enum):
    """Where an operand's value comes from."""

    COMPUTED = "computed"  # An operation defines it.
    INPUT = "input"  # The caller gives one for each micro-batch.
    CONSTANT = "constant"  # `data` holds it.
    VARIABLE = "variable"  # It outlives the step, under its name: a weight, or optimizer state.
    ACCUMULATOR = "accumulator"  # Each replica has its own, carried from one micro-batch to the next.


class Operand(NamedTuple):
    type: TensorType
    storage: Storage = Storage.COMPUTED
    name: str = ""
    data: Array | None = None
    space: str = ""  # The memory that lowering put it in, unless that is the host's.
    # How the file stores it. A constant's `data` is the stored integers; an activation holds real values.
    quantization: Quantization | None = None
    # What the format says of a constant: "learned", or "vocabulary" for a learned row for each token.
    role: str = ""

    @property
    def real(self) -> Array | None:
        """Returns a constant's values, as the layers see them."""
        if self.data is None:
            return None
        if self.quantization:
            return self.quantization.real(self.data)
        return self.data.astype(FLOAT32) if self.data.dtype.name == "float16" else self.data

    @property
    def is_planned(self) -> bool:
        """Tells whether the plan places it, and no backend while the model runs."""
        return not self.space and not self.type.is_dynamic


class Origin(NamedTuple):
    """The layer of the user's model that an operation computes, differentiates or updates."""

    position: int  # Among the file's operators; -1 for what the compiler added.
    kind: str  # As the file format spells it: "CONV_2D".
    name: str

    def __str__(self) -> str:
        place = f" (operator {self.position})" if self.position >= 0 else ""
        return f"{self.kind} {self.name!r}{place}" if self.name else f"{self.kind}{place}"


NO_ORIGIN = Origin(-1, "graph", "")


class Operation(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    origin: Origin = NO_ORIGIN
    phase: Phase = Phase.FORWARD
    # Lowering fills in the rest.
    stage: Stage = Stage.BODY
    backend: str = ""
    scratch: int | None = None  # An operand that lives only while this operation runs.
    reuses: int | None = None  # An input that nothing reads afterwards, and whose memory the output takes.

    def __str__(self) -> str:
        return f"{self.op.name} in {self.origin}"


@dataclass(frozen=True, eq=False)
class Graph:
    """An immutable graph whose operations stand in an order in which they can run.

    Passes keep operand indices, so an operand that no operation mentions is simply unused.
    """

    operands: tuple[Operand, ...]
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # For a model with variables: each constant that a session replaces after a run, and its replacement.
    state: tuple[tuple[int, int], ...] = ()

    @cached_property
    def producer(self) -> dict[int, int]:
        """Returns the position of the operation that defines each computed operand."""
        return {out: at for at, operation in enumerate(self.operations) for out in operation.outputs}

    @cached_property
    def users(self) -> tuple[list[int], ...]:
        """Lists, for each operand, the positions of the operations that read it, once per use."""
        users: tuple[list[int], ...] = tuple([] for _ in self.operands)
        for at, operation in enumerate(self.operations):
            for operand in operation.inputs:
                users[operand].append(at)
        return users

    @cached_property
    def _types(self) -> list[TensorType]:
        return [operand.type for operand in self.operands]

    def definition(self, operand: int) -> Operation | None:
        at = self.producer.get(operand)
        return None if at is None else self.operations[at]

    def viewed(self, operand: int) -> int:
        """Returns the operand that this one is a view of, or itself."""
        while (operation := self.definition(operand)) is not None and operation.op.is_view:
            operand = operation.inputs[0]
        return operand

    def work(self, operation: Operation) -> int:
        """Counts an operation's multiply-adds or, if it has none, the elements that it writes."""
        if not operation.outputs:
            return 0
        output = self.operands[operation.outputs[0]].type
        return operation.op.multiply_adds(self.types(operation.inputs), output) or abs(output.size)

    def types(self, operands: Iterable[int]) -> tuple[TensorType, ...]:
        return tuple(map(self._types.__getitem__, operands))

    def downstream(self, sources: Iterable[int]) -> set[int]:
        """Returns `sources` and every operand that depends on one of them."""
        reached = set(sources)
        for operation in self.operations:
            if not reached.isdisjoint(operation.inputs):
                reached.update(operation.outputs)
        return reached

    def with_operations(self, operations: Iterable[Operation]) -> Graph:
        return replace(self, operations=tuple(operations))

    def pruned(self) -> Graph:
        """Drops the operations that neither reach an output nor have an effect."""
        needed, kept = set(self.outputs), []
        for operation in reversed(self.operations):
            has_effect = operation.op.overwrites or not operation.outputs
            if has_effect or not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                kept.append(operation)
        return self.with_operations(reversed(kept))
