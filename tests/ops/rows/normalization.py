"""Rows for `onert_train.ops.normalization`."""

import jax
import jax.numpy as jnp

from onert_train.ir import FLOAT32
from onert_train.ops.normalization import BatchNorm, Dropout, DropoutMask, Normalize, NormalizeGradient
from tests.ops.case import OpCase, Sample, integers, normal, positive

# The compiler expands these before it chooses backends, so only the reference needs their kernels.
EXPANDED = ("native",)


def normalize(op, x):
    if op.centers:
        return jax.nn.standardize(x, -1, epsilon=op.epsilon, variance=x.var(-1, keepdims=True))
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + op.epsilon)


def dropout_mask(op, keys):
    def mix(h):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            h = (h ^ (h >> shift)) * jnp.uint64(factor) % 2**32
        return h

    streams = mix(((keys.astype(jnp.int64) + op.salt) % 2**32).astype(jnp.uint64))
    draws = mix(streams[:, None] ^ jnp.arange(op.size, dtype=jnp.uint64)) >> 8
    return ((draws >= int(op.rate * 2**24)) / (1 - op.rate)).astype(op.dtype)


def keys(count):
    return integers(count, low=-(2**31), high=2**31 - 1)


ROWS = [
    OpCase(
        Normalize,
        normalize,
        [
            Sample(Normalize(1e-5), normal(2, 3, 37)),
            Sample(Normalize(1e-5), normal(3, 1)),
            Sample(
                Normalize(1e-12), normal(5, 4500, mean=30)
            ),  # The mean square less the squared mean cancels.
            Sample(Normalize(0.1, centers=False), normal(3, 19, mean=1)),
        ],
        rejects=[(Sample(Normalize(1e-5), integers(2)), "needs floating-point numbers")],
    ),
    OpCase(
        NormalizeGradient,
        lambda op, dy, x: jax.vjp(lambda x: normalize(op, x), x)[1](dy)[0],
        [Sample(NormalizeGradient(1e-3, each), normal(3, 37), normal(3, 37)) for each in (True, False)],
        rejects=[(Sample(NormalizeGradient(1e-3), normal(3), normal(4)), "gradient")],
    ),
    OpCase(
        BatchNorm,
        lambda op, x, scale, offset, mean, variance: (
            jax.nn.standardize(x, mean=mean, variance=variance, epsilon=op.epsilon) * scale + offset
        ),
        [Sample(BatchNorm(1e-3, 0.9), normal(2, 3, 5), *[normal(5)] * 3, positive(5), refused_by=EXPANDED)],
        rejects=[(Sample(BatchNorm(1e-3, 0.9), normal(2, 5), *[normal(5)] * 3, normal(2)), "variance")],
    ),
    OpCase(
        Dropout,
        lambda op, x: x,
        [Sample(Dropout(0.5), normal(3, 5), refused_by=EXPANDED)],
        rejects=[(Sample(Dropout(1), normal(2)), "at least 0 and below 1")],
    ),
    OpCase(
        DropoutMask,
        dropout_mask,
        [
            Sample(DropoutMask(0.1, 7, 3001, FLOAT32), keys(3)),
            Sample(DropoutMask(0.75, 2**32 - 1, 19, FLOAT32), keys(2)),
        ],
        rejects=[(Sample(DropoutMask(0.1, 0, 4, FLOAT32), normal(2)), "keys")],
    ),
]
