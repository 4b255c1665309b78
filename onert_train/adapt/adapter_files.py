"""Chooses an adapter's format: our own or, for a GGUF model, llama.cpp's file or PEFT's folder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from onert_train.compiler.passes.low_rank import factor_names
from onert_train.files.snapshots import map_file
from onert_train.formats.gguf.adapter import Lora, read_gguf_adapter, write_gguf_adapter
from onert_train.formats.gguf.file import MAGIC
from onert_train.formats.gguf.peft import read_peft_adapter, write_peft_adapter
from onert_train.formats.gguf.reader import gguf_of
from onert_train.formats.state.adapter import Adapter, read_adapter, write_adapter
from onert_train.ir.errors import FileError, OptionError
from onert_train.model.model import Model


def is_folder(model: Model, path: Path) -> bool:
    """Tells whether an adapter of this name is written as a folder."""
    return gguf_of(model) is not None and path.suffix.lower() not in (".gguf", ".safetensors")


def require_writable(model: Model, path: Path, trained: Iterable[str]) -> None:
    """Refuses a name whose format could not hold these weights."""
    if path.suffix.lower() != ".gguf" and not is_folder(model, path):
        return
    if gguf_of(model) is None:
        raise OptionError(f"only a GGUF model's adapter can be {path}. End the name in .safetensors")
    if others := [name for name in trained if name not in model.added]:
        raise OptionError(
            f"{path} can hold only adapters, and {others[0]!r} is tuned too. Leave `trainable` out, end the name "
            "in .safetensors, or export the whole model"
        )


def write_any(adapter: Adapter, model: Model, path: Path) -> None:
    require_writable(model, path, adapter.tensors)
    if (file := gguf_of(model)) is None or path.suffix.lower() == ".safetensors":
        write_adapter(adapter, path)
        return
    names = {target: factor_names(target) for target in adapter.targets}
    factors = {target: (adapter.tensors[a], adapter.tensors[b]) for target, (a, b) in names.items()}
    write = write_peft_adapter if is_folder(model, path) else write_gguf_adapter
    write(Lora(factors, adapter.alpha, adapter.base), file, path)


def read_any(model: Model, path: Path) -> Adapter:
    file = gguf_of(model)
    if file and os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises for some bad paths)
        lora = read_peft_adapter(path, file)
    elif map_file(path)[: len(MAGIC)].tobytes() != MAGIC:
        return read_adapter(path)
    elif file:
        lora = read_gguf_adapter(path, file)
    else:
        raise FileError(
            f"{path} does not fit {model.name}, which is no GGUF model. Give the one it was trained on"
        )
    tensors = {
        name: factor
        for target, pair in lora.factors.items()
        for name, factor in zip(factor_names(target), pair, strict=True)
    }
    return Adapter(tensors, lora.rank, lora.alpha, list(lora.factors), lora.base, [], (), {})
