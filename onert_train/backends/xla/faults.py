"""A jitted function cannot raise, so it returns a row for each check: what failed, and two numbers about it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from onert_train.ir import Array, Op
from onert_train.ir.errors import NonFiniteError
from onert_train.ops.indexing import Gather, ScatterAdd, out_of_range
from onert_train.ops.step import CheckFinite

_NOT_FINITE, _OUT_OF_RANGE = 1, 2


def find_fault(op: Op, inputs: Sequence[Any]) -> Any:
    if isinstance(op, CheckFinite):
        return jnp.array([~jnp.isfinite(inputs[0] ** 2).all() * _NOT_FINITE, 0, 0], jnp.int64)
    if isinstance(op, Gather | ScatterAdd) and inputs[1].size:
        size = inputs[0].shape[op.axis] if isinstance(op, Gather) else op.size
        indices = inputs[1].ravel().astype(jnp.int64)
        wrong = (indices < -size) | (indices >= size)
        return jnp.array([wrong.any() * _OUT_OF_RANGE, indices[wrong.argmax()], size], jnp.int64)
    return None


def raise_first(faults: Array) -> None:
    for kind, index, size in faults[faults[:, 0] != 0].tolist():
        raise NonFiniteError if kind == _NOT_FINITE else out_of_range(index, size)
