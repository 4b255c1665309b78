"""Adapters: what training added to a model or changed in it, in a safetensors file with a format version."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from onert_train.files.tensors import TensorFormat
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.model.metadata import class_names, json_object

VERSION = 2  # Version 1 has other names for quantized ranges.
_FORMAT = TensorFormat("adapter", VERSION, "not an adapter ({}); copy or save it again")
MAX_RANK = 4096
LARGEST_FLOAT = float(np.finfo(np.float32).max)
_MAX_HEAD_CALLS = 64
# A head's weights are in the file, which bounds its size. One that a later call replaced has only this bound.
_MAX_REPLACED_CLASSES = 4096
_HEAD_ARGUMENTS = {
    "replace_head": {"classes", "output"},
    "add_classes": {"classes", "output"},
    "add_head": {"classes", "output", "pool", "mask"},
}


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
        _check_fields(tensors, settings)
        return Adapter(tensors, **settings)


def _check_fields(tensors: Mapping[str, Array], settings: Mapping[str, Any]) -> None:
    """Raises a `ValueError` that names the first bad one."""
    widest = max((size for array in tensors.values() if array.size for size in array.shape), default=0)
    tests: dict[str, Callable[[Any], bool]] = {
        "rank": lambda rank: type(rank) is int and 1 <= rank <= MAX_RANK,
        "alpha": lambda alpha: type(alpha) in (int, float) and 0 < alpha <= LARGEST_FLOAT,
        "targets": lambda names: _is_list(names, str) and len(set(names)) == len(names) > 0,
        "base": lambda base: type(base) is dict and _is_list(list(base.values()), str),
        "head": lambda calls: (
            _is_list(calls, dict)
            and len(calls) <= _MAX_HEAD_CALLS
            and all(_is_call(call, max(widest, _MAX_REPLACED_CLASSES)) for call in calls)
        ),
        "classes": lambda names: type(names) is list and _passes(class_names, names),
        "preprocessing": lambda given: _passes(json_object, given),
    }
    for name, is_valid in tests.items():
        if not is_valid(settings[name]):
            raise ValueError(f"its {name!r} cannot be {settings[name]!r:.60}")
    for name, array in tensors.items():
        if array.dtype.kind != "f" or not (np.abs(array) <= np.float32(LARGEST_FLOAT)).all():
            raise ValueError(f"its {name!r} does not hold finite real numbers")


def _is_call(call: dict[str, Any], most_classes: int) -> bool:
    function, arguments, outputs = map(call.get, ("function", "arguments", "with_outputs"))
    return (
        type(function) is str
        and type(arguments) is dict
        and arguments.keys() == _HEAD_ARGUMENTS.get(function)
        and _is_list(list(arguments.values()), str, int, type(None))
        and type(arguments["classes"]) is int
        and arguments["classes"] <= most_classes
        and type(outputs) is list
        and len(outputs) <= _MAX_HEAD_CALLS
        and all(_is_list(each, str, int) for each in outputs)
    )


def _is_list(given: object, *types: type) -> bool:
    return type(given) is list and all(type(each) in types for each in given)


def _passes(check: Callable[[object], object], given: object) -> bool:
    try:
        check(given)
    except OptionError:
        return False
    return True
