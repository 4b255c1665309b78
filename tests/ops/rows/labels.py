"""Rows for `onert_train.ops.labels`."""

import jax
import jax.numpy as jnp

from onert_train.ir import FLOAT32, INT64
from onert_train.ops.labels import OneHot, SameArgMax
from tests.ops.case import OpCase, Sample, integers, normal


def tied(*shape):
    return integers(*shape, low=0, high=2, dtype=FLOAT32)


ROWS = [
    OpCase(
        OneHot,
        lambda op, indices: jax.nn.one_hot(indices, op.depth, dtype=op.dtype),
        [
            Sample(OneHot(10, FLOAT32), integers(7, low=0, high=9)),
            Sample(OneHot(19, FLOAT32), integers(3, 11, low=-3, high=22)),  # Some lie outside.
            Sample(OneHot(1, FLOAT32), integers(low=0, high=0)),
            Sample(OneHot(101, FLOAT32), integers(701, low=0, high=100)),
            Sample(OneHot(4, FLOAT32), integers(5, low=0, high=3, dtype=INT64)),
        ],
        rejects=[(Sample(OneHot(3, FLOAT32), normal(2)), "the indices must be integers")],
    ),
    OpCase(
        SameArgMax,
        lambda op, a, b: (jnp.argmax(a, -1, keepdims=True) == jnp.argmax(b, -1, keepdims=True)).astype(
            a.dtype
        ),
        [
            Sample(SameArgMax(), normal(41, 3), normal(41, 3)),
            Sample(SameArgMax(), normal(1), normal(1)),
            Sample(SameArgMax(), tied(4, 9, 19), tied(4, 9, 19)),
            Sample(SameArgMax(), normal(2001, 37, mean=-9), normal(2001, 37)),
        ],
        rejects=[
            (Sample(SameArgMax(), normal(2, 3), normal(2, 4)), "the targets must be float32[2, 3]"),
            (Sample(SameArgMax(), normal(), normal()), "does not exist"),
            (Sample(SameArgMax(), normal(2, 0), normal(2, 0)), "is empty"),
            (Sample(SameArgMax(), integers(2), integers(2)), "needs floating-point numbers"),
        ],
    ),
]
