"""Rows for `onert_train.ops.comparison`."""

import jax.numpy as jnp
import numpy as np

from onert_train.ir import BOOL, FLOAT32
from onert_train.ops.comparison import And, Equal, Less, LessEqual, Not, Or, Select
from tests.ops.case import OpCase, Sample, given, integers, normal


def flags(*shape):
    return integers(*shape, low=0, high=1, dtype=BOOL)


def comparison(kind, oracle):
    return OpCase(
        kind,
        lambda op, a, b: oracle(a, b),
        [
            Sample(kind(), integers(3, 7, low=0, high=2), integers(7, low=0, high=2)),
            Sample(kind(), given([[np.nan], [1], [np.inf]]), given([np.nan, 1, 2], FLOAT32)),
        ],
        rejects=[(Sample(kind(), normal(2), integers(2)), "one element type")],
    )


def logical(kind, oracle):
    return OpCase(
        kind,
        lambda op, *inputs: oracle(*inputs),
        [Sample(kind(), *[flags(4, 5), flags(5)][: kind.arity])],
        rejects=[(Sample(kind(), *[integers(2)] * kind.arity), "must be boolean")],
    )


ROWS = [
    comparison(Less, jnp.less),
    comparison(LessEqual, jnp.less_equal),
    comparison(Equal, jnp.equal),
    logical(And, jnp.logical_and),
    logical(Or, jnp.logical_or),
    logical(Not, jnp.logical_not),
    OpCase(
        Select,
        lambda op, condition, a, b: jnp.where(condition, a, b),
        [
            Sample(Select(), flags(3, 5), normal(3, 5), normal(3, 5)),
            Sample(Select(), flags(4, 1), normal(5), normal()),
            Sample(Select(), flags(6), integers(6), integers(2, 6)),
        ],
        rejects=[
            (Sample(Select(), normal(2), normal(2), normal(2)), "the condition must be boolean"),
            (Sample(Select(), flags(2), normal(2), integers(2)), "one element type"),
        ],
    ),
]
