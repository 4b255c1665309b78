"""Adapters: what training added to a model or changed in it, in a safetensors file with a format version."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from onert_train.files.tensors import TensorFormat
from onert_train.formats.state.adapter_fields import check_fields
from onert_train.ir import Array

VERSION = 2  # Version 1 has other names for quantized ranges.
_FORMAT = TensorFormat("adapter", VERSION, "not an adapter ({}); copy or save it again")


@dataclass(frozen=True)
class Adapter:
    tensors: Mapping[str, Array]  # By the weights' names. All other fields are JSON in the metadata.
    rank: int
    alpha: float
    targets: Sequence[str]  # The kernels that have adapters.
    base: Mapping[str, str]  # A digest of each weight of the model that it was trained on.
    head: Sequence[Mapping[str, Any]]  # The calls that made its new head.
    classes: Sequence[str]
    preprocessing: Mapping[str, Any]


_SETTINGS = [field.name for field in fields(Adapter) if field.name != "tensors"]


def write_adapter(adapter: Adapter, path: Path) -> None:
    metadata = {name: json.dumps(getattr(adapter, name)) for name in _SETTINGS}
    _FORMAT.write(adapter.tensors, metadata, path)


def read_adapter(path: Path) -> Adapter:
    with _FORMAT.reading(path) as (mapped, metadata):
        # Copies, so that a model does not change when its adapter is written over.
        tensors = {name: array.copy() for name, array in mapped.items()}
        settings = {name: json.loads(metadata[name]) for name in _SETTINGS}
        check_fields(tensors, settings)
        return Adapter(tensors, **settings)
