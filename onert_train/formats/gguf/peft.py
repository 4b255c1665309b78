"""LoRA adapters as PEFT's folder, for the transformers model that a GGUF file was converted from."""

from __future__ import annotations

import json
from math import sqrt
from pathlib import Path
from typing import Any

import numpy as np

from onert_train.files.atomic import replacing
from onert_train.files.failures import cause
from onert_train.files.snapshots import map_file
from onert_train.files.tensors import TensorFormat
from onert_train.formats.gguf.adapter import Lora, paired
from onert_train.formats.gguf.architectures import OUTPUT, settings_of
from onert_train.formats.gguf.file import GgufFile
from onert_train.formats.state.adapter import LARGEST_FLOAT
from onert_train.ir import Array
from onert_train.ir.errors import FileError, UnsupportedError
from onert_train.ops.storage_types import STORAGE_TYPES

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSORS = TensorFormat("adapter", 1, "")  # Only its writer, which copies no tensor.
_PREFIX = "base_model.model."
_FACTORS = (".lora_A.weight", ".lora_B.weight")
_MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# Settings that change what the factors mean.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
)


def write_peft_adapter(lora: Lora, model: GgufFile, folder: Path) -> None:
    modules, tensors = _modules(model), {}
    if unknown := [name for name in lora.factors if name not in modules]:
        raise UnsupportedError(
            f"PEFT has no linear layer for {unknown[0]!r}. Leave it out of the adapted layers"
        )
    for name, (a, b) in lora.factors.items():
        order = _row_order(model, name)
        for suffix, factor in zip(_FACTORS, (a, b if order is None else b[np.argsort(order)]), strict=True):
            tensors[_PREFIX + modules[name] + suffix] = np.ascontiguousarray(factor)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": [modules[name] for name in lora.factors],
        "inference_mode": True,
    }
    try:
        folder.mkdir(exist_ok=True)
    except (OSError, ValueError) as error:
        raise FileError(
            f"cannot make the folder {folder}: {cause(error)}. Name a new folder, or a .gguf file"
        ) from None
    with replacing(folder / CONFIG) as settings:
        settings.write(json.dumps(config, indent=2).encode())
        _TENSORS.write(tensors, {"format": "pt"}, folder / WEIGHTS)


def read_peft_adapter(folder: Path, model: GgufFile) -> Lora:
    from safetensors import SafetensorError, deserialize

    try:
        config = json.loads(map_file(folder / CONFIG).tobytes())
        alpha, kind = float(config["lora_alpha"]), config["peft_type"]
        if not 0 < alpha <= LARGEST_FLOAT:
            raise ValueError(f"its alpha is {alpha:g}")
        stored = deserialize(map_file(folder / WEIGHTS).tobytes())  # type: ignore[no-untyped-call]
        tensors = {name: _values(x) for name, x in stored}
    except (SafetensorError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise FileError(
            f"{folder} is damaged or not a LoRA adapter of PEFT's ({error!r:.100}). Save it again"
        ) from None
    if variant := next(filter(config.get, _VARIANTS), kind != "LORA" and kind):
        raise UnsupportedError(
            f"{folder} uses {variant!s:.40}, which is not supported. Use a plain LoRA adapter"
        )
    names, factors = {_PREFIX + module: name for name, module in _modules(model).items()}, {}
    for module, (a, b) in paired(tensors, _FACTORS, folder).items():
        if module not in names or len(b) != model.tensors[names[module]].shape[0]:
            raise FileError(
                f"{folder} does not fit {model.path.name}, which has no layer like {module!r:.100}. "
                "Give the model that it was trained on"
            )
        order = _row_order(model, names[module])
        factors[names[module]] = a, b if order is None else b[order]
    lora = Lora(factors, alpha)
    return lora._replace(alpha=alpha * sqrt(lora.rank)) if config.get("use_rslora") else lora


def _values(tensor: dict[str, Any]) -> Array:
    storage = STORAGE_TYPES[tensor["dtype"]]  # safetensors names its floats as GGUF does.
    return storage.decode(np.frombuffer(tensor["data"], np.uint8)).reshape(tensor["shape"])


def _modules(model: GgufFile) -> dict[str, str]:
    """Maps each linear layer's tensor to its module in transformers."""
    modules = {
        f"blk.{block}.{ours}.weight": f"model.layers.{block}.{theirs}"
        for block in range(len(settings_of(model).windows))
        for ours, theirs in _MODULES.items()
    }
    return modules | ({OUTPUT: "lm_head"} if OUTPUT in model.tensors else {})


def _row_order(model: GgufFile, name: str) -> Array | None:
    """Returns each row's place in transformers, whose RoPE pairs the halves of a head. None if no row moves."""
    settings, rows = settings_of(model), np.arange(model.tensors[name].shape[0])
    if settings.architecture.interleaved and name.endswith((".attn_q.weight", ".attn_k.weight")):
        return rows.reshape(-1, 2, settings.head_width // 2).transpose(0, 2, 1).ravel()
    return None
