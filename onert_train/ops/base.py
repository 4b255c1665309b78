"""The base of operations that have a gradient, and the checks that shape rules share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from onert_train.ir import BatchAxes, Op, Shape, TensorType
from onert_train.ir.errors import ShapeError

if TYPE_CHECKING:
    from onert_train.ops.value import Value

Item = TypeVar("Item")


class Differentiable(Op):
    """An operation with a gradient rule."""

    # The kind of weight that a constant is when it arrives at each of these input positions.
    weight_kinds: ClassVar[Mapping[int, str]] = {}
    # True if the output only rearranges the inputs, so that a weight is still a weight behind it.
    preserves_values: ClassVar[bool] = False

    def gradient(self, *values: Any, **unused: Any) -> Sequence[Value | None]:
        """Emits the gradient of each input, or None where it is zero, given `dy, y, *inputs`.

        The caller sums fan-out, undoes broadcasting and drops whatever it does not need.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Unsupported(Op):
    """Stands for an operator that an importer cannot express, so that one error can list them all."""

    reason: str
    outputs: tuple[TensorType, ...]
    allows_dynamic = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.outputs


def require_rank(x: TensorType, rank: int, role: str) -> None:
    if x.rank != rank:
        raise ShapeError(f"the {role} must have rank {rank}, but is {x}")


def require_axis(x: TensorType, axis: int) -> None:
    if not 0 <= axis < x.rank:
        raise ShapeError(f"axis {axis} does not exist in {x}, which has rank {x.rank}")


def require_same_dtype(*inputs: TensorType) -> None:
    if any(x.dtype != inputs[0].dtype for x in inputs):
        raise ShapeError(f"the inputs must have one element type, but are {', '.join(map(str, inputs))}")


def require_float(*inputs: TensorType) -> None:
    require_same_dtype(*inputs)
    if not inputs[0].is_float:
        raise ShapeError(f"needs floating-point numbers, but was given {inputs[0]}")


def require_type(x: TensorType, expected: TensorType, role: str) -> None:
    if x != expected:
        raise ShapeError(f"the {role} must be {expected}, but is {x}")


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ShapeError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(result)


def broadcast_batch_axis(axes: BatchAxes, shapes: Sequence[Shape]) -> int | None:
    """Returns the batch axis of the broadcast of `shapes`, or None if stacking invocations would mix them."""
    result = broadcast_shape(*shapes)
    from_end = {axis - len(shape) for axis, shape in zip(axes, shapes, strict=True) if axis is not None}
    if len(from_end) != 1:
        return None
    (back,) = from_end
    for axis, shape in zip(axes, shapes, strict=True):
        size = shape[back] if -back <= len(shape) else 1
        if size != (1 if axis is None else result[back]):
            return None
    return len(result) + back


def scaled(shape: Shape, axis: int, factor: int) -> Shape:
    return (*shape[:axis], shape[axis] * factor, *shape[axis + 1 :])


def reordered(items: Sequence[Item], order: Sequence[int]) -> tuple[Item, ...]:
    return tuple([items[axis] for axis in order])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple([order.index(axis) for axis in range(len(order))])
