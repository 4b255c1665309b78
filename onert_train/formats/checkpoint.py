"""Checkpoints: a trainer's state, in a safetensors file with a format version."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onert_train.formats.files import map_file, replacing
from onert_train.ir import Array
from onert_train.ir.errors import FileError

_FORMAT = "onert_train.checkpoint"
VERSION = 1
_COUNTS = ("steps", "epochs", "updates", "pending")


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Array]  # "weights/<name>", "optimizer/<key>" and "pending/<name>".
    optimizer: str
    steps: int  # Batches.
    epochs: int
    updates: int
    pending: int  # The batches whose gradients are summed in "pending/<name>".


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    from safetensors.numpy import save

    metadata = {
        "format": _FORMAT,
        "version": str(VERSION),
        "optimizer": checkpoint.optimizer,
        **{name: str(getattr(checkpoint, name)) for name in _COUNTS},
    }
    with replacing(path) as file:
        file.write(save(dict(checkpoint.tensors), metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    from safetensors import SafetensorError, safe_open

    map_file(path)  # Explains a missing or unreadable file.
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise FileError(f"{path} is a safetensors file, but not one that save_checkpoint wrote")
            if metadata["version"] != str(VERSION):
                raise FileError(
                    f"{path} has checkpoint format {metadata['version']!r}, and this release reads format "
                    f"{VERSION}; upgrade onert_train"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        counts = {name: int(metadata[name]) for name in _COUNTS}
        if not all(0 <= count < 2**63 for count in counts.values()):
            raise ValueError("a count is out of range")
        return Checkpoint(tensors, metadata["optimizer"], **counts)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise FileError(f"{path} is damaged or not a checkpoint ({error}); use an earlier one") from None
