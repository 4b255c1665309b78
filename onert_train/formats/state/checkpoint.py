"""Checkpoints: a trainer's state, in a safetensors file with a format version."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onert_train.files.tensors import TensorFormat
from onert_train.ir import Array

VERSION = 2
_FORMAT = TensorFormat("checkpoint", VERSION, "not a checkpoint ({}); use an earlier one")
_COUNTS = ("steps", "epochs", "updates", "pending")
NO_SAMPLES: Array = np.zeros(0, np.uint64)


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
    scored: int = 0  # The samples behind `losses` and `hits`, which are sums by term and by loss.
    losses: list[float] = field(default_factory=list)
    hits: list[float] = field(default_factory=list)
    counts: list[float] = field(default_factory=list)  # What each of both is divided by; if none, `scored`.
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Provenance:
    """What the weights were trained on. Version 1 does not say."""

    classes: tuple[str, ...] = ()
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    # Digests of the latest run's data.
    training: str = ""
    validation: str = ""
    # Sorted digests of samples' inputs: all that were ever trained on, and those of them that were also held out.
    trained: Array = field(default_factory=lambda: NO_SAMPLES)
    shared: Array = field(default_factory=lambda: NO_SAMPLES)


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
    provenance: Provenance
    version: int = VERSION


def write_checkpoint(checkpoint: Checkpoint, path: Path, keeps: Path | None = None) -> None:
    """Writes a checkpoint, and moves the file that `path` holds now to `keeps`."""
    progress, best = checkpoint.progress, checkpoint.best
    provenance = dict(vars(checkpoint.provenance))
    samples = {f"samples/{name}": x for name in ("trained", "shared") if len(x := provenance.pop(name))}
    metadata = {
        "optimizer": checkpoint.optimizer,
        **{name: str(getattr(checkpoint, name)) for name in _COUNTS},
        "model": json.dumps(checkpoint.model),
        "progress": json.dumps(progress and asdict(progress)),
        "best": json.dumps(best and best._asdict()),
        "provenance": json.dumps(provenance),
    }
    _FORMAT.write({**checkpoint.tensors, **samples}, metadata, path, keeps)


def read_checkpoint(path: Path) -> Checkpoint:
    with _FORMAT.reading(path) as (tensors, metadata):
        counts = {name: _count(int(metadata[name])) for name in _COUNTS}
        model, progress, best = (json.loads(metadata[name]) for name in ("model", "progress", "best"))
        version = int(metadata["version"])
        provenance = _provenance(json.loads(metadata["provenance"]), tensors) if version > 1 else Provenance()
        return Checkpoint(
            tensors,
            metadata["optimizer"],
            **counts,
            model={name: str(digest) for name, digest in model.items()},
            progress=None if progress is None else _progress(progress),
            best=None
            if best is None
            else Best(str(best["monitor"]), float(best["value"]), _count(best["epoch"])),
            provenance=provenance,
            version=version,
        )


def saved_weights(path: Path) -> tuple[set[str], bool]:
    """Reads the names of a checkpoint's weights from its header alone, and whether it has version 1."""
    names, metadata = _FORMAT.peek(path)
    weights = {name.removeprefix("weights/") for name in names if name.startswith("weights/")}
    return weights, metadata.get("version") == "1"


def saved_settings(path: Path) -> dict[str, str]:
    """Reads the settings of a checkpoint's run from its header alone. Empty if that is damaged."""
    try:
        return _progress(json.loads(_FORMAT.peek(path)[1]["progress"])).settings
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return {}


def _provenance(saved: Mapping[str, Any], tensors: dict[str, Array]) -> Provenance:
    """Takes the samples' digests out of `tensors`."""
    trained, shared = (
        np.unique(tensors.pop(f"samples/{name}", NO_SAMPLES).view(np.uint64))
        for name in ("trained", "shared")
    )
    classes, preprocessing = tuple(map(str, saved["classes"])), dict(saved["preprocessing"].items())
    return Provenance(
        classes, preprocessing, str(saved["training"]), str(saved["validation"]), trained, shared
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
        counts=list(map(float, saved.get("counts", ()))),
        history=[{name: float(value) for name, value in record.items()} for record in saved["history"]],
    )


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise ValueError("a count is out of range")
    return value
