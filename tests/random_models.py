"""Seeded random branching models, each with a twin written in JAX as the independent answer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import onert_train as ot


class Node(NamedTuple):
    value: ot.Value
    compute: object  # (weights, inputs) -> array


class RandomModel:
    """Two images in, two outputs out, with fan-out, broadcasting and shared weights between."""

    def __init__(self, seed, layers=8):
        self.random = np.random.default_rng(seed)
        self.b = ot.Builder(seed)
        self.weights, self._values = {}, {}
        self.shape = (
            int(self.random.integers(4, 8)),
            int(self.random.integers(4, 8)),
            int(self.random.integers(1, 5)),
        )
        nodes = [Node(self.b.input([1, *self.shape]), lambda w, x, at=at: x[at]) for at in range(2)]
        nodes = [self._conv([node]) for node in nodes]
        makers = [
            self._conv,
            self._depthwise,
            self._pool,
            self._binary,
            self._binary,
            self._gate,
            self._pad,
            self._concat,
        ]
        for _ in range(layers):
            nodes.append(self._pick(makers)(nodes))
        self._outputs = [self._head(nodes[-1]), self._head(self._pick(nodes))]
        self.model = self.b.finish([node.value for node in self._outputs])

    def data(self, samples):
        x = [self.random.standard_normal((samples, *self.shape), np.float32) for _ in range(2)]
        return x, [self.random.standard_normal((samples, 3), np.float32) for _ in range(2)]

    def answers(self, x, y):
        """The outputs, the summed mean squared errors, and their gradient for every weight."""

        def loss(weights):
            outputs = [node.compute(weights, x) for node in self._outputs]
            return sum(jnp.mean((out - target) ** 2) for out, target in zip(outputs, y, strict=True)), outputs

        (value, outputs), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(self.weights)
        return outputs, float(value), gradients

    def _pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def _weight(self, shape, scale):
        alike = [name for name, array in self.weights.items() if array.shape == shape and len(shape) > 1]
        if alike and self.random.random() < 0.5:
            name = self._pick(alike)
        else:
            name = f"w{len(self.weights)}"
            self.weights[name] = self.random.standard_normal(shape, np.float32) * np.float32(scale)
            self._values[name] = self.b.weight(self.weights[name], name)
        return name, self._values[name]

    def _conv(self, nodes):
        node, size, filters = self._pick(nodes), self._pick([1, 2, 3]), self._pick([4, 4, 5])
        stride, activation = self._pick([1, 1, 1, 2]), self._pick([None, "relu", "relu6"])
        channels = node.value.shape[3]
        k, kernel = self._weight((filters, size, size, channels), (size * size * channels) ** -0.5)
        c, bias = self._weight((filters,), 0.3)
        value = self.b.conv2d(
            node.value, filters, size, stride=stride, kernel=kernel, bias=bias, activation=activation
        )

        def compute(w, x):
            layout = ("NHWC", "OHWI", "NHWC")
            y = lax.conv_general_dilated(
                node.compute(w, x), w[k], (stride, stride), "SAME", dimension_numbers=layout
            )
            return {None: lambda y: y, "relu": jax.nn.relu, "relu6": jax.nn.relu6}[activation](y + w[c])

        return Node(value, compute)

    def _depthwise(self, nodes):
        node = self._pick(nodes)
        channels = node.value.shape[3]
        k, kernel = self._weight((1, 3, 3, channels), 0.4)
        options = {"dimension_numbers": ("NHWC", "IHWO", "NHWC"), "feature_group_count": channels}
        value = self.b.depthwise_conv2d(node.value, 3, kernel=kernel, bias=False)
        return Node(
            value, lambda w, x: lax.conv_general_dilated(node.compute(w, x), w[k], (1, 1), "SAME", **options)
        )

    def _pool(self, nodes):
        node = self._pick(nodes)
        value = self.b.max_pool(node.value, 2, stride=1, padding="same")
        window = (1, 2, 2, 1), (1, 1, 1, 1), "SAME"
        return Node(value, lambda w, x: lax.reduce_window(node.compute(w, x), -jnp.inf, lax.max, *window))

    def _binary(self, nodes):
        a = self._pick(nodes[-3:])
        b = self._pick([node for node in nodes if node.value.shape == a.value.shape])
        combine = self._pick([lambda p, q: p + q, lambda p, q: p - 0.5 * q, lambda p, q: p / (q * q + 1)])
        return Node(combine(a.value, b.value), lambda w, x: combine(a.compute(w, x), b.compute(w, x)))

    def _gate(self, nodes):
        node = self._pick(nodes)
        k, scale = self._weight(node.value.shape[3:], 1)

        def compute(w, x):
            y = node.compute(w, x)
            return y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True) * w[k])

        return Node(node.value * self.b.sigmoid(node.value.mean([1, 2], keepdims=True) * scale), compute)

    def _pad(self, nodes):
        node, widths = self._pick(nodes), [(0, 0), (1, 0), (0, 2), (0, self._pick([0, 1]))]
        return Node(self.b.pad(node.value, widths), lambda w, x: jnp.pad(node.compute(w, x), widths))

    def _concat(self, nodes):
        a, axis = self._pick(nodes[-3:]), self._pick([1, 3])
        b = self._pick([node for node in nodes if node.value.shape == a.value.shape])
        value = self.b.concat([a.value, b.value], axis)
        return Node(value, lambda w, x: jnp.concatenate([a.compute(w, x), b.compute(w, x)], axis))

    def _head(self, node):
        size = int(np.prod(node.value.shape))
        k, kernel = self._weight((3, size), size**-0.5)
        value = self.b.dense(self.b.flatten(node.value), 3, kernel=kernel, bias=False)
        return Node(value, lambda w, x: node.compute(w, x).reshape(-1, size) @ w[k].T)
