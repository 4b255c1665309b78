"""A small model that JAX differentiates and optax trains, with no part of ours."""

from functools import cache

import jax
import numpy as np
import optax

import onert_train as ot

_random = np.random.default_rng(0)
BATCHES = [(_random.random((4, 5), np.float32), _random.random((4, 3), np.float32)) for _ in range(6)]
WEIGHTS = {"head/kernel": _random.random((3, 5), np.float32) - 0.5, "head/bias": np.zeros(3, np.float32)}


def small_trainer(optimizer, **options):
    b = ot.Builder()
    model = b.finish(b.dense(b.input([1, 5]), 3, kernel=WEIGHTS["head/kernel"], name="head"))
    return ot.Trainer(model, loss="mse", optimizer=optimizer, batch_size=4, **options)


@cache
def run_by_optax(transformation):
    """The weights after each of the batches."""

    def loss(weights, x, y):
        return ((x @ weights["head/kernel"].T + weights["head/bias"] - y) ** 2).mean()

    @jax.jit
    def step(weights, state, batch):
        value, gradients = jax.value_and_grad(loss)(weights, *batch)
        update = optax.with_extra_args_support(pair).update
        changes, state = update(gradients, state, weights, value=value)
        return optax.apply_updates(weights, changes), state

    is_multi_steps = isinstance(transformation, optax.MultiSteps)
    pair = transformation.gradient_transformation() if is_multi_steps else transformation
    weights, history = WEIGHTS, []
    with jax.enable_x64(False):
        state = pair.init(jax.tree.map(jax.numpy.asarray, weights))
        for batch in BATCHES:
            weights, state = step(weights, state, batch)
            history.append(jax.tree.map(np.asarray, weights))
    return history
