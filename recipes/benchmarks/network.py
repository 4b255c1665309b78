"""A classifier described in no framework's terms, so that no peer pays for reading the model file."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Tensor = TypeVar("Tensor")


class BenchmarkError(Exception):
    """The benchmark cannot give a fair result."""


class Layer(NamedTuple):
    """One operator of the file. Shapes leave out the batch, and images are [height, width, channels]."""

    kind: str  # conv, dense, add, max_pool, average_pool, global_mean, flatten or softmax.
    inputs: Sequence[int]  # 0 is the network's input, and i + 1 the output of layer i.
    shape: Sequence[int]
    activation: str | None = None  # relu or relu6.
    # The shape of the kernel, [outputs, inputs] or [outputs, height, width, inputs / groups], then of any bias.
    weights: Sequence[Sequence[int]] = ()
    groups: int = 1
    window: Sequence[int] = (1, 1)
    stride: Sequence[int] = (1, 1)
    padding: Sequence[Sequence[int]] = ((0, 0), (0, 0))  # Before and after, for the height and the width.


Apply: TypeAlias = Callable[[int, Layer, list[Tensor]], Tensor]


class Network(NamedTuple):
    input_shape: Sequence[int]
    layers: Sequence[Layer]  # The last is the softmax.

    @property
    def classes(self) -> int:
        return self.layers[-1].shape[0]

    def first_trained(self, last: int | None) -> int:
        return 0 if last is None else max(len(self.layers) - last, 0)

    def logits(self, x: Tensor, apply: Apply[Tensor]) -> Tensor:
        return self.run(range(len(self.layers) - 1), apply, x)

    def run(self, block: range, apply: Apply[Tensor], x: Tensor) -> Tensor:
        """Calls `apply(position, layer, inputs)` for each of these layers, holding no value beyond its last use."""
        last_use, values = self._last_uses(), {block.start: x}
        for at in block:
            layer = self.layers[at]
            values[at + 1] = apply(at, layer, [values[value] for value in layer.inputs])
            for value in layer.inputs:
                if last_use[value] == at:
                    values.pop(value, None)
        return values[block.stop]

    def blocks(self) -> list[range]:
        """Returns the layers before the softmax, cut after each linear one that no shortcut passes by."""
        last_use, end = self._last_uses(), len(self.layers) - 1
        cuts = [
            at
            for at in range(1, end)
            if not self.layers[at - 1].activation and all(last_use.get(value, 0) < at for value in range(at))
        ]
        return [range(start, stop) for start, stop in pairwise((0, *cuts, end))]

    def _last_uses(self) -> dict[int, int]:
        return {value: at for at, layer in enumerate(self.layers) for value in layer.inputs}

    def step_flops(self, batch: int, last: int | None) -> int:
        """Returns twice the multiply-adds of the forward pass and of the gradients that training needs."""
        needs_gradient, multiply_adds = [False], 0
        for at, layer in enumerate(self.layers):
            trains = bool(layer.weights) and at >= self.first_trained(last)
            passes_back = any(needs_gradient[value] for value in layer.inputs)
            needs_gradient.append(trains or passes_back)
            if layer.weights:
                multiply_adds += prod(layer.shape) * prod(layer.weights[0][1:]) * (1 + trains + passes_back)
        return 2 * batch * multiply_adds


def save_network(folder: Path, network: Network, weights: Sequence[Sequence[Array]]) -> None:
    (folder / "network.json").write_text(json.dumps(network))
    for at, arrays in enumerate(weights):
        for index, array in enumerate(arrays):
            np.save(folder / f"weight-{at}-{index}.npy", array)


def load_network(folder: Path) -> Network:
    input_shape, layers = json.loads((folder / "network.json").read_text())
    return Network(input_shape, [Layer(*fields) for fields in layers])


def load_weights(folder: Path, at: int, layer: Layer) -> list[Array]:
    """Loads one layer's at a time, so that a framework that copies them never holds the whole model twice."""
    return [np.load(folder / f"weight-{at}-{index}.npy") for index in range(len(layer.weights))]
