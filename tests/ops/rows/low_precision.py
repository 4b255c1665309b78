"""Rows for `ops.low_precision`. JAX's own 16-bit types, and optax on the decoded moments, are the oracles."""

from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np

from onert_train.ops import low_precision as ops
from onert_train.ops.step import AdamUpdate
from tests.ops.case import OpCase, Sample, given, integers, normal, positive
from tests.ops.rows.step import ADAM, RATE, adam

# Ties in each format, the ends of float16's ranges, and what would round onto a bound.
EDGES = [0.0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 2**-14, 6.1e-5]
EDGES += [1e-30, -1e-30, 5.9999, 6.0, 6.0001, -0.99999, -1.0, 65519, 65520, -1e9, 3.4e38, inf, -inf, nan]
BOUNDS = [(-inf, inf), (0.0, inf), (0.0, 6.0), (-1.0, 1.0)]


def narrow(op, x):
    dtype = jnp.dtype(op.format)
    low, high, rounded = dtype.type(op.low), dtype.type(op.high), x.astype(dtype)
    is_inside = (x > op.low) & (x < op.high)
    rounded = jnp.where(is_inside & (rounded == low), jnp.nextafter(low, high), rounded)
    rounded = jnp.where(is_inside & (rounded == high), jnp.nextafter(high, low), rounded)
    return jax.lax.bitcast_convert_type(rounded, jnp.uint16)


def narrow_adam(op, w, m, v, scales, g, rate, t):
    position = np.arange(w.size)
    block = position // 256
    mean = scales[block, 0] * jnp.sign(m.ravel()) * (m.ravel().astype(w.dtype) / 127) ** 2
    square = scales[block, 1] ** 2 * (v.ravel().astype(w.dtype) / 255) ** 4
    weight, mean, square = adam(op.exact, w.ravel(), mean, square, g.ravel(), rate, t)
    largest = jax.ops.segment_max(jnp.stack([abs(mean), square**0.5], 1), block, len(scales))
    bits = (position.astype(np.uint64) + t.ravel().astype(np.uint64) * 0x9E3779B9) % 2**32
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        bits = bits * factor % 2**32
        bits ^= bits // 2**15
    m = jnp.floor(127 * (abs(mean) / largest[block, 0]) ** 0.5 + bits // 2**16 / 2**16)
    v = jnp.floor(255 * (square / largest[block, 1] ** 2) ** 0.25 + bits % 2**16 / 2**16)
    m, v = jnp.where(mean == 0, 0, jnp.sign(mean) * m), jnp.where(square == 0, 0, v.clip(5))
    return (
        weight.reshape(w.shape),
        m.astype(np.int8).reshape(w.shape),
        v.astype(np.uint8).reshape(w.shape),
        largest,
    )


def adam_sample(op, shape, t):
    m = integers(*shape, low=-127, high=127, dtype=np.int8)
    v = integers(*shape, low=1, high=255, dtype=np.uint8)
    scales = positive(-(-int(np.prod(shape)) // 256), 2)
    return Sample(ops.Adam8BitUpdate(op), normal(*shape), m, v, scales, normal(*shape), RATE, given(t))


def first_step(gradient):
    m, v = given([0] * 21, np.int8), given([0] * 21, np.uint8)
    return Sample(
        ops.Adam8BitUpdate(ADAM), normal(21), m, v, given([[0, 0]]), given(gradient), RATE, given(1)
    )


ROWS = [
    OpCase(
        ops.To16Bits,
        narrow,
        [
            *(
                Sample(ops.To16Bits(f), normal(*shape))
                for f in ops.FORMATS
                for shape in [(), (3, 37), (9001,)]
            ),
            *(Sample(ops.To16Bits(f, *bounds), given(EDGES)) for f in ops.FORMATS for bounds in BOUNDS),
        ],
        rejects=[
            (Sample(ops.To16Bits("bfloat16"), integers(2)), "needs floating-point numbers"),
            (Sample(ops.To16Bits("float8"), normal(2)), "must be one of bfloat16, float16"),
            (Sample(ops.To16Bits("float16", 0.0, 0.1), normal(2)), "float16 cannot hold 0.0, 0.1"),
            (Sample(ops.To16Bits("bfloat16", 256.0, 258.0), normal(2)), "and a number between them"),
        ],
    ),
    OpCase(
        ops.From16Bits,
        lambda op, bits: jax.lax.bitcast_convert_type(bits, jnp.dtype(op.format)).astype(np.float32),
        [
            Sample(ops.From16Bits(f), bits)
            for f in ops.FORMATS
            for bits in (
                integers(9001, low=0x3000, high=0x7BFF, dtype=np.uint16),
                given([0, 0x8000, 0x3FF, 0x7C00, 0xFC00, 0x7F80, 0xFF80, 0x7FC0, 0xC0C0], np.uint16),
            )
        ],
        rejects=[(Sample(ops.From16Bits("float16"), normal(2)), "the input must be uint16[2]")],
    ),
    OpCase(
        ops.Adam8BitUpdate,
        narrow_adam,
        [
            *(adam_sample(ADAM, shape, t=3) for shape in [(), (256,), (3, 701)]),
            adam_sample(AdamUpdate(0.8, 0.9, 0.1, decay=0.3), (37,), t=100_000),
            # One gradient dwarfs the rest of its block, whose second moments must not vanish.
            first_step([1e3, 0, *[1e-6] * 19]),
            first_step([0] * 21),
        ],
        rejects=[
            (
                Sample(ops.Adam8BitUpdate(ADAM), *[normal(2)] * 5, RATE, RATE),
                "the first moment must be int8[2]",
            ),
        ],
    ),
]
