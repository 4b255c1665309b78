"""What transformers and PEFT compute for tiny models. `python -m tests.formats.gguf_oracle` records it."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import gguf
import numpy as np

import onert_train as ot
from onert_train.adapt.lora import with_trained
from tests.formats.gguf_files import decoded_tensors, write_model

RECORD = Path(__file__).parent / "samples" / "gguf_oracle.npz"
TOKENS = np.random.default_rng(1).integers(0, 48, (2, 13))
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


class Case(NamedTuple):
    architecture: str
    file: dict = {}  # noqa: RUF012 (for `write_model`)
    rope: dict = {}  # noqa: RUF012
    config: dict = {}  # noqa: RUF012


def _llama3_factors():
    """Meta's rule: slow pairs are slowed by the whole factor, fast ones not at all, and those between smoothly."""
    turns = 32 * 100.0 ** (-np.arange(4) / 4) / (2 * np.pi)
    kept = ((turns - 1) / 3).clip(0, 1)
    return (1 / (kept + (1 - kept) / 8)).astype(np.float32)


CASES = {
    "llama": Case("llama", {"storage": "Q4_0"}),
    "llama3": Case(
        "llama",
        {"storage": "BF16", "tied": False, "tensors": {"rope_freqs.weight": _llama3_factors()}},
        {"rope_type": "llama3", **_LLAMA3},
    ),
    "qwen2": Case(
        "qwen2",
        {
            "storage": "F32",
            "key_heads": 4,
            "settings": {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
        },
        {"rope_type": "linear", "factor": 2.0},
    ),
    "qwen3": Case(
        "qwen3",
        {
            "storage": "Q5_1",
            "head_width": 16,
            "settings": {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 4.0,
                "rope.scaling.original_context_length": 64,
            },
        },
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    ),
    "gemma3": Case(
        "gemma3",
        {
            "blocks": 2,
            "head_width": 16,
            "key_heads": 1,
            "settings": {
                "attention.sliding_window": 4,
                "attention.sliding_window_pattern": 2,
                "final_logit_softcapping": 3.0,
                "rope.scaling.type": "linear",
                "rope.scaling.factor": 8.0,
            },
        },
        {"rope_type": "linear", "factor": 8.0},
        {
            "sliding_window": 4,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 16,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
}


def write_case(name, folder):
    return write_model(folder / f"{name}.gguf", CASES[name].architecture, **{"blocks": 1} | CASES[name].file)


def with_random_adapters(model):
    model, random = ot.add_lora(model, rank=2, alpha=3), np.random.default_rng(2)
    shapes = {weight.name: weight.shape for weight in ot.list_weights(model) if weight.name in model.added}
    return with_trained(
        model, {x: random.normal(0, 0.1, shapes[x]).astype(np.float32) for x in sorted(shapes)}
    )


def transformers_model(name, path):
    """The model that the file would have been converted from."""
    import torch
    import transformers

    architecture, file, rope, extra = CASES[name]
    rope, blocks, head_width = (
        {"rope_type": "default", "rope_theta": 100.0} | rope,
        file.get("blocks", 1),
        file.get("head_width", 8),
    )
    if architecture == "gemma3":
        rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    config = transformers.AutoConfig.for_model(
        architecture.replace("gemma3", "gemma3_text"),
        vocab_size=48,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=blocks,
        num_attention_heads=4,
        num_key_value_heads=file.get("key_heads", 2),
        head_dim=head_width,
        rms_norm_eps=1e-5,
        max_position_embeddings=256,
        tie_word_embeddings=file.get("tied", True),
        rope_parameters=rope,
        **extra,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    names, tensors = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], blocks),
        decoded_tensors(path),
    )
    for key, parameter in model.named_parameters():
        values = tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))]
        if architecture == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            heads = values.reshape(-1, head_width, 32)
            values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], 1).reshape(values.shape)
        if architecture == "gemma3" and "norm" in key:
            values = values - 1
        parameter.data = torch.tensor(values)
    return model


def measure(name, folder):
    """The logits, and the loss and the gradients with the folder that we write for PEFT."""
    import peft
    import torch

    from onert_train.adapt.lora import save_adapter

    path, tokens = write_case(name, folder), torch.tensor(TOKENS)
    model = transformers_model(name, path)
    logits = model(tokens[:, :-1]).logits.detach().numpy()
    save_adapter(with_random_adapters(ot.load(path)), {}, folder / "peft")
    tuned = peft.PeftModel.from_pretrained(model, folder / "peft", is_trainable=True)
    loss = tuned(tokens, labels=tokens).loss
    loss.backward()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[CASES[name].architecture.upper()], 6)
    gradients = {}
    for key, parameter in tuned.named_parameters():
        if parameter.requires_grad:
            module, factor, *_ = key.removeprefix("base_model.model.").rsplit(".", 3)
            gradients[f"{names.get_name(module)}.weight/{factor}"] = parameter.grad.numpy()
    return {"logits": logits[:, 1::5], "loss": loss.item(), "gradients": summary(gradients)}


def summary(gradients):
    """The first row of each A's gradient, and the norms of B's columns, which no order of the rows changes."""
    parts = (
        x[0] if name.endswith("A") else np.linalg.norm(x, axis=0) for name, x in sorted(gradients.items())
    )
    return np.concatenate(list(parts))


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        found = {f"{name} {key}": x for name in CASES for key, x in measure(name, Path(scratch)).items()}
    np.savez_compressed(RECORD, **found)
