"""Rows for `onert_train.ops.maths`."""

import jax
import jax.numpy as jnp
import numpy as np

from onert_train.ir import FLOAT32, INT64
from onert_train.ops import maths
from tests.ops.case import OpCase, Sample, given, integers, normal, positive


def function(kind, oracle, *more):
    return OpCase(
        kind,
        lambda op, x: oracle(x),
        [Sample(kind(), normal(3, 37, scale=3)), *more],
        rejects=[(Sample(kind(), integers(2)), "needs floating-point numbers")],
    )


def extremum(kind, oracle):
    ties = integers(5, 19, low=0, high=2, dtype=FLOAT32)
    return OpCase(
        kind,
        lambda op, a, b: oracle(a, b),
        [
            Sample(kind(), normal(3, 37), normal(37)),
            Sample(kind(), integers(4, 1, dtype=INT64), integers(5, dtype=INT64)),
            Sample(kind(), ties, ties, smooth=False),
        ],
    )


ACTIVATIONS = {
    maths.Gelu(): lambda x: jax.nn.gelu(x, False),
    maths.Gelu(True): jax.nn.gelu,
    maths.Silu(): jax.nn.silu,
    maths.Silu(1.702): lambda x: jax.nn.silu(1.702 * x) / 1.702,
    maths.HardSwish(): jax.nn.hard_swish,
    maths.LeakyRelu(0.1): lambda x: jax.nn.leaky_relu(x, 0.1),
}


def activation(kind):
    samples = [Sample(op, normal(3, 37, scale=3)) for op in ACTIVATIONS if type(op) is kind]
    return OpCase(kind, lambda op, x: ACTIVATIONS[op](x), samples)


def swiglu(op, gate, x):
    return jax.nn.silu(gate) * x


HALVES = given([-2.5, -1.5, -0.5, -0.0, 0.5, 1, 1.5, 2.5, 2**23 - 0.5, 2**23 + 1, -1e30, np.inf])

ROWS = [
    function(maths.Tanh, jnp.tanh, Sample(maths.Tanh(), normal(19, scale=100))),
    function(maths.Erf, jax.lax.erf, Sample(maths.Erf(), normal(19, scale=100))),
    function(maths.Sin, jnp.sin),
    function(maths.Cos, jnp.cos),
    function(maths.Floor, jnp.floor, Sample(maths.Floor(), HALVES, smooth=False)),
    function(maths.Round, jnp.round, Sample(maths.Round(), HALVES, smooth=False)),
    *map(activation, (maths.Gelu, maths.Silu, maths.HardSwish, maths.LeakyRelu)),
    OpCase(
        maths.Slope,
        lambda op, x: jax.grad(lambda x: ACTIVATIONS[op.activation](x).sum())(x),
        [Sample(maths.Slope(op), normal(137, scale=10)) for op in ACTIVATIONS],
    ),
    OpCase(
        maths.SwiGLU,
        swiglu,
        [
            Sample(maths.SwiGLU(), normal(301, 37, scale=3), normal(301, 37)),
            Sample(maths.SwiGLU(), normal(3, 19, scale=100), normal(19)),
        ],
    ),
    OpCase(
        maths.SwiGLUGradient,
        lambda op, dy, *inputs: jax.vjp(lambda *each: swiglu(op, *each), *inputs)[1](dy),
        [Sample(maths.SwiGLUGradient(), normal(37), normal(37, scale=30), normal(37))],
        rejects=[(Sample(maths.SwiGLUGradient(), normal(2), normal(1), normal(2)), "the gate must be")],
    ),
    OpCase(
        maths.PRelu,
        lambda op, x, slope: jnp.where(x > 0, x, slope * x),
        [
            Sample(maths.PRelu(), normal(2, 3, 19), normal(19)),
            Sample(maths.PRelu(), given([-1, 0, 1]), normal(), smooth=False),
        ],
    ),
    OpCase(
        maths.Pow,
        lambda op, base, power: base**power,
        [
            Sample(maths.Pow(), positive(3, 37), normal(37)),
            Sample(maths.Pow(), positive(5, 1), given([-2, -0.5, 0, 0.5, 1, 2, 3, 4])),
            Sample(maths.Pow(), integers(4, 1), integers(5, low=0, high=4), refused_by=("native",)),
        ],
    ),
    extremum(maths.Maximum, jnp.maximum),
    extremum(maths.Minimum, jnp.minimum),
    OpCase(
        maths.Atan2, lambda op, y, x: jnp.arctan2(y, x), [Sample(maths.Atan2(), normal(3, 19), normal(19))]
    ),
    OpCase(
        maths.Remainder,
        lambda op, a, b: jnp.fmod(a, b) if op.truncates else jnp.remainder(a, b),
        [
            Sample(maths.Remainder(), normal(19, 1, scale=5), given([-2.5, -1, 0.75, 3])),
            Sample(maths.Remainder(), integers(9, 1), given([-4, 3], np.int32)),
            Sample(maths.Remainder(True), integers(9, 1), given([-4, 3], np.int32)),
            Sample(maths.Remainder(True), normal(19, 1, scale=5), given([-2.5, -1, 0.75, 3])),
        ],
    ),
]
