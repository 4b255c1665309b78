"""Rows for `onert_train.ops.reduction`."""

import jax
import jax.numpy as jnp

from onert_train.ir import FLOAT32
from onert_train.ops.reduction import CumSum, LogSoftmax, Max, Mean, Prod, Softmax, Sum
from tests.ops.case import OpCase, Sample, given, integers, normal

REDUCTIONS = [
    ((), ()),
    ((37,), (0,)),
    ((5, 37), (1,)),
    ((5, 37), (0,)),
    ((3, 1, 4), (1,)),
    ((2, 5, 3, 19), (1, 2)),  # Global pooling.
    ((2, 5, 3, 19), (0, 1, 2)),  # A bias's gradient.
    ((3, 4, 5, 2, 3), (0, 2, 4)),
    ((701, 101), (0,)),
    ((701, 101), (0, 1)),
]


def reduction(kind, oracle, *more):
    return OpCase(
        kind,
        lambda op, x: oracle(x, op.axes, dtype=x.dtype, keepdims=True),
        [*(Sample(kind(axes), normal(*shape)) for shape, axes in REDUCTIONS), *more],
        rejects=[
            (Sample(kind((2,)), normal(2, 3)), "axis 2 does not exist"),
            (Sample(kind((-1,)), normal(2, 3)), "axis -1 does not exist"),
            (Sample(kind((1, 0)), normal(2, 3)), "distinct and in rising order"),
            (Sample(kind((1, 1)), normal(2, 3)), "distinct and in rising order"),
        ],
    )


def along_axis(kind, oracle):
    return OpCase(
        kind,
        lambda op, x: oracle(x, axis=op.axis),
        [
            Sample(kind(1), normal(4, 10)),
            Sample(kind(1), normal(3, 37)),
            Sample(kind(1), normal(3, 1)),
            Sample(kind(0), normal(5)),
            Sample(kind(3), normal(2, 1, 3, 17)),
            Sample(kind(1), normal(2, 5, 19)),
            Sample(kind(1), normal(2, 5, mean=1e3)),  # Overflows an unshifted exponential.
            Sample(kind(1), normal(3, 19, scale=60)),  # Most probabilities underflow.
            Sample(kind(1), normal(701, 101)),
        ],
        rejects=[
            (Sample(kind(1), normal(4)), "axis 1 does not exist"),
            (Sample(kind(0), integers(4)), "needs floating-point numbers"),
            (Sample(kind(1), normal(4, 0)), "axis 1 of float32[4, 0] is empty"),
        ],
    )


ROWS = [
    reduction(Sum, jnp.sum, Sample(Sum((0,)), normal(0, 3)), Sample(Sum((1,)), integers(3, 5))),
    reduction(Mean, jnp.mean),
    OpCase(
        Max,
        lambda op, x: x.max(op.axes, keepdims=True),
        [
            Sample(Max((1,)), normal(5, 37)),
            Sample(Max((0, 2)), normal(3, 4, 5, 19)),
            Sample(Max((1,)), integers(3, 5)),
            Sample(Max((0,)), integers(5, 19, low=0, high=2, dtype=FLOAT32), smooth=False),
        ],
        rejects=[(Sample(Max((1,)), normal(3, 0)), "has no maximum")],
    ),
    OpCase(
        Prod,
        lambda op, x: x.prod(op.axes, dtype=x.dtype, keepdims=True),
        [
            Sample(Prod((0, 2)), normal(2, 3, 3), refused_by=("native",)),
            Sample(Prod((1,)), given([[2, 0, 3], [0, 5, 0], [1, 2, 3]]), refused_by=("native",)),
        ],
    ),
    OpCase(
        CumSum,
        lambda op, x: x.cumsum(op.axis, x.dtype),
        [Sample(CumSum(0), integers(5, 2)), Sample(CumSum(1), normal(2, 7, 3), refused_by=("native",))],
        rejects=[(Sample(CumSum(1), normal(4)), "axis 1 does not exist")],
    ),
    along_axis(Softmax, jax.nn.softmax),
    along_axis(LogSoftmax, jax.nn.log_softmax),
]
