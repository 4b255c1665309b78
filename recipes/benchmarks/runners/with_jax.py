"""JAX: the whole step in one jitted function, with the weights and moments donated."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..job import Job, Step
from ..network import Layer, load_network, load_weights
from ..workloads import BETA1, BETA2, EPSILON, LEARNING_RATE


def pool(layer: Layer, x: jax.Array, start: float, combine: Any) -> Any:
    padding = [(before, after) for before, after in ((0, 0), *layer.padding, (0, 0))]
    return lax.reduce_window(x, start, combine, (1, *layer.window, 1), (1, *layer.stride, 1), padding)


def compute(layer: Layer, weights: list[jax.Array], x: jax.Array, *others: jax.Array) -> Any:
    match layer.kind:
        case "conv":
            y = lax.conv_general_dilated(
                x,
                weights[0],
                layer.stride,
                [(before, after) for before, after in layer.padding],
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=layer.groups,
            )
            return sum(weights[1:], y)
        case "dense":
            return sum(weights[1:], x @ weights[0])
        case "add":
            return x + others[0]
        case "max_pool":
            return pool(layer, x, -np.inf, lax.max)
        case "average_pool" if tuple(layer.window) != x.shape[1:3]:
            return pool(layer, x, 0.0, lax.add) / pool(layer, jnp.ones_like(x[:1, ..., :1]), 0.0, lax.add)
        case "average_pool" | "global_mean":
            return x.mean((1, 2)).reshape(len(x), *layer.shape)
        case "flatten":
            return x.reshape(len(x), -1)
    raise NotImplementedError(layer.kind)


def adam(weights: Any, m: Any, v: Any, gradients: Any, t: jax.Array) -> tuple[Any, Any, Any]:
    """Applies Keras's Adam, written out because optax has epsilon in another place."""
    m = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, m, gradients)
    v = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, v, gradients)
    rate = LEARNING_RATE * jnp.sqrt(1 - BETA2**t) / (1 - BETA1**t)
    return jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + EPSILON), weights, m, v), m, v


def build(job: Job) -> Step:
    network = load_network(job.folder)
    # XLA wants a kernel's outputs last.
    weights = [
        [jax.device_put(np.moveaxis(array, 0, -1)) for array in load_weights(job.folder, at, layer)]
        for at, layer in enumerate(network.layers)
    ]
    first = network.first_trained(job.last)
    frozen, trained = weights[:first], weights[first:]
    batch = jax.device_put(job.load_arrays())

    def loss_of(trained: Any, frozen: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        def apply(at: int, layer: Layer, operands: list[jax.Array]) -> Any:
            result = compute(layer, (frozen + trained)[at], *operands)
            return getattr(jax.nn, layer.activation)(result) if layer.activation else result

        return -(y * jax.nn.log_softmax(network.logits(x, apply))).sum(1).mean()

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, frozen: Any, x: jax.Array, y: jax.Array) -> Any:
        (trained, m, v), t = state
        loss, gradients = jax.value_and_grad(loss_of)(trained, frozen, x, y)
        return (adam(trained, m, v, gradients, t), t + 1), loss

    # Made by NumPy, since `jnp.zeros` would compile a program for every shape.
    m, v = (jax.tree.map(lambda w: jax.device_put(np.zeros(w.shape, w.dtype)), trained) for _ in range(2))
    state = (trained, m, v), jax.device_put(np.float32(1))

    def step() -> float:
        nonlocal state
        state, loss = update(state, frozen, *batch)
        state[1].block_until_ready()
        return float(loss)

    return step
