"""Checkpoints: a trainer's state, in a safetensors file with a format version."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from onert_train.formats.tensor_files import TensorFormat
from onert_train.ir import Array

VERSION = 1
_FORMAT = TensorFormat("checkpoint", VERSION, "not a checkpoint ({}); use an earlier one")
_COUNTS = ("steps", "epochs", "updates", "pending")


class Best(NamedTuple):
    """The best epoch of a run with early stopping."""

    monitor: str
    value: float
    epoch: int


@dataclass
class Progress:
    """How far `fit` has come."""

    seed: int
    # In words, all else that the run's numbers depend on: its data, its batch size and so on.
    settings: dict[str, str]
    has_ended: bool = False  # Before its last epoch, so that resuming trains no more.
    # Of the unfinished epoch.
    position: int = 0  # In samples.
    skipped: int = 0  # Batches.
    scored: int = 0  # The samples behind `losses` and `hits`, which are sums by output.
    losses: list[float] = field(default_factory=list)
    hits: list[float] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Array]  # "weights/<name>", "optimizer/<key>", "pending/<name>" and "best/<name>".
    optimizer: str
    steps: int  # Batches.
    epochs: int
    updates: int
    pending: int  # The batches whose gradients are summed in "pending/<name>".
    model: Mapping[str, str]  # A digest of each weight as the model's file has it.
    progress: Progress | None
    best: Best | None


def write_checkpoint(checkpoint: Checkpoint, path: Path, keeps: Path | None = None) -> None:
    """`keeps` is where the file that `path` holds now goes."""
    progress, best = checkpoint.progress, checkpoint.best
    metadata = {
        "optimizer": checkpoint.optimizer,
        **{name: str(getattr(checkpoint, name)) for name in _COUNTS},
        "model": json.dumps(checkpoint.model),
        "progress": json.dumps(progress and asdict(progress)),
        "best": json.dumps(best and best._asdict()),
    }
    _FORMAT.write(checkpoint.tensors, metadata, path, keeps)


def read_checkpoint(path: Path) -> Checkpoint:
    with _FORMAT.reading(path) as (tensors, metadata):
        counts = {name: _count(int(metadata[name])) for name in _COUNTS}
        model, progress, best = (json.loads(metadata[name]) for name in ("model", "progress", "best"))
        return Checkpoint(
            tensors,
            metadata["optimizer"],
            **counts,
            model={name: str(digest) for name, digest in model.items()},
            progress=None if progress is None else _progress(progress),
            best=None
            if best is None
            else Best(str(best["monitor"]), float(best["value"]), _count(best["epoch"])),
        )


def _progress(saved: Mapping[str, Any]) -> Progress:
    if not isinstance(saved["seed"], int):
        raise ValueError("the seed is no whole number")
    return Progress(
        saved["seed"],
        {name: str(value) for name, value in saved["settings"].items()},
        bool(saved["has_ended"]),
        position=_count(saved["position"]),
        skipped=_count(saved["skipped"]),
        scored=_count(saved["scored"]),
        losses=list(map(float, saved["losses"])),
        hits=list(map(float, saved["hits"])),
        history=[{name: float(value) for name, value in record.items()} for record in saved["history"]],
    )


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise ValueError("a count is out of range")
    return value
