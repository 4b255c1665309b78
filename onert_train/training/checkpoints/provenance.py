"""Records what a run has learnt from, and refuses to resume it on data that contradicts that."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onert_train.formats.state.checkpoint import NO_SAMPLES, Checkpoint, Progress, Provenance, read_checkpoint
from onert_train.ir import Array
from onert_train.ir.errors import FileError, OptionError
from onert_train.ir.types import LazyBatch
from onert_train.model.model import Model
from onert_train.training.checkpoints.autosave import previous

_CHUNK_ELEMENTS = 2**15
_AFRESH = "or start afresh, with another checkpoint"


class Digests(NamedTuple):
    inputs: Array = (
        NO_SAMPLES  # Of each sample's inputs. Empty if they may differ from one reading to the next.
    )
    whole: str = ""  # Of all inputs, labels and sample weights, in their order.
    is_split: bool = False  # The samples were chosen from a larger set.


def sample_digests(columns: Sequence[LazyBatch], count: int) -> Array:
    """Hashes each sample to 64 bits: the sum of its 32-bit words, each times a random number."""
    digests = np.zeros(count, np.uint64)
    for column in columns:
        step, keys = max(1, _CHUNK_ELEMENTS // max(1, prod(column[:1].shape))), NO_SAMPLES
        for start in range(0, count, step):
            rows = np.ascontiguousarray(column[start : start + step])
            rows = rows.reshape(len(rows), -1)
            words = rows.view(f"u{min(rows.itemsize, 4)}")
            keys = keys if len(keys) else _keys(words.shape[1])
            digests[start : start + step] += np.einsum("ij,j->i", words, keys)
        digests = _mixed(digests)
    return digests


def combined(parts: Iterable[Array]) -> str:
    """Hashes digests in their order."""
    digests = np.concatenate([NO_SAMPLES, *parts])
    return f"{_mixed(digests ^ _keys(len(digests))).sum():016x}"


def _keys(count: int) -> Array:
    return _mixed(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))


def _mixed(x: Array) -> Array:
    """Scrambles bits as SplitMix64 does. NumPy's generators may change between releases."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x


def was_trained_on(checkpoint: Path, x: Sequence[Any]) -> Array:
    """Tells for each sample of a data set's inputs whether the run in this file, if any, has learnt from it."""
    for path in (checkpoint, previous(checkpoint)):
        try:
            trained = read_checkpoint(path).provenance.trained
        except FileError:
            continue
        return np.isin(sample_digests(x, len(x[0])), trained)
    return np.zeros(len(x[0]), bool)


class RunData(NamedTuple):
    """What a call of `fit` is given."""

    model: Model  # With the data's classes and preprocessing.
    training: Digests
    validation: Digests
    fingerprint: str  # Of the training data, as `DataLoader` has it. Empty for an iterable.

    def is_other_data(self, old: Provenance, progress: Progress | None) -> bool:
        if old.training:
            return old.training != self.training.whole
        return bool(progress and self.fingerprint and progress.settings.get("data") != self.fingerprint)

    def added_to(self, old: Provenance) -> Provenance:
        trained = np.union1d(old.trained, self.training.inputs)
        return replace(
            old,
            classes=self.model.classes or old.classes,
            preprocessing=self._preprocessing or old.preprocessing,
            training=self.training.whole,
            validation=self.validation.whole,
            trained=trained,
            shared=np.intersect1d(trained, self.validation.inputs),
        )

    @property
    def _preprocessing(self) -> dict[str, Any]:
        return dict(json.loads(json.dumps(dict(self.model.preprocessing))))

    def require_continues(self, checkpoint: Checkpoint, path: Path) -> None:
        old = checkpoint.provenance
        is_other_data = self.is_other_data(old, checkpoint.progress)
        ours, theirs = self._preprocessing, old.preprocessing
        names = [name for name in {**theirs, **ours} if ours.get(name) != theirs.get(name)]
        if ours and theirs and names and is_other_data:
            was, now = (repr(each.get(names[0]))[:60] for each in (theirs, ours))
            raise OptionError(
                f"{path} is from a run with other preprocessing: its {names[0]} was {was}, and is now {now}. "
                f"Read the data as that run did, {_AFRESH}"
            )
        if checkpoint.version == 1 and is_other_data and self.validation.is_split:
            raise OptionError(
                f"{path} is from a run on other samples, and does not list them, so some may now be held out. "
                f"Give validation data of its own or hold out none (`validation`, `validation_split=0`), {_AFRESH}"
            )
        seen = np.setdiff1d(old.trained, old.shared, assume_unique=True)
        if leaked := np.count_nonzero(np.isin(self.validation.inputs, seen)):
            raise OptionError(
                f"the run in {path} has trained on {leaked:,} of the samples that are now held out, so their score "
                f"would be too good. Hold out what that run did, {_AFRESH}"
            )


def require_same_classes(saved: Sequence[str], ours: Sequence[str], path: Path, may_rename: bool) -> None:
    for at, (was, now) in enumerate(zip(saved, ours, strict=False)):
        if was != now and (not may_rename or was in ours):
            raise OptionError(
                f"{path} is from a run with other classes: its output {at} learnt {was!r}, and would now be "
                f"{now!r}. Give the classes the names and order of that run, {_AFRESH}"
            )
