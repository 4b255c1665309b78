"""Rows for `onert_train.ops.labels`."""

import jax
import jax.numpy as jnp

from onert_train.ir import FLOAT32, INT64
from onert_train.ops.composites.cross_entropy import CrossEntropy, CrossEntropyGradient
from onert_train.ops.labels import IsArgMax, OneHot, SameArgMax
from tests.ops.case import OpCase, Sample, integers, normal


def tied(*shape):
    return integers(*shape, low=0, high=2, dtype=FLOAT32)


def labelled(*shape, scale=1.0):
    """Scores and their labels, of which some are no class."""
    return normal(*shape, scale=scale), integers(*shape[:-1], low=-1, high=shape[-1])


def cross_entropy(op, logits, labels):
    return -(jax.nn.one_hot(labels, logits.shape[-1]) * jax.nn.log_softmax(logits)).sum(-1, keepdims=True)


SHAPES = [(3,), (41, 3), (4, 9, 19), (701, 37)]
ROWS = [
    OpCase(
        CrossEntropy,
        cross_entropy,
        [
            *(Sample(CrossEntropy(), *labelled(*shape)) for shape in SHAPES),
            Sample(CrossEntropy(), *labelled(9, 5, scale=300), smooth=False),  # Overflows an unshifted exp.
        ],
        rejects=[(Sample(CrossEntropy(), normal(2, 3), integers(3)), "the labels must be int32[2]")],
    ),
    OpCase(
        CrossEntropyGradient,
        lambda op, logits, labels, dy: jax.vjp(lambda z: cross_entropy(op, z, labels), logits)[1](dy)[0],
        [Sample(CrossEntropyGradient(), *labelled(*shape), normal(*shape[:-1], 1)) for shape in SHAPES],
    ),
    OpCase(
        IsArgMax,
        lambda op, scores, labels: (jnp.argmax(scores, -1) == labels)[..., None].astype(scores.dtype),
        [
            *(Sample(IsArgMax(), *labelled(*shape)) for shape in SHAPES),
            Sample(IsArgMax(), tied(41, 3), integers(41, low=0, high=2)),
        ],
    ),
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
