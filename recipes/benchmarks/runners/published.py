"""Two published models in PyTorch: the peer for their workloads, and the source of ResNet-18's ONNX file.

Batch normalisation keeps its stored statistics and dropout is off, as in the files that onert_train is given.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ..job import Job, Step
from .with_pytorch import adam_step, use_threads

SEQUENCE_LENGTH, IMAGE_SIZE = 64, 224


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    """He et al. (2016), under the parameter names that timm's weights have."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        widths = [(64, 64), (64, 128), (128, 256), (256, 512)]
        stages = [
            nn.Sequential(Block(inputs, outputs), Block(outputs, outputs)) for inputs, outputs in widths
        ]
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits


def resnet18() -> Any:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def minilm() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()


def objective(job: Job) -> tuple[Any, Callable[[], Tensor]]:
    """Returns the model, and a function that gives its loss on the job's batch."""
    *inputs, target = map(torch.from_numpy, job.load_arrays())
    if job.name == "minilm":
        model = minilm()
        # The library's own switch acts only in training mode, which would turn dropout on.
        for layer in model.encoder.layer if job.checkpoints else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        named = dict(zip(("input_ids", "attention_mask", "token_type_ids"), inputs, strict=True))
        return model, lambda: functional.mse_loss(model(**named).last_hidden_state, target)
    model, images = (
        resnet18().to(memory_format=torch.channels_last),
        inputs[0].to(memory_format=torch.channels_last),
    )
    return model, lambda: functional.cross_entropy(model(images), target)


def convert(job: Job) -> float:
    """Writes the job's ONNX file and batch, and returns the floating-point operations of a step."""
    random = np.random.default_rng(0)
    if job.name == "minilm":
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), job.model)
        tokens = random.integers(1000, 30000, (job.batch, SEQUENCE_LENGTH))
        # Sentences of different lengths, so that the attention mask matters.
        mask = np.arange(SEQUENCE_LENGTH) < random.integers(48, SEQUENCE_LENGTH + 1, (job.batch, 1))
        target = random.standard_normal((*tokens.shape, 384), np.float32) * np.float32(0.3)
        job.save_arrays(tokens, mask.astype(np.int64), np.zeros_like(tokens), target)
    else:
        images = random.random((job.batch, 3, IMAGE_SIZE, IMAGE_SIZE), np.float32)
        job.save_arrays(images, random.integers(0, 1000, job.batch))
        example = (torch.from_numpy(images[:1]),)
        torch.onnx.export(
            resnet18(), example, job.model, dynamo=False, do_constant_folding=False, opset_version=17
        )
    _, loss = objective(job)
    with FlopCounterMode(display=False) as counter:
        torch.autograd.backward(loss())
    return float(counter.get_total_flops())


def build(job: Job) -> Step:
    use_threads(job.threads)
    model, loss = objective(job)
    return adam_step(list(model.parameters()), loss)
