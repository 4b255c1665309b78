"""PyTorch: eager, channels-last, with fused Adam."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from math import inf, sqrt

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ..job import Job, Step
from ..network import Array, Layer, load_network, load_weights
from ..workloads import BETA1, BETA2, EPSILON, LEARNING_RATE


def channels_last(array: Array) -> Tensor:
    """Images and kernels already lie that way in memory, so nothing is copied."""
    tensor: Tensor = torch.from_numpy(array)
    return tensor.permute(0, 3, 1, 2) if tensor.ndim == 4 else tensor


def padded(layer: Layer, x: Tensor, fill: float) -> tuple[Tensor, tuple[int, int]]:
    """Returns `x` and the padding left to the operator, which can only do the same on both sides."""
    (top, bottom), (left, right) = layer.padding
    if (top, left) == (bottom, right):
        return x, (top, left)
    return functional.pad(x, (left, right, top, bottom), value=fill), (0, 0)


def compute(layer: Layer, weights: list[Tensor], x: Tensor, *others: Tensor) -> Tensor:
    match layer.kind:
        case "conv":
            x, padding = padded(layer, x, 0)
            bias = weights[1] if len(weights) > 1 else None
            return functional.conv2d(x, weights[0], bias, layer.stride, padding, groups=layer.groups)
        case "dense":
            return functional.linear(x, *weights)
        case "add":
            return x + others[0]
        case "max_pool":
            x, padding = padded(layer, x, -inf)
            return functional.max_pool2d(x, layer.window, layer.stride, padding)
        case "average_pool":
            x, padding = padded(layer, x, 0)
            return functional.avg_pool2d(x, layer.window, layer.stride, padding, count_include_pad=False)
        case "global_mean":
            return functional.adaptive_avg_pool2d(x, 1).flatten(1)
        case "flatten":
            return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1)
    raise NotImplementedError(layer.kind)


def activated(layer: Layer, y: Tensor) -> Tensor:
    if layer.activation == "relu6":
        # In place, it would copy its input for the backward pass.
        return functional.relu6(y)
    return y.relu_() if layer.activation == "relu" else y


def use_threads(threads: int) -> None:
    # Before the threads start, so that they inherit it. Denormals would slow a long run on one batch.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)


def adam_step(trained: list[Tensor], compute_loss: Callable[[], Tensor], rate: float = LEARNING_RATE) -> Step:
    optimizer, updates = torch.optim.Adam(trained, rate, (BETA1, BETA2), fused=True), count(1)

    def step() -> float:
        # PyTorch adds epsilon after the bias correction; this makes its update Keras's.
        optimizer.param_groups[0]["eps"] = EPSILON / sqrt(1 - BETA2 ** next(updates))
        optimizer.zero_grad()
        loss = compute_loss()
        torch.autograd.backward(loss)
        optimizer.step()
        return float(loss.item())

    return step


def build(job: Job) -> Step:
    use_threads(job.threads)
    network = load_network(job.folder)
    weights = [
        [channels_last(array) for array in load_weights(job.folder, at, layer)]
        for at, layer in enumerate(network.layers)
    ]
    trained = [w.requires_grad_() for group in weights[network.first_trained(job.last) :] for w in group]
    inputs, one_hot = job.load_arrays()
    x, labels = channels_last(inputs), torch.from_numpy(one_hot.argmax(1))

    def apply(at: int, layer: Layer, operands: list[Tensor]) -> Tensor:
        return activated(layer, compute(layer, weights[at], *operands))

    blocks = network.blocks()

    def logits() -> Tensor:
        if not job.checkpoints:
            return network.logits(x, apply)
        y = x
        for block in blocks:
            y = checkpoint(network.run, block, apply, y, use_reentrant=False)
        return y

    return adam_step(trained, lambda: functional.cross_entropy(logits(), labels))
