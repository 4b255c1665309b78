"""Rows for `onert_train.ops.step`. Optax is the oracle for the updates."""

from math import inf, nan

import jax.numpy as jnp
import optax

from onert_train.ops import step as ops
from tests.ops.case import OpCase, Sample, given, integers, normal, positive

SHAPES = [(), (3, 37), (70_001,)]
# Large, so that a wrong update stands out from the rounding of the weights.
RATE = given(0.5)
NOT_ALIKE = "the operand must be float32[2], but is float32[3]"
NOT_SCALAR = "expected a single floating-point number"


def sgd(op, w, g, rate):
    optimizer = optax.sgd(rate.reshape(()))
    return optax.apply_updates(w, optimizer.update(g, optimizer.init(w))[0])


def momentum(op, w, v, g, rate):
    optimizer = optax.sgd(rate.reshape(()), op.momentum, op.nesterov)
    update, state = optimizer.update(g, optax.tree_utils.tree_set(optimizer.init(w), trace=v))
    return optax.apply_updates(w, update), state[0].trace


def adam(op, w, m, v, g, rate, t):
    rate, t = rate.reshape(()), t.reshape(())
    # Keras adds epsilon before the bias correction and optax after it; this is the same number in optax's terms.
    epsilon = op.epsilon / jnp.sqrt(1 - op.beta2**t)
    optimizer = optax.adamw(rate, op.beta1, op.beta2, epsilon, weight_decay=op.decay)
    state = optax.tree_utils.tree_set(optimizer.init(w), mu=m, nu=v, count=t.astype(int) - 1)
    update, state = optimizer.update(g, state, w)
    return optax.apply_updates(w, update), state[0].mu, state[0].nu


def rmsprop(op, w, v, g, rate):
    optimizer = optax.rmsprop(rate.reshape(()), op.rho, op.epsilon)
    update, state = optimizer.update(g, optax.tree_utils.tree_set(optimizer.init(w), nu=v))
    return optax.apply_updates(w, update), state[0].nu


def lion(op, w, m, g, rate):
    optimizer = optax.lion(rate.reshape(()), op.beta1, op.beta2, weight_decay=op.decay)
    update, state = optimizer.update(g, optax.tree_utils.tree_set(optimizer.init(w), mu=m), w)
    return optax.apply_updates(w, update), state[0].mu


def adam_sample(op, shape, t, rate=RATE):
    return Sample(op, normal(*shape), normal(*shape), positive(*shape), normal(*shape), rate, given(t))


ADAM = ops.AdamUpdate(0.9, 0.999, 1e-7)
RMSPROP = ops.RmsPropUpdate(0.9, 1e-7)
LION = ops.LionUpdate(0.9, 0.99)
ZEROS = given([0.0] * 19)

ROWS = [
    OpCase(
        ops.Accumulate,
        lambda op, total, x, keep: jnp.where(keep.reshape(()), total, 0) + x,
        [
            *(
                Sample(ops.Accumulate(), normal(*shape), normal(*shape), given(keep))
                for shape in SHAPES
                for keep in (0, 1)
            ),
            # What the last step left behind must not leak, as it would through `total * keep`.
            Sample(ops.Accumulate(), given([nan, inf, 1] * 7), normal(21), given([0])),
        ],
        rejects=[
            (Sample(ops.Accumulate(), normal(2), normal(3), RATE), NOT_ALIKE),
            (Sample(ops.Accumulate(), normal(2), normal(2), integers()), NOT_SCALAR),
        ],
    ),
    OpCase(
        ops.SumReplicas,
        # One run has one lane. The executors' tests have several.
        lambda op, total: total,
        [Sample(ops.SumReplicas(), normal(*shape)) for shape in SHAPES],
        rejects=[(Sample(ops.SumReplicas(), integers(2)), "needs floating-point numbers")],
    ),
    OpCase(
        ops.CheckFinite,
        lambda op, x: (),
        [
            *(Sample(ops.CheckFinite(), normal(*shape)) for shape in SHAPES),
            Sample(
                ops.CheckFinite(), given([1.8e19] * 37)
            ),  # The squares are finite, though their sum is not.
        ],
        rejects=[(Sample(ops.CheckFinite(), integers(2)), "needs floating-point numbers")],
    ),
    OpCase(
        ops.Assign,
        lambda op, variable, value: value,
        [
            *(Sample(ops.Assign(), normal(*shape), normal(*shape)) for shape in SHAPES),
            Sample(ops.Assign(), integers(3), integers(3)),
        ],
        rejects=[(Sample(ops.Assign(), normal(2), normal(3)), "the new value must be float32[2]")],
    ),
    OpCase(
        ops.SgdUpdate,
        sgd,
        [
            *(Sample(ops.SgdUpdate(), normal(*shape), normal(*shape), RATE) for shape in SHAPES),
            Sample(ops.SgdUpdate(), normal(), normal(), given([0.5])),
        ],
        rejects=[
            (Sample(ops.SgdUpdate(), normal(2), normal(3), RATE), NOT_ALIKE),
            (Sample(ops.SgdUpdate(), normal(2), normal(2), normal(2)), NOT_SCALAR),
        ],
    ),
    OpCase(
        ops.MomentumUpdate,
        momentum,
        [
            *(
                Sample(ops.MomentumUpdate(0.9, nesterov), *[normal(*shape)] * 3, RATE)
                for shape in SHAPES
                for nesterov in (False, True)
            ),
            Sample(ops.MomentumUpdate(0.5, False), *[normal(3)] * 3, given([[0.5]])),
        ],
        rejects=[(Sample(ops.MomentumUpdate(0.9, False), normal(2), normal(3), normal(2), RATE), NOT_ALIKE)],
    ),
    OpCase(
        ops.AdamUpdate,
        adam,
        [
            *(adam_sample(ADAM, shape, t=3) for shape in SHAPES),
            adam_sample(ADAM, (37,), t=100_000),
            adam_sample(ADAM, (), t=[2], rate=given([0.5])),
            adam_sample(ops.AdamUpdate(0.8, 0.9, 0.1, decay=0.3), (37,), t=2),
            adam_sample(ops.AdamUpdate(0.0, 0.0, 0.1), (37,), t=1),
            # The first step, on gradients so small that the place of epsilon decides its size.
            Sample(ADAM, normal(19), ZEROS, ZEROS, normal(19, scale=1e-6), RATE, given(1)),
            Sample(ADAM, normal(19), ZEROS, ZEROS, ZEROS, RATE, given(1)),
        ],
        rejects=[
            (Sample(ADAM, normal(2), normal(2), normal(3), normal(2), RATE, RATE), NOT_ALIKE),
            (Sample(ADAM, *[normal(2)] * 4, RATE, integers()), NOT_SCALAR),
        ],
    ),
    OpCase(
        ops.RmsPropUpdate,
        rmsprop,
        [
            *(Sample(RMSPROP, normal(*shape), positive(*shape), normal(*shape), RATE) for shape in SHAPES),
            Sample(ops.RmsPropUpdate(0.0, 0.1), normal(37), positive(37), normal(37), given([0.5])),
            # Gradients so small that the place of epsilon decides the step's size.
            Sample(RMSPROP, normal(19), ZEROS, normal(19, scale=1e-4), RATE),
            Sample(RMSPROP, normal(19), ZEROS, ZEROS, RATE),
        ],
        rejects=[
            (Sample(RMSPROP, normal(2), normal(3), normal(2), RATE), NOT_ALIKE),
            (Sample(RMSPROP, *[normal(2)] * 4), NOT_SCALAR),
        ],
    ),
    OpCase(
        ops.LionUpdate,
        lion,
        [
            *(Sample(LION, *[normal(*shape)] * 3, RATE) for shape in SHAPES),
            Sample(ops.LionUpdate(0.5, 0.7, decay=0.3), *[normal(37)] * 3, given([0.5])),
            Sample(LION, normal(19), ZEROS, ZEROS, RATE),  # The sign of zero is zero.
        ],
        rejects=[
            (Sample(LION, normal(2), normal(3), normal(2), RATE), NOT_ALIKE),
            (Sample(LION, *[normal(2)] * 4), NOT_SCALAR),
        ],
    ),
]
