"""PyTorch, eagerly, on the models that onert_train is given as ONNX files. It also writes those files.

Dropout is off, and batch normalisation keeps its stored statistics unless the job updates them.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, TypeAlias

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ..job import Job, Step
from ..modules import MODULES, ResNet18
from .with_pytorch import adam_step, use_threads

Shape: TypeAlias = tuple[int, ...]

SEQUENCE_LENGTH, IMAGE_SHAPE = 64, (3, 224, 224)


def module(name: str) -> Any:
    if name == "minilm":
        from transformers import AutoModel

        model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
    elif name == "resnet18":
        model = ResNet18()
        model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    else:
        torch.manual_seed(0)
        model = MODULES[name][0]()
    return model.eval()


def objective(job: Job) -> tuple[Any, Callable[[], Tensor]]:
    """Returns the model, and a function that gives its loss on the job's batch."""
    *inputs, target = map(torch.from_numpy, job.load_arrays())
    model = module(job.name).train(job.batch_norm == "update")
    loss = functional.mse_loss if job.loss == "mse" else functional.cross_entropy
    if job.name == "minilm":
        # The library's own switch acts only in training mode, which would turn dropout on.
        for layer in model.encoder.layer if job.checkpoints else ():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        named = dict(zip(("input_ids", "attention_mask", "token_type_ids"), inputs, strict=True))
        return model, lambda: loss(model(**named).last_hidden_state, target)
    (x,) = inputs
    if x.ndim == 4:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    return model, lambda: loss(model(x), target)


def _convolution_backward_flops(dy: Shape, x: Shape, w: Shape, *options: Any, **_: Any) -> int:
    """Replaces PyTorch's count, which takes the gradient of a grouped filter for that of a dense one."""
    transposed, wanted = options[4], options[7]
    return 2 * prod(x if transposed else dy) * prod(w[1:]) * int(sum(wanted[:2]))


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
        model, shape = module(job.name), MODULES[job.name][1] if job.name in MODULES else IMAGE_SHAPE
        x = random.random((job.batch, *shape), np.float32)
        example = torch.from_numpy(x[:1])
        result = (job.batch, *model(example).shape[1:])
        is_mse = job.loss == "mse"
        job.save_arrays(
            x, random.random(result, np.float32) if is_mse else random.integers(0, result[1], job.batch)
        )
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        # Folding would take batch normalisation away, but is what gives a recurrent layer its weights whole.
        folds = not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())
        torch.onnx.export(
            model, (example,), job.model, dynamo=False, do_constant_folding=folds, opset_version=17, **names
        )
    _, loss = objective(job)
    # The counter does not know the fused kernels for attention and recurrent layers.
    torch.backends.mkldnn.enabled = False
    formulas = {torch.ops.aten.convolution_backward: _convolution_backward_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, sdpa_kernel(SDPBackend.MATH):
        torch.autograd.backward(loss())
    return float(counter.get_total_flops())


def build(job: Job) -> Step:
    use_threads(job.threads)
    model, loss = objective(job)
    return adam_step(list(model.parameters()), loss)
