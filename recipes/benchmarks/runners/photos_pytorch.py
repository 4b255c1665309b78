"""The recipe for a folder of photos, as one would write it in PyTorch, from the files to an ONNX model.

It is told the learning rate and the number of epochs, so it runs no trials.
"""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..network import Layer, load_network, load_weights
from ..photos import labelled, pixels, scaled
from .with_pytorch import activated, channels_last, compute, use_threads

BATCH, HELD_OUT_SHARE, PENALTY = 32, 0.07, 1e-3
MOST_CUT = 0.25


class Classifier(nn.Module):
    """The described network up to its last layer with weights, and a new head."""

    def __init__(self, folder: Path, classes: int) -> None:
        super().__init__()
        self.network = network = load_network(folder)
        head = max(at for at, layer in enumerate(network.layers) if layer.weights)
        self.weights = nn.ModuleList(
            nn.ParameterList(map(channels_last, load_weights(folder, at, layer)))
            for at, layer in enumerate(network.layers[:head])
        )
        self.head = nn.Linear(network.layers[head].weights[0][-1], classes)

    def features(self, x: Tensor) -> Tensor:
        def apply(at: int, layer: Layer, operands: list[Tensor]) -> Tensor:
            return activated(layer, compute(layer, list(self.weights[at]), *operands))

        return self.network.run(range(len(self.weights)), apply, x.permute(0, 3, 1, 2)).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


def fit_head(model: Classifier, images: Tensor, labels: Tensor) -> None:
    with torch.no_grad():
        features = torch.cat([model.features(scaled(batch.float())) for batch in images.split(BATCH)])
    optimizer = torch.optim.LBFGS(model.head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = (
            functional.cross_entropy(model.head(features), labels)
            + PENALTY * model.head.weight.square().sum()
        )
        loss.backward()
        return loss

    optimizer.step(objective)


def augmented(image: Tensor, random: np.random.Generator) -> Tensor:
    """Crops and flips at random."""
    height, width, _ = image.shape
    cut = (random.uniform(0, MOST_CUT) * np.array([height, width])).astype(int)
    top, left = random.integers(cut + 1)
    window = image[None, top : top + height - cut[0], left : left + width - cut[1]].permute(0, 3, 1, 2)
    image = functional.interpolate(window, (height, width), mode="bilinear")[0].permute(1, 2, 0)
    return image.flip(1) if random.integers(2) else image


def main(described: str, data: str, export: str, rate: str, epochs: str, threads: str, *augment: str) -> None:
    use_threads(int(threads))
    random, (paths, numbers) = np.random.default_rng(0), labelled(Path(data))
    model = Classifier(Path(described), max(numbers) + 1)
    with ThreadPoolExecutor(int(threads)) as pool:
        images = torch.from_numpy(
            np.stack([*pool.map(lambda x: pixels(x, model.network.input_shape), paths)])
        )
    labels, order = torch.tensor(numbers), torch.from_numpy(random.permutation(len(paths)))
    held_out, train = order.tensor_split([round(HELD_OUT_SHARE * len(paths))])
    fit_head(model, images[train], labels[train])
    optimizer, best = torch.optim.Adam(model.parameters(), float(rate), fused=True), (-1, model.state_dict())
    for _ in range(int(epochs)):
        for rows in train[random.permutation(len(train))].split(BATCH):
            batch = torch.stack([augmented(images[at], random) for at in rows]) if augment else images[rows]
            optimizer.zero_grad()
            functional.cross_entropy(model(scaled(batch.float())), labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            right = int((model(scaled(images[held_out].float())).argmax(1) == labels[held_out]).sum())
        if right >= best[0] - 1:
            best = max(right, best[0]), deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    torch.onnx.export(model, (images[:1].float(),), export, dynamo=False, input_names=["x"])


if __name__ == "__main__":
    main(*sys.argv[1:])
