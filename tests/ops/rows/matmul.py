"""Rows for `onert_train.ops.matmul`."""

from itertools import product

import jax.numpy as jnp

from onert_train.ops.matmul import MatMul
from tests.ops.case import OpCase, Sample, integers, normal


def multiply(op, a, b):
    return jnp.einsum(f"...{'ki' if op.transpose_a else 'ik'},...{'jk' if op.transpose_b else 'kj'}", a, b)


def sample(rows, depth, columns, transposes=(False, False), batches=((), ())):
    a = (depth, rows) if transposes[0] else (rows, depth)
    b = (columns, depth) if transposes[1] else (depth, columns)
    return Sample(MatMul(*transposes), normal(*batches[0], *a), normal(*batches[1], *b))


TRANSPOSES = list(product((False, True), repeat=2))

ROWS = [
    OpCase(
        MatMul,
        multiply,
        [
            *(sample(7, 13, 19, transposes) for transposes in TRANSPOSES),
            # Square, so that a confusion of axes passes every shape check.
            *(sample(3, 3, 3, transposes, ((3,), (3,))) for transposes in TRANSPOSES),
            sample(1, 1, 1),
            sample(1, 70, 33, (False, True)),
            sample(33, 70, 1),
            sample(17, 1, 35, (True, False)),
            sample(4, 0, 5),
            sample(0, 4, 5),
            sample(4, 5, 6, batches=((2, 3), ())),
            sample(4, 5, 6, (True, True), batches=((), (3,))),
            sample(4, 5, 6, (False, True), batches=((2, 1), (1, 3))),
            sample(67, 531, 131, (False, True)),  # Deeper than a cache block, and worth several threads.
            Sample(MatMul(), integers(3, 4), integers(4, 5)),
        ],
        rejects=[
            (Sample(MatMul(), normal(3), normal(3, 2)), "at least two axes"),
            (Sample(MatMul(), normal(2, 3), normal(2, 3)), "rows of 3 elements, but float32[2, 3] expects 2"),
            (Sample(MatMul(), normal(2, 3, 3), normal(4, 3, 3)), "do not broadcast"),
            (Sample(MatMul(), normal(3, 3), integers(3, 3)), "one element type"),
        ],
    )
]
