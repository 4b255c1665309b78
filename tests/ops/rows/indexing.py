"""Rows for `onert_train.ops.indexing`."""

import jax
import jax.numpy as jnp

from onert_train.ir import BOOL, FLOAT32, INT64
from onert_train.ops.indexing import ArgMax, ArgSort, Gather, ScatterAdd
from tests.ops.case import OpCase, Sample, integers, normal


def indices(size, *shape, **options):
    """Half of them count from the end."""
    return integers(*shape, low=-size, high=size - 1, **options)


def scatter_add(op, updates, at):
    shape = (*updates.shape[: op.axis], op.size, *updates.shape[op.axis + at.ndim :])
    return jax.vjp(lambda x: jnp.take(x, at, op.axis), jnp.zeros(shape, updates.dtype))[1](updates)[0]


def ranking(kind, oracle, **options):
    ties = integers(3, 9, 2, low=0, high=2, dtype=FLOAT32)
    return OpCase(
        kind,
        lambda op, x: oracle(x, op.axis).astype(INT64),
        [Sample(kind(1), normal(4, 37), **options), Sample(kind(1), ties, **options)],
        rejects=[(Sample(kind(1), normal(4, 0)), "is empty"), (Sample(kind(1), normal(4)), "does not exist")],
    )


ROWS = [
    OpCase(
        Gather,
        lambda op, x, at: jnp.take(x, at, op.axis),
        [
            Sample(Gather(0), normal(50, 67), indices(50, 4, 40, dtype=INT64)),
            Sample(Gather(1), normal(2, 5), indices(5)),
            Sample(Gather(1), integers(2, 5, low=0, high=1, dtype=BOOL), indices(5, 3)),
            Sample(Gather(1), normal(3, 5, 19), indices(5, 2, 4)),
        ],
        rejects=[(Sample(Gather(0), normal(3), normal(2)), "the indices must be integers")],
    ),
    OpCase(
        ScatterAdd,
        scatter_add,
        [
            Sample(ScatterAdd(0, 50), normal(4, 40, 67), indices(50, 4, 40, dtype=INT64)),
            Sample(ScatterAdd(1, 5), normal(2), indices(5)),
            Sample(ScatterAdd(1, 5), normal(4, 2, 9, 130), indices(5, 2, 9)),
        ],
        rejects=[(Sample(ScatterAdd(0, 4), normal(3, 2), indices(4, 2)), "the shape of the indices")],
    ),
    ranking(ArgMax, lambda x, axis: jnp.argmax(x, axis, keepdims=True)),
    ranking(ArgSort, lambda x, axis: jnp.argsort(-x, axis), refused_by=("native",)),
]
