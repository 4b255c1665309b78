"""Matrix products by NumPy's rules."""

from __future__ import annotations

from math import prod

from onert_train.ir.errors import ShapeError
from onert_train.ops.matmul import MatMul
from onert_train.ops.value import Value


def matmul(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    """A vector is a row on the left and a column on the right, and loses that axis again."""
    if not a.rank or not b.rank:
        raise ShapeError(f"a matrix product takes no scalars, but was given {a.type} and {b.type}")
    if b.rank == 1:
        column = matmul(a, b.reshape((b.shape[0], 1)), transpose_a)
        return column.reshape(column.shape[:-1])
    if b.rank == 2 and (a.rank == 1 or not transpose_a):
        # One tall matrix, so that the gradient of `b` is a single product and not a sum of many.
        rows = a.reshape((prod(a.shape[:-1]), a.shape[-1])).apply(MatMul(False, transpose_b), b)
        return rows.reshape((*a.shape[:-1], rows.shape[1]))
    if a.rank == 1:
        row = a.reshape((1, a.shape[0])).apply(MatMul(False, transpose_b), b)
        return row.reshape((*row.shape[:-2], row.shape[-1]))
    return a.apply(MatMul(transpose_a, transpose_b), b)
