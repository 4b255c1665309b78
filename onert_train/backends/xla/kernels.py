"""JAX kernels. Most are the reference kernels, traced with `jax.numpy`; those here are the exceptions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from onert_train.backends.reference import registry as reference
from onert_train.backends.reference.movement import as_slices
from onert_train.backends.xla.windows import WINDOW_KERNELS, ImageAxes
from onert_train.ir import Op, TensorType
from onert_train.ops import indexing, movement
from onert_train.ops.external import JaxCall
from onert_train.ops.layout import ChannelsFirst, Reshaped


def _scatter_add(op: indexing.ScatterAdd, updates: Any, indices: Any) -> Any:
    shape = (*updates.shape[: op.axis], op.size, *updates.shape[op.axis + indices.ndim :])
    return jnp.zeros(shape, updates.dtype).at[(*[slice(None)] * op.axis, indices)].add(updates)


KERNELS: dict[type[Op], Callable[..., Any]] = {
    indexing.Gather: lambda op, x, indices: jnp.take(x, indices, op.axis, mode="wrap"),
    indexing.ScatterAdd: _scatter_add,
    Reshaped: lambda op, x: x.reshape(op.shape),
    movement.SliceGradient: lambda op, dy: jnp.zeros(op.shape, dy.dtype).at[as_slices(op.ranges)].set(dy),
}


def has_kernel(op: Op) -> bool:
    kind = type(op.op if isinstance(op, ChannelsFirst) else op)
    is_traceable = kind in reference.KERNELS and kind not in reference.NUMPY_ONLY
    return kind is JaxCall or kind in KERNELS or kind in WINDOW_KERNELS or is_traceable


def compute(op: Op, inputs: Sequence[Any], types: Sequence[TensorType]) -> list[Any]:
    if isinstance(op, JaxCall):
        results = tuple(op.function(*inputs))
    elif isinstance(op, ChannelsFirst):
        results = WINDOW_KERNELS[type(op.op)](op.op, ImageAxes("NCHW"), types[0], *inputs)
    elif type(op) in WINDOW_KERNELS:
        results = WINDOW_KERNELS[type(op)](op, ImageAxes("NHWC"), types[0], *inputs)
    elif type(op) in KERNELS:
        results = KERNELS[type(op)](op, *inputs)
    else:
        results = reference.KERNELS[type(op)](jnp, op, *inputs)
    pairs = zip(results if isinstance(results, tuple) else (results,), types, strict=True)
    return [jnp.broadcast_to(jnp.asarray(result, type.dtype), type.shape) for result, type in pairs]
