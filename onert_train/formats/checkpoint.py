"""Checkpoints: a trainer's state, in a safetensors file with a format version."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from onert_train.formats.tensor_files import TensorFormat
from onert_train.ir import Array

VERSION = 1
_FORMAT = TensorFormat("checkpoint", VERSION, "not a checkpoint ({}); use an earlier one")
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
    counts = {name: str(getattr(checkpoint, name)) for name in _COUNTS}
    _FORMAT.write(checkpoint.tensors, {"optimizer": checkpoint.optimizer, **counts}, path)


def read_checkpoint(path: Path) -> Checkpoint:
    with _FORMAT.reading(path) as (tensors, metadata):
        counts = {name: int(metadata[name]) for name in _COUNTS}
        if not all(0 <= count < 2**63 for count in counts.values()):
            raise ValueError("a count is out of range")
        return Checkpoint(tensors, metadata["optimizer"], **counts)
