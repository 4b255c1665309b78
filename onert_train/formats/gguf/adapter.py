"""LoRA adapters as llama.cpp reads them: a GGUF file with two factors for each adapted tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.files.snapshots import map_file
from onert_train.formats.gguf.file import GgufFile, parse
from onert_train.formats.gguf.writer import entry_of, write
from onert_train.formats.state.adapter import LARGEST_FLOAT
from onert_train.ir import Array
from onert_train.ir.errors import FileError, UnsupportedError
from onert_train.ops.storage_types import STORAGE_TYPES

_FACTORS = (".lora_a", ".lora_b")
_DIGESTS = "onert_train.base"


class Lora(NamedTuple):
    """What other tools' adapter files hold."""

    factors: Mapping[str, tuple[Array, Array]]  # A and B, by the name of the tensor that they adapt.
    alpha: float
    base: Mapping[str, str] = {}  # A digest of each weight of the model that it was trained on, if known.

    @property
    def rank(self) -> int:
        return len(next(iter(self.factors.values()))[0])


def write_gguf_adapter(lora: Lora, model: GgufFile, path: Path) -> None:
    metadata: dict[str, str | float] = {
        "general.architecture": model.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": lora.alpha,
        _DIGESTS: "\n".join(f"{name} {digest}" for name, digest in lora.base.items()),
    }
    tensors = {
        name + suffix: factor
        for name, pair in lora.factors.items()
        for suffix, factor in zip(_FACTORS, pair, strict=True)
    }

    def content(name: str) -> tuple[str, Iterable[Array]]:
        return "F32", [STORAGE_TYPES["F32"].encode(tensors[name])]

    entries = {key: entry_of(value) for key, value in metadata.items()}
    write(path, entries, {name: factor.shape for name, factor in tensors.items()}, content)


def read_gguf_adapter(path: Path, model: GgufFile) -> Lora:
    file = parse(map_file(path), path)
    if (file.text("general.type", ""), file.text("adapter.type", "")) != ("adapter", "lora"):
        raise FileError(
            f"{path} is a GGUF file, but not a LoRA adapter. Give the file that save_adapter wrote"
        )
    if file.architecture != model.architecture:
        raise FileError(
            f"{path} adapts the architecture {file.architecture!r:.60}, and {model.path.name} has "
            f"{model.architecture!r}. Give the model that it was trained on"
        )
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise UnsupportedError(
            f"{path} is an activated LoRA adapter, which is not supported. Use a plain one"
        )
    factors = paired({name: tensor.decode() for name, tensor in file.tensors.items()}, _FACTORS, path)
    lines = (line.partition(" ") for line in file.text(_DIGESTS, "").splitlines())
    lora = Lora(factors, file.number("adapter.lora.alpha", 0.0), {name: digest for name, _, digest in lines})
    if not 0 <= lora.alpha <= LARGEST_FLOAT:
        raise file.fault(f"its alpha is {lora.alpha:g}")
    # llama.cpp does not scale an adapter that has no alpha.
    return lora._replace(alpha=lora.alpha or float(lora.rank))


def paired(
    tensors: Mapping[str, Array], suffixes: tuple[str, str], path: Path
) -> dict[str, tuple[Array, Array]]:
    """Groups a file's tensors as A and B, by their names without these suffixes."""
    first, second = suffixes
    stems = [name.removesuffix(first) for name in tensors if name.endswith(first)]
    pairs = {x: (tensors[x + first], tensors[x + second]) for x in stems if x + second in tensors}
    known = {stem + suffix for stem in pairs for suffix in suffixes}
    for name, array in tensors.items():
        if name not in known or array.ndim != 2 or not array.size or not np.isfinite(array).all():
            raise FileError(
                f"{path} is damaged or not a plain LoRA adapter: its {name!r:.100} is not one of two matrices "
                "of finite numbers. Save the adapter again"
            )
    if not pairs:
        raise FileError(f"{path} holds no tensors. Save the adapter again")
    return pairs
