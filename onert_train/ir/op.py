"""What the graph needs to know of any operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from enum import Enum, IntEnum
from typing import Any, ClassVar, TypeAlias, cast

from onert_train.ir.types import Array, TensorType

# For each input, the axis along which several invocations lie one after another; None if all share it.
BatchAxes: TypeAlias = tuple[int | None, ...]


class Phase(Enum):
    """What an operation is for."""

    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class Stage(IntEnum):
    """When, and how often, an operation runs."""

    SETUP = 0  # Once: it depends on constants alone.
    PROLOGUE = 1  # Once a step: it depends on variables, but not on the batch.
    BODY = 2  # Once for each micro-batch.
    EPILOGUE = 3  # Once a step, on sums over the micro-batches.
    UPDATE = 4  # Once a step, unless the epilogue found a fault or only gradients are wanted.


@dataclass(frozen=True)
class Op:
    """An operation's kind and attributes. Subclasses are frozen dataclasses."""

    # The output is the first input's memory under another shape, so no kernel runs.
    is_view: ClassVar[bool] = False
    # A view that shows only a part of its input starts at this byte. A subclass may make it a field.
    part_at = cast("int | None", None)
    # The inputs were written side by side into the output's memory, so no kernel runs.
    is_join: ClassVar[bool] = False
    # The first so many outputs are written over the first so many inputs. A subclass may make it a field.
    overwrites = 0
    # Its inputs and outputs may have shapes that are known only at run time.
    allows_dynamic: ClassVar[bool] = False
    # It only lays a weight out anew. If memory is short, it runs before each use and not once.
    is_second_form: ClassVar[bool] = False
    # The operation runs no earlier than this, whatever its inputs allow.
    earliest_stage: ClassVar[Stage] = Stage.SETUP
    # With fewer rows along axis 0 of its result, it runs well below its full speed.
    least_rows: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        # `dataclass` leaves a class's own method alone. Its method for each kind would take a quarter of a MiB.
        cls.__repr__ = vars(cls).get("__repr__", Op.__repr__)  # type: ignore[method-assign]

    def __repr__(self) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def has_kernel(self) -> bool:
        return not (self.is_view or self.is_join)

    def infer(self, *inputs: Any, **unused: Any) -> TensorType | tuple[TensorType, ...]:
        """Returns the type of each output, given one `TensorType` per input. Raises `ShapeError`."""
        raise NotImplementedError

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        """Returns the operation that does `copies` independent invocations of this one, and its output's batch axis.

        `inputs` are the types of one invocation. None means that no such operation is known, which is always safe.
        """
        return None

    def permuted(self, order: tuple[int, ...]) -> Op | None:
        """Returns the operation that maps the inputs, each transposed by `order`, to the output transposed likewise."""
        return None

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        """Counts the arithmetic in one invocation, for cost models."""
        return 0

    def streamed(self, inputs: Sequence[int]) -> Sequence[int]:
        """Picks the inputs that hold a stored weight, which a kernel can read some rows at a time."""
        return ()

    def classes_of(self, output: int) -> int | None:
        """Counts the classes that the output at this position stands for. None leaves that to its shape."""
        return None

    def output_types(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        inferred = self.infer(*inputs)
        return (inferred,) if isinstance(inferred, TensorType) else inferred


# Computes one operation on the host. Importers are handed one, since they know no backend.
HostEvaluator: TypeAlias = Callable[[Op, Sequence[Array]], Sequence[Array]]
