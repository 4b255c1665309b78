"""Rows for `onert_train.ops.quantization`."""

import jax.numpy as jnp
import numpy as np
from jax.lax import reduce_precision, stop_gradient

from onert_train.ir import FLOAT32, TensorType
from onert_train.ops.quantization import Dequantize, FakeHalf, FakeQuantize, FakeQuantizeGradient, Quantize
from tests.ops.case import Input, OpCase, Sample, given, integers, normal

INT8, UINT8 = np.dtype("int8"), np.dtype("uint8")
# The shapes of a tensor and of its scale: per tensor, and along the first, a middle and the last axis.
SHAPES = [((), ()), ((3, 7001), ()), ((5, 3, 7), (5, 1, 1)), ((2, 3, 19), (1, 3, 1)), ((499, 37), (1, 37))]
HALVES = [0, 1, -1, 65504, -65504, 2**-24, -(2**-15), 3 * 2**-24, 2**-14, 0.1, np.inf, -np.inf]


def parameters(shape):
    """Scales are powers of two, so that no precision puts a quotient on the other side of a tie."""
    scale = Input(TensorType(FLOAT32, shape), lambda rng: 2.0 ** rng.integers(-7, -3, shape))
    return scale, integers(*shape, low=0, high=50, dtype=FLOAT32)


def stored(dtype, shape):
    limits = np.iinfo(dtype)
    return integers(*shape, low=limits.min, high=limits.max, dtype=dtype)


def levels(x, scale, zero_point):
    return jnp.round(x / scale) + zero_point


def fake_quantize(op, x, scale, zero_point):
    level = levels(x, scale, zero_point)
    kept = jnp.clip(level, op.low, op.high)
    return stop_gradient((kept - zero_point) * scale) + jnp.where(level == kept, x - stop_gradient(x), 0)


def fake_half(op, x):
    normal_numbers = reduce_precision(jnp.clip(x, -65504, 65504), exponent_bits=5, mantissa_bits=10)
    rounded = jnp.where(abs(x) < 2**-14, jnp.round(x * 2**24) / 2**24, normal_numbers)
    return stop_gradient(rounded) + (x - stop_gradient(x))


ROWS = [
    OpCase(
        Quantize,
        lambda op, *inputs: jnp.clip(levels(*inputs), np.iinfo(op.dtype).min, np.iinfo(op.dtype).max).astype(
            op.dtype
        ),
        [
            Sample(Quantize(dtype), normal(*x, scale=3), *parameters(p))
            for x, p in SHAPES
            for dtype in (INT8, UINT8)
        ],
    ),
    OpCase(
        Dequantize,
        lambda op, x, scale, zero_point: (x.astype(scale.dtype) - zero_point) * scale,
        [
            *(Sample(Dequantize(), stored(INT8, x), *parameters(p)) for x, p in SHAPES),
            *(
                Sample(Dequantize(), stored(t, (3, 21)), *parameters((3, 1)))
                for t in ("uint8", "int16", "int32")
            ),
            Sample(Dequantize(), normal(9, 11, dtype="float16"), given(1), given(0)),
            Sample(Dequantize(), given(HALVES, "float16"), given(2**24), given(0)),
        ],
        rejects=[
            (Sample(Dequantize(), stored(INT8, (3,)), *parameters((2, 1))), "does not fit"),
            (Sample(Dequantize(), stored(INT8, (3,)), normal(3), normal()), "the zero point must be"),
        ],
    ),
    OpCase(
        FakeQuantize,
        fake_quantize,
        [
            *(
                Sample(FakeQuantize(-128, 127), normal(*x, scale=3), *parameters(p), smooth=False)
                for x, p in SHAPES
            ),
            Sample(
                FakeQuantize(0, 3),
                given([-1, -0.5, 0.5, 1.5, 2.5, 3.4, 3.5, 1e30]),
                given(1),
                given(0),
                smooth=False,
            ),
        ],
    ),
    OpCase(
        FakeQuantizeGradient,
        lambda op, dy, *inputs: dy * (levels(*inputs) == jnp.clip(levels(*inputs), op.low, op.high)),
        [
            Sample(FakeQuantizeGradient(0, 255), normal(*x), normal(*x, scale=3), *parameters(p))
            for x, p in SHAPES
        ],
    ),
    OpCase(
        FakeHalf,
        fake_half,
        [Sample(FakeHalf(), normal(5, 37, scale=scale), smooth=False) for scale in (1e-6, 1, 1e5)],
    ),
]
