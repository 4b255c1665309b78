"""Fits sound files to a model's input."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from onert_train.data.audio import front_ends
from onert_train.data.audio.decoding import BadSoundError, Recording, is_sound
from onert_train.data.audio.front_ends import CHOICES, OPEN_LENGTH, PRESETS, FrontEnd
from onert_train.data.folders.listing import Folder, Medium
from onert_train.data.folders.source import Files, open_files
from onert_train.data.images.decoding import IMAGE
from onert_train.data.kinds import Inputs, Request, Splits, require_one_input
from onert_train.data.matching import tensor_specs
from onert_train.data.naming import folded
from onert_train.data.preprocessing import Preprocessing, number, setting, text, whole
from onert_train.data.rows import FileRows
from onert_train.data.view import SampleView
from onert_train.files.scratch import ScratchFile
from onert_train.ir import FLOAT32, Array, Shape
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.progress import tracked
from onert_train.ir.text import count
from onert_train.ir.types import UNKNOWN, shown
from onert_train.model.model import Model

SOUND = Medium("sound", is_sound, r"|\.(raw|pcm|wv|ape|mid|midi|mov|mp4|avi|mkv|webm)", "WAV, FLAC or OGG")
_SILENCE_DB = 20
_LONGEST = 600  # Seconds in a window.
# Classes whose quiet stretches are as true to them as their loud ones.
_QUIET_CLASS = re.compile(
    r"(?<![a-z])(silen(ce|t)|quiet|background|ambien(ce|t)|noise|none|nothing|negative|others?|unknown)(?![a-z])"
)


class SoundOptions(TypedDict, total=False):
    front_end: str | None
    sample_rate: int | None
    duration: float | None
    silence_db: float | None


def _front_end(value: Any) -> str:
    name, features = front_ends.parse(text(value))
    return features.described(name)


def _within(low: float, high: float, value: Any) -> float:
    if not low <= number(value) <= high:
        raise ValueError
    return float(value)


@dataclass(frozen=True)
class SoundPreprocessing(Preprocessing):
    front_end: str | None = setting(_front_end, f"one of {CHOICES}")
    sample_rate: int | None = setting(partial(whole, 100, 768000), "a whole number of hertz, such as 16000")
    duration: float | None = setting(partial(_within, 0.01, _LONGEST), f"from 0.01 to {_LONGEST} seconds")
    silence_db: float | None = setting(partial(_within, 0, 1000), "a number of decibels, or 0")


def open_sounds(request: Request) -> Splits | None:
    """Opens one sound file, or a folder of them. Beside as many images, they count only for a model of sound."""
    asked = SoundPreprocessing.of(request.asked)
    if (
        isinstance(path := request.data, Path)
        and path.is_dir()
        and not (asked.sample_rate or asked.front_end)
    ):
        root = Folder.read(path, SOUND)
        images = sum(IMAGE.is_sample(name) for folder in root.walk() for name in folder.strays)
        if len(root.all_samples()) <= images:
            return None
    return open_files(request, _Sounds)


class _Sounds(Files):
    medium = SOUND

    def inputs(self, model: Model, preprocessing: Preprocessing) -> Inputs:
        require_one_input(model, "sounds")
        [tensor], pattern = tensor_specs(model, "x"), model.input_types[0].shape
        is_open = UNKNOWN in pattern[1:] or pattern == (UNKNOWN,)
        sample = pattern[1:] or pattern if is_open else tensor.sample_shape
        front_end, shape, used = fitted_front_end(SoundPreprocessing.of(preprocessing), sample)
        if tensor.dtype.kind != "f":
            if front_end.features or tensor.dtype != np.int16:
                raise DataError(
                    f"the model takes {tensor.dtype}, in an unknown scale. Save such arrays in an .npz."
                )
            front_end = replace(front_end, gain=np.iinfo(np.int16).max)
        file, faults = ScratchFile(self.origin), dict[int, str]()
        starts, digests, silent = list[Array](), np.zeros(len(self.paths), np.int64), 0
        for at, decibels in enumerate(tracked(self._thresholds(used), "decoding sounds", len(self.paths))):
            try:
                recording = Recording.read(self.paths[at], front_end.rate, front_end.length)
                starts.append(recording.sounding(decibels) if decibels else recording.starts())
            except BadSoundError as error:
                faults[at] = str(error)
                continue
            file.extend(recording.window(start).tobytes() for start in starts[-1].tolist())
            digests[at], silent = recording.digest, silent + len(recording.starts()) - len(starts[-1])
        skipped = [*self.skipped, *self.leave_out(faults)]
        kept = self.kept = np.repeat(self.kept, list(map(len, starts)))
        stored = FileRows(file, 0, FLOAT32, (len(kept), front_end.length), self.origin)
        seconds, windows = np.concatenate(starts) / front_end.rate, np.bincount(kept)
        description = count(len(starts), "sound")
        if len(kept) > len(starts):
            description += f", in {len(kept):,} windows"
        groups = self.labelled.groups if self.labelled else None
        left_out = (
            f"Left out {count(silent, 'window')} of silence, or of a sound's edge. `silence_db=0` keeps all."
        )
        steps = [f"mono at {front_end.rate:,} Hz", f"{front_end.length / front_end.rate:g} s"]
        return Inputs(
            [SampleView(stored, self.origin, tensor.dtype, shape, transform=front_end)],
            used,
            lambda row: self.paths[kept[row]] + f"#t={seconds[row]:.3f}" * bool(windows[kept[row]] > 1),
            description,
            [left_out] if silent else [],
            skipped,
            # By their content, so that a file's copies are held out with it, and added files move none.
            groups=(digests if groups is None else groups)[kept],
            steps=[*steps, f"front end {used.front_end}"] if used.front_end else steps,
        )

    def _thresholds(self, used: SoundPreprocessing) -> Sequence[float]:
        """Returns how many decibels below its loudest window each file's silence begins. With 0 it has none."""
        if self.labelled is None or not (labels := self.labelled.labels).classes or labels.values is not None:
            return [0] * len(self.paths)
        decibels = _SILENCE_DB if used.silence_db is None else used.silence_db
        by_class = [0 if _QUIET_CLASS.search(folded(name)) else decibels for name in labels.classes]
        return [by_class[code] for code in labels.codes().tolist()]


def fitted_front_end(asked: SoundPreprocessing, sample: Shape) -> tuple[FrontEnd, Shape, SoundPreprocessing]:
    """Returns the front end for a model's samples, their shape, and the settings to record."""
    asked = replace(asked, others={})
    if asked.front_end:
        name, features = front_ends.parse(asked.front_end)
        rate, duration = asked.sample_rate or PRESETS[name].rate, asked.duration or PRESETS[name].duration
        features, length, shape = features.fitted(sample, rate, round(duration * rate) if duration else None)
        used = replace(asked, front_end=features.described(name), sample_rate=rate)
        return FrontEnd(rate, length, features), shape, used
    if len(axes := [size for size in sample if size != 1]) != 1:
        raise OptionError(
            f"the model takes samples of shape {shown(sample)}, which are no waveform of one channel, and does not "
            f"say how they are made from sound. Give the `front_end` that it was trained with: {CHOICES}."
        )
    if not asked.sample_rate:
        raise OptionError(
            "the model does not say at what rate it takes sound. If it takes a waveform, give that, as in "
            f"`sample_rate=16000`. If it takes features, give the `front_end` that it was trained with: {CHOICES}."
        )
    wanted = round(asked.duration * asked.sample_rate) if asked.duration else None
    if (length := axes[0]) == UNKNOWN:
        if wanted is None:
            raise OptionError(OPEN_LENGTH)
        length = wanted
    elif wanted not in (None, length):
        raise OptionError(
            f"the model takes sounds of {length / asked.sample_rate:g} s. Leave out `duration`."
        )
    return FrontEnd(asked.sample_rate, length), tuple(1 if size == 1 else length for size in sample), asked
