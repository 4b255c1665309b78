"""Rows for `onert_train.ops.elementwise`."""

from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onert_train.ir import BOOL, FLOAT32, FLOAT64, INT32, INT64
from onert_train.ops import elementwise as ops
from tests.ops.case import OpCase, Sample, given, integers, normal, positive

# Rank 0, no elements, a tail at every vector width, and enough to be split among threads.
SHAPES = [(), (2, 0), (3, 37), (70_001,)]
BROADCASTS = [
    ((), ()),
    ((3, 37), (3, 37)),
    ((2, 3, 19), (19,)),
    ((5, 17), (5, 1)),
    ((2, 9), ()),
    ((1,), (4, 5)),
    ((2, 1, 3, 1), (4, 1, 5)),
    ((2, 1, 1, 19), (2, 3, 4, 19)),
    ((0, 3), (3,)),
    ((701, 101), (101,)),
]
# Where a careless exponential overflows, or a careless sum loses the small term.
EXTREMES = given([-1e4, -104.0, -88.0, -20.0, -1e-6, 0.0, 1e-6, 20.0, 88.0, 104.0, 1e4])
WHOLE_NUMBERS = integers(41, low=-2, high=7, dtype=FLOAT32)


def unary(op, oracle, *more, draw=normal):
    rejects = [(Sample(op, normal(2), normal(2)), "takes 1 inputs, but was given 2")]
    if op.floats_only:
        rejects.append((Sample(op, integers(2)), "needs floating-point numbers, but was given int32[2]"))
    samples = [Sample(op, draw(*shape)) for shape in SHAPES]
    return OpCase(type(op), lambda op, x: oracle(x), [*samples, *more], rejects)


def binary(op, oracle, *more, second=normal):
    return OpCase(
        type(op),
        lambda op, a, b: oracle(a, b),
        [*(Sample(op, normal(*a), second(*b)) for a, b in BROADCASTS), *more],
        rejects=[
            (Sample(op, normal(2, 3), normal(2)), "shapes [2, 3] and [2] do not broadcast"),
            (Sample(op, normal(2), integers(2)), "one element type"),
            (Sample(op, normal(2)), "takes 2 inputs, but was given 1"),
        ],
    )


def clip(op, x):
    # As in Keras and PyTorch, no gradient passes at a bound; `jnp.clip` would pass half of it.
    bounded = lax.stop_gradient(jnp.clip(x, op.low, op.high)).astype(x.dtype)
    return jnp.where((x > op.low) & (x < op.high), x, bounded)


def clip_gradient(op, dy, y):
    dy, y = jnp.broadcast_arrays(dy, y)
    return jax.vjp(lambda x: clip(op, x), y)[1](dy)[0]


ROWS = [
    binary(ops.Add(), jnp.add, Sample(ops.Add(), integers(3, 5), integers(5))),
    binary(ops.Sub(), jnp.subtract, Sample(ops.Sub(), integers(3, 5), integers(3, 1))),
    binary(ops.Mul(), jnp.multiply, Sample(ops.Mul(), integers(3, 5), integers())),
    binary(
        ops.Div(),
        lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)),
        Sample(ops.Div(), given([7, -7, 7, -7, 0], INT32), given([2, 2, -2, -2, 3], INT32)),
        second=positive,
    ),
    OpCase(
        ops.BiasAdd,
        lambda op, x, bias: x + bias,
        [
            Sample(ops.BiasAdd(), normal(*shape), normal(shape[-1]))
            for shape in [(7,), (5, 1), (3, 37), (2, 3, 5, 16), (701, 101)]
        ],
        rejects=[
            (Sample(ops.BiasAdd(), normal(2, 3), normal(1)), "one element for each channel"),
            (Sample(ops.BiasAdd(), normal(2, 3), normal(1, 3)), "one element for each channel"),
            (Sample(ops.BiasAdd(), normal(), normal()), "one element for each channel"),
        ],
    ),
    unary(ops.Neg(), jnp.negative, Sample(ops.Neg(), integers(5))),
    unary(
        ops.Abs(),
        # PyTorch's slope at zero is 0, and JAX's is 1.
        lambda x: jnp.where(x == 0, 0, jnp.abs(x)),
        Sample(ops.Abs(), WHOLE_NUMBERS, smooth=False),
        Sample(ops.Abs(), integers(5)),
    ),
    unary(ops.Sign(), jnp.sign, Sample(ops.Sign(), WHOLE_NUMBERS, smooth=False)),
    unary(ops.Sqrt(), jnp.sqrt, Sample(ops.Sqrt(), given([0, 1e-30, 1e30, -1]), smooth=False), draw=positive),
    unary(ops.Exp(), jnp.exp, Sample(ops.Exp(), given([-inf, -104, -80, 0, 80, inf, nan]), smooth=False)),
    unary(
        ops.Log(),
        jnp.log,
        Sample(ops.Log(), given([0, 1e-30, 1, 1e30, inf, -1, nan]), smooth=False),
        draw=positive,
    ),
    unary(ops.Sigmoid(), jax.nn.sigmoid, Sample(ops.Sigmoid(), EXTREMES)),
    unary(ops.Softplus(), jax.nn.softplus, Sample(ops.Softplus(), EXTREMES, smooth=False)),
    OpCase(
        ops.Clip,
        clip,
        [
            *(Sample(ops.Clip(0, inf), normal(*shape)) for shape in SHAPES),
            Sample(ops.Clip(0, 6), normal(3, 37, scale=5)),
            Sample(ops.Clip(-inf, -0.5), normal(19)),
            Sample(ops.Clip(0, 6), WHOLE_NUMBERS, smooth=False),
            Sample(ops.Clip(0, 6), given([nan, inf, -inf, 3] * 5), smooth=False),
            Sample(ops.Clip(0, inf), integers(9)),
        ],
        rejects=[
            (Sample(ops.Clip(1, 0), normal(2)), "the lower bound 1 is above the upper bound 0"),
            (Sample(ops.Clip(nan, 0), normal(2)), "the lower bound nan"),
        ],
    ),
    OpCase(
        ops.ClipGradient,
        clip_gradient,
        [
            *(Sample(ops.ClipGradient(0, inf), normal(*shape), normal(*shape)) for shape in SHAPES),
            Sample(ops.ClipGradient(-1, 1), normal(3, 1), normal(3, 19)),
            Sample(ops.ClipGradient(0, 6), normal(41), WHOLE_NUMBERS, smooth=False),
        ],
        rejects=[(Sample(ops.ClipGradient(0, 6), normal(2), normal(3)), "do not broadcast")],
    ),
    OpCase(
        ops.Cast,
        lambda op, x: x.astype(op.dtype),
        [
            Sample(ops.Cast(FLOAT64), normal(3, 37)),
            Sample(ops.Cast(FLOAT32), normal(3, 37, dtype=np.float16), smooth=False),
            Sample(ops.Cast(FLOAT32), integers(3, 37)),
            Sample(ops.Cast(FLOAT32), integers(37, low=0, high=255, dtype=np.uint8)),
            Sample(ops.Cast(FLOAT32), integers(low=0, high=1, dtype=BOOL)),
            Sample(ops.Cast(INT32), normal(37, scale=5)),  # Towards zero.
            Sample(ops.Cast(INT32), integers(5, dtype=INT64)),
            Sample(ops.Cast(BOOL), WHOLE_NUMBERS),
        ],
        rejects=[(Sample(ops.Cast(INT32)), "takes 1 inputs, but was given 0")],
    ),
]
