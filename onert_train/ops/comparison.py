"""Comparisons, logic on their results, and choosing by them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onert_train.ir import BOOL, DType, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_same_dtype
from onert_train.ops.elementwise import Binary, Elementwise

if TYPE_CHECKING:
    from onert_train.ops.value import Value


def require_bool(x: TensorType, role: str) -> None:
    if x.dtype != BOOL:
        raise ShapeError(f"the {role} must be boolean, but is {x}")


class Comparison(Binary):
    """False wherever either side is NaN."""

    def result_dtype(self, *inputs: TensorType) -> DType:
        require_same_dtype(*inputs)
        return BOOL


class Less(Comparison):
    pass


class LessEqual(Comparison):
    pass


class Equal(Comparison):
    pass


class Logical(Elementwise):
    def result_dtype(self, *inputs: TensorType) -> DType:
        for x in inputs:
            require_bool(x, "input")
        return BOOL


class And(Logical):
    arity = 2


class Or(Logical):
    arity = 2


class Not(Logical):
    pass


class Select(Elementwise):
    """(condition, a, b): a where the condition holds, and b elsewhere."""

    arity = 3

    def result_dtype(self, *inputs: TensorType) -> DType:
        condition, a, b = inputs
        require_bool(condition, "condition")
        require_same_dtype(a, b)
        return a.dtype

    def gradient(
        self, dy: Value, y: Value, condition: Value, a: Value, b: Value
    ) -> tuple[None, Value, Value]:
        zero = dy.lift(0)
        return None, condition.apply(self, dy, zero), condition.apply(self, zero, dy)
