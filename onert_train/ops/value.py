"""Values: operands of a graph under construction, with arithmetic that emits operations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import log, prod
from typing import Any

import numpy as np

from onert_train.ir import INT64, Array, DType, GraphBuilder, Op, Operand, Shape, Storage, TensorType
from onert_train.ir.errors import GraphError, ShapeError, UnsupportedError
from onert_train.ir.limits import MAX_TABLE, MAX_TABLES, LimitError
from onert_train.ops import comparison, elementwise, maths, movement, reduction
from onert_train.ops.matmul import matmul
from onert_train.ops.subscripts import subscript


class Tracer(GraphBuilder):
    """A graph builder that speaks in values."""

    _table_elements = 0

    def value(self, operand: int) -> Value:
        return Value(self, operand)

    def declare(self, storage: Storage, type: TensorType, name: str = "") -> Value:
        return Value(self, self.add_operand(Operand(type, storage, name)))

    def constant(self, data: Array, name: str = "") -> Value:
        return Value(self, self.add_operand(Operand(TensorType.of(data), Storage.CONSTANT, name, data)))

    def reserve_table(self, count: int) -> None:
        """Checks the limits, before an array is made whose size is only a number in a file."""
        if count > MAX_TABLE:
            raise UnsupportedError(f"it needs a table of {count:,} elements; the limit is {MAX_TABLE:,}")
        self._table_elements += count
        if self._table_elements > MAX_TABLES:
            raise LimitError(
                f"the model's ranges and tables of positions take over {MAX_TABLES:,} elements, which is the "
                "limit. Use smaller inputs, or split the model"
            )

    def counting(self, count: int, dtype: DType = INT64) -> Array:
        """Returns a table of 0, 1 and so on."""
        self.reserve_table(count)
        return np.arange(count, dtype=dtype)

    def emit(self, op: Op, *inputs: Value) -> tuple[Value, ...]:
        if any(value.tracer is not self for value in inputs):
            raise GraphError(f"{op.name} was given a value of another graph; make all from one builder")
        return tuple([Value(self, out) for out in self.add_operation(op, [value.index for value in inputs])])


class Value:
    """A tensor in a graph that is being built."""

    __slots__ = ("index", "tracer")
    # Makes `array * value` call `__rmul__` instead of looping over the array.
    __array_ufunc__ = None
    __iter__ = None  # Or Python would loop over it by indexing.

    def __init__(self, tracer: Tracer, index: int) -> None:
        self.tracer = tracer
        self.index = index

    @property
    def type(self) -> TensorType:
        return self.tracer.operands[self.index].type

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"<Value {self.type}>"

    def __bool__(self) -> bool:
        raise GraphError("a value is not known while the graph is built, so it cannot steer a Python `if`")

    def apply(self, op: Op, *others: Value | float | Array) -> Value:
        """Emits an operation with one output, whose first input is this value."""
        return self.tracer.emit(op, self, *map(self.lift, others))[0]

    def lift(self, other: Value | float | Array) -> Value:
        """Returns `other` as a value; a number or array becomes a constant of this value's element type."""
        if isinstance(other, Value):
            return other
        try:
            if other is not None:
                return self.tracer.constant(np.array(other, self.dtype, order="C"))
        except (TypeError, ValueError, OverflowError):
            pass
        raise GraphError(f"expected a value, or numbers that fit {self.dtype.name}, but was given {other!r}")

    def axis(self, axis: int) -> int:
        """Counts `axis` from the front."""
        if not -self.rank <= axis < self.rank:
            raise ShapeError(f"axis {axis} does not exist in {self.type}, which has rank {self.rank}")
        return axis % self.rank

    def __add__(self, other: Value | float | Array) -> Value:
        return self.apply(elementwise.Add(), other)

    def __sub__(self, other: Value | float | Array) -> Value:
        return self.apply(elementwise.Sub(), other)

    def __mul__(self, other: Value | float | Array) -> Value:
        return self.apply(elementwise.Mul(), other)

    def __truediv__(self, other: Value | float | Array) -> Value:
        return self.apply(elementwise.Div(), other)

    def __radd__(self, other: float | Array) -> Value:
        return self.lift(other) + self

    def __rsub__(self, other: float | Array) -> Value:
        return self.lift(other) - self

    def __rmul__(self, other: float | Array) -> Value:
        return self.lift(other) * self

    def __rtruediv__(self, other: float | Array) -> Value:
        return self.lift(other) / self

    def __pow__(self, power: Value | float | Array) -> Value:
        return self.apply(maths.Pow(), power)

    def __rpow__(self, base: float) -> Value:
        if not base > 0:
            raise GraphError(f"only a positive number can be raised to a value's power, not {base}")
        return (self * log(base)).exp()

    def __matmul__(self, other: Value | Array) -> Value:
        return matmul(self, self.lift(other))

    def __rmatmul__(self, other: Array) -> Value:
        return matmul(self.lift(other), self)

    def __lt__(self, other: Value | float) -> Value:
        return self.apply(comparison.Less(), other)

    def __le__(self, other: Value | float) -> Value:
        return self.apply(comparison.LessEqual(), other)

    def __gt__(self, other: Value | float) -> Value:
        return self.lift(other) < self

    def __ge__(self, other: Value | float) -> Value:
        return self.lift(other) <= self

    def equal(self, other: Value | float | Array) -> Value:
        return self.apply(comparison.Equal(), other)

    def __getitem__(self, key: Any) -> Value:
        """Indexes as NumPy does. An array of indices may be a value; a mask must be a NumPy array."""
        return subscript(self, key)

    def stop_gradient(self) -> Value:
        """Returns the same numbers, which the backward pass takes for constants."""
        return self.apply(elementwise.StopGradient()) if self.type.is_float else self

    def __neg__(self) -> Value:
        return self.apply(elementwise.Neg())

    def __abs__(self) -> Value:
        return self.apply(elementwise.Abs())

    def sign(self) -> Value:
        return self.apply(elementwise.Sign())

    def sqrt(self) -> Value:
        return self.apply(elementwise.Sqrt())

    def tanh(self) -> Value:
        return self.apply(maths.Tanh())

    def sigmoid(self) -> Value:
        return self.apply(elementwise.Sigmoid())

    def softplus(self) -> Value:
        return self.apply(elementwise.Softplus())

    def softmax(self, axis: int = -1) -> Value:
        return self.apply(reduction.Softmax(self.axis(axis)))

    def log_softmax(self, axis: int = -1) -> Value:
        return self.apply(reduction.LogSoftmax(self.axis(axis)))

    def maximum(self, other: Value | float | Array) -> Value:
        return self.apply(maths.Maximum(), other)

    def minimum(self, other: Value | float | Array) -> Value:
        return self.apply(maths.Minimum(), other)

    def exp(self) -> Value:
        return self.apply(elementwise.Exp())

    def log(self) -> Value:
        return self.apply(elementwise.Log())

    def clip(self, low: float = -np.inf, high: float = np.inf) -> Value:
        return self.apply(elementwise.Clip(low, high))

    def astype(self, dtype: Any) -> Value:
        return self if self.dtype == dtype else self.apply(elementwise.Cast(np.dtype(dtype)))

    def reshape(self, shape: int | Iterable[int]) -> Value:
        """Reshapes; one dimension may be -1."""
        sizes = tuple(map(int, _several(shape)))
        known = prod(size for size in sizes if size != -1)
        if sizes.count(-1) == 1 and known > 0 and self.type.size % known == 0:
            sizes = tuple(self.type.size // known if size == -1 else size for size in sizes)
        return self if sizes == self.shape else self.apply(movement.Reshape(sizes))

    def transpose(self, order: Iterable[int]) -> Value:
        axes = tuple(self.axis(int(axis)) for axis in order)
        return self if axes == tuple(range(self.rank)) else self.apply(movement.Transpose(axes))

    def broadcast_to(self, shape: Shape) -> Value:
        return self if shape == self.shape else self.apply(movement.BroadcastTo(shape))

    def sum(self, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Value:
        return self.reduce(reduction.Sum, axes, keepdims)

    def mean(self, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Value:
        return self.reduce(reduction.Mean, axes, keepdims)

    def max(self, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Value:
        return self.reduce(reduction.Max, axes, keepdims)

    def reduce(self, kind: reduction.Kind, axes: int | Sequence[int] | None, keepdims: bool) -> Value:
        """Reduces over `axes`, or over all of them."""
        chosen = tuple(
            range(self.rank) if axes is None else sorted({self.axis(int(axis)) for axis in _several(axes)})
        )
        reduced = self.apply(kind(chosen)) if chosen else self
        if keepdims:
            return reduced
        return reduced.reshape(size for axis, size in enumerate(self.shape) if axis not in chosen)


def _several(given: int | Iterable[int]) -> Iterable[int]:
    return given if isinstance(given, Iterable) else (given,)
