"""PyTorch with the same adapters on transformers' model, started from the same A."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from ..job import Job, Step
from ..workloads import LORA_ALPHA, LORA_LEARNING_RATE, LORA_RANK, LORA_STARTS
from .exported import objective
from .with_pytorch import adam_step, use_threads


def add_product(a: Tensor, b: Tensor, layer: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    return y + linear(linear(inputs[0], a) * (LORA_ALPHA / LORA_RANK), b)


def build(job: Job) -> Step:
    use_threads(job.threads)
    model, loss = objective(job)
    model.requires_grad_(False)
    trained = []
    for name, start in np.load(job.folder / LORA_STARTS).items():
        layer = model.get_submodule(name)
        a, b = (
            torch.tensor(start, requires_grad=True),
            torch.zeros(layer.out_features, LORA_RANK, requires_grad=True),
        )
        layer.register_forward_hook(partial(add_product, a, b))
        trained += [a, b]
    return adam_step(trained, loss, LORA_LEARNING_RATE)
