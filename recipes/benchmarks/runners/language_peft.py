"""PEFT in float32 on the GGUF file's dequantized weights, started from the same A."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from ..job import Job, Step
from ..workloads import LORA_ALPHA, LORA_LEARNING_RATE, LORA_RANK, LORA_STARTS
from .with_pytorch import adam_step, use_threads

_DEQUANTIZED = "dequantized"
_MODULES = {
    **{f"attn_{x}": f"self_attn.{x[0]}_proj" for x in ("q", "k", "v", "output")},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def convert(job: Job) -> None:
    """Dequantizes in a process of its own, so that this does not count in PEFT's peak."""
    path = Path(job.model)
    model = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    # It holds plain floats now, but would refuse to be saved while it is marked as quantized.
    model.hf_quantizer = None
    vars(model.config).pop("quantization_config", None)
    model.save_pretrained(job.folder / _DEQUANTIZED)


def build(job: Job) -> Step:
    use_threads(job.threads)
    base = AutoModelForCausalLM.from_pretrained(job.folder / _DEQUANTIZED, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear"))
    for name, start in np.load(job.folder / LORA_STARTS).items():
        _, block, layer = name.split(".")
        a = base.get_parameter(f"model.layers.{block}.{_MODULES[layer]}.lora_A.default.weight")
        a.data = torch.tensor(start)
    tokens, _, _, labels = (torch.from_numpy(x).long() for x in job.load_arrays())
    return adam_step(
        [x for x in model.parameters() if x.requires_grad],
        lambda: cross_entropy(model(tokens, use_cache=False).logits.flatten(0, 1), labels.flatten()),
        LORA_LEARNING_RATE,
    )
