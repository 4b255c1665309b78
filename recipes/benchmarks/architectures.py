"""The benchmark's six architectures, with random weights and batch normalisation folded away.

`resnet8`, `dscnn` and `vww` have the layers of the MLPerf Tiny models.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod, sqrt
from pathlib import Path

import numpy as np

import onert_train as ot

from .network import Array


class Layers(ot.Builder):
    """Layers whose initial weights keep the activations near unit size, however deep the network."""

    def __init__(self) -> None:
        super().__init__()
        self._rng = np.random.default_rng(0)

    def conv(
        self,
        x: ot.Value,
        filters: int,
        size: tuple[int, int],
        stride: int = 1,
        activation: str | None = "relu",
    ) -> ot.Value:
        kernel, bias = self._draw((filters, *size, x.shape[3]), activation)
        return self.conv2d(x, filters, size, stride=stride, activation=activation, kernel=kernel, bias=bias)

    def depthwise(self, x: ot.Value, stride: int = 1, activation: str = "relu") -> ot.Value:
        kernel, bias = self._draw((x.shape[3], 3, 3, 1), activation)
        return self.depthwise_conv2d(
            x, 3, stride=stride, activation=activation, kernel=kernel.swapaxes(0, 3), bias=bias
        )

    def hidden(self, x: ot.Value, units: int) -> ot.Value:
        kernel, bias = self._draw((units, x.shape[1]), "relu")
        return self.dense(x, units, activation="relu", kernel=kernel, bias=bias)

    def classify(self, x: ot.Value, classes: int, bias: bool = True) -> ot.Value:
        return self.dense(x, classes, activation="softmax", bias=bias)

    def pool_all(self, x: ot.Value) -> ot.Value:
        return self.flatten(self.average_pool(x, (x.shape[1], x.shape[2])))

    def _draw(self, shape: tuple[int, ...], activation: str | None) -> tuple[Array, Array]:
        # He et al. (2015) before a rectifier. A linear layer feeds a residual sum, so it starts smaller.
        variance = (2 if activation else 0.5) / prod(shape[1:])
        return self._rng.normal(0, sqrt(variance), shape), self._rng.normal(0, 0.05, shape[0])


def mlp(net: Layers) -> ot.Value:
    return net.classify(net.hidden(net.hidden(net.input([1, 784]), 256), 128), 10)


def cnn(net: Layers) -> ot.Value:
    x = net.input([1, 28, 28, 1])
    for filters in (32, 64):
        x = net.max_pool(net.conv(x, filters, (3, 3)))
    return net.classify(net.hidden(net.flatten(x), 128), 10)


def resnet8(net: Layers) -> ot.Value:
    x = net.conv(net.input([1, 32, 32, 3]), 16, (3, 3))
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        branch = net.conv(net.conv(x, filters, (3, 3), stride), filters, (3, 3), activation=None)
        shortcut = x if stride == 1 else net.conv(x, filters, (1, 1), stride, activation=None)
        x = net.relu(shortcut + branch)
    return net.classify(net.pool_all(x), 10)


def dscnn(net: Layers) -> ot.Value:
    x = net.conv(net.input([1, 49, 10, 1]), 64, (10, 4), stride=2)
    for _ in range(4):
        x = net.conv(net.depthwise(x), 64, (1, 1))
    return net.classify(net.pool_all(x), 12)


def vww(net: Layers) -> ot.Value:
    """Builds MobileNetV1 at a quarter of its width."""
    x = net.conv(net.input([1, 96, 96, 3]), 8, (3, 3), stride=2)
    for filters, repeats, stride in ((16, 1, 1), (32, 2, 2), (64, 2, 2), (128, 6, 2), (256, 2, 2)):
        for block in range(repeats):
            x = net.conv(net.depthwise(x, stride if block == 0 else 1), filters, (1, 1))
    return net.classify(net.pool_all(x), 2)


def mobilenet_v2(net: Layers) -> ot.Value:
    x = net.conv(net.input([1, 224, 224, 3]), 32, (3, 3), stride=2, activation="relu6")
    x = net.conv(net.depthwise(x, activation="relu6"), 16, (1, 1), activation=None)
    for filters, repeats, stride in (
        (24, 2, 2),
        (32, 3, 2),
        (64, 4, 2),
        (96, 3, 1),
        (160, 3, 2),
        (320, 1, 1),
    ):
        for block in range(repeats):
            wide = net.conv(x, 6 * x.shape[3], (1, 1), activation="relu6")
            wide = net.depthwise(wide, stride if block == 0 else 1, "relu6")
            narrow = net.conv(wide, filters, (1, 1), activation=None)
            x = narrow if block == 0 else x + narrow
    x = net.conv(x, 1280, (1, 1), activation="relu6")
    return net.classify(x.mean([1, 2]), 10, bias=False)


ARCHITECTURES: dict[str, Callable[[Layers], ot.Value]] = {
    architecture.__name__: architecture for architecture in (mlp, cnn, resnet8, dscnn, vww, mobilenet_v2)
}


def write_model(name: str, path: Path) -> None:
    net = Layers()
    net.finish(ARCHITECTURES[name](net), name).source.export({}, path)
