"""Turns waveforms into what a model takes: the samples themselves, or log-mel bands or MFCCs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from onert_train.data.preprocessing import number, text, whole
from onert_train.ir import FLOAT32, Array, Shape
from onert_train.ir.errors import OptionError
from onert_train.ir.types import UNKNOWN, fits, shown

_MOST_SAMPLES = 1 << 14  # In a frame.
_TINY = 1e-30


@dataclass(frozen=True)
class FrontEnd:
    """Hands on waveforms of `length` samples, from -1 to 1, times `gain`."""

    rate: int
    length: int
    features: Features | None = None
    gain: int = 1

    def __call__(self, waveforms: Array) -> Array:
        if self.features:
            return np.array([self.features(each, self.rate) for each in waveforms], FLOAT32)
        return waveforms if self.gain == 1 else np.rint(waveforms.clip(-1, 1) * self.gain)


def _setting(default: Any, parse: Callable[[str], Any]) -> Any:
    return field(default=default, metadata={"parse": parse})


def _count(least: int, word: str) -> int:
    return whole(least, _MOST_SAMPLES, int(word))


def _amount(word: str) -> float:
    if (value := number(float(word))) < 0:
        raise ValueError
    return value


def _one_of(*choices: str) -> Callable[[str], str]:
    return partial(text, choices=choices)


@dataclass(frozen=True)
class Features:
    """The logarithm of a mel spectrogram with a periodic Hann window, or its cosine transform."""

    frame: int = _setting(400, partial(_count, 2))
    hop: int = _setting(160, partial(_count, 1))
    fft: int = _setting(0, partial(_count, 0))  # With 0, the next power of two.
    pad: str = _setting("none", _one_of("none", "zeros", "reflect"))  # Any padding centres the frames.
    power: float = _setting(1.0, _amount)
    bands: int = _setting(0, partial(_count, 0))  # With 0, as many as the model takes.
    low: float = _setting(125.0, _amount)
    high: float = _setting(7500.0, _amount)  # With 0, half the rate.
    filters: str = _setting("tf", _one_of("tf", "htk", "slaney"))
    log: str = _setting("ln", _one_of("ln", "db"))  # ln(x + floor), or 10 log10(max(x, floor)).
    floor: float = _setting(0.001, _amount)
    top_db: float = _setting(0.0, _amount)
    mfcc: int = _setting(0, partial(_count, 0))
    normalize: str = _setting("none", _one_of("none", "max", "peak"))
    first: str = _setting("time", _one_of("time", "bands"))  # The order of the axes.

    def __call__(self, waveform: Array, rate: int) -> Array:
        x, size = waveform.astype(np.float64), self.fft_size
        if self.normalize != "none" and (top := (x if self.normalize == "max" else abs(x)).max()) > 0:
            x /= top
        window = np.hanning(self.frame + 1)[:-1]
        if self.pad != "none":
            x = np.pad(x, size // 2) if self.pad == "zeros" else np.pad(x, size // 2, "reflect")
            window = np.pad(window, ((size - self.frame) // 2, (size - self.frame + 1) // 2))
        frames = np.lib.stride_tricks.sliding_window_view(x, len(window))[:: self.hop]
        if rate not in self._banks:
            self._banks[rate] = self._bank(rate)
        y: Array = abs(np.fft.rfft(frames * window, size)) ** self.power @ self._banks[rate]
        floor = max(self.floor, _TINY)
        y = np.log(y + floor) if self.log == "ln" else 10 * np.log10(np.maximum(y, floor))
        if self.top_db:
            y = np.maximum(y, y.max() - self.top_db)
        if self.mfcc:
            y = y @ self._cosines
        return y if self.first == "time" else y.T

    @property
    def fft_size(self) -> int:
        return self.fft or 1 << (self.frame - 1).bit_length()

    @cached_property
    def _banks(self) -> dict[int, Array]:
        return {}

    def _bank(self, rate: int) -> Array:
        """Returns [bins, bands]. tf.signal's triangles are straight in mels, and the others' in hertz."""
        hertz, is_slaney = np.fft.rfftfreq(self.fft_size, 1 / rate)[:, None], self.filters == "slaney"
        ends = _mels(np.array([self.low, self.high or rate / 2]), is_slaney)
        edges = np.linspace(ends[0], ends[1], self.bands + 2)
        bins, edges = (
            (_mels(hertz, False), edges) if self.filters == "tf" else (hertz, _hertz(edges, is_slaney))
        )
        left, centre, right = edges[:-2], edges[1:-1], edges[2:]
        bank: Array = np.minimum((bins - left) / (centre - left), (right - bins) / (right - centre)).clip(0)
        return bank * 2 / (right - left) if is_slaney else bank

    @cached_property
    def _cosines(self) -> Array:
        cosines: Array = np.cos(
            np.pi / self.bands * np.outer(np.arange(self.bands) + 0.5, np.arange(self.mfcc))
        )
        if self.filters != "tf":  # The others' transform is orthonormal.
            cosines[:, 0] /= np.sqrt(2)
        return np.asarray(cosines * np.sqrt(2 / self.bands))

    def frames_in(self, length: int) -> int:
        return 1 + (length - self._overhang) // self.hop

    @property
    def _overhang(self) -> int:
        return self.frame if self.pad == "none" else self.fft_size % 2

    def fitted(self, sample: Shape, rate: int, length: int | None) -> tuple[Features, int, Shape]:
        """Completes the settings from a model's input. Returns them, a waveform's length, and a sample's shape."""
        if not self.low < (self.high or rate / 2) <= rate / 2 or self.fft_size < self.frame:
            raise OptionError(
                f"`front_end` needs low < high <= {rate / 2:g}, which is half of `sample_rate`, and fft >= frame. "
                "Change those settings, as in `front_end='log-mel:low=60,high=3800'`."
            )
        axes, width = [size for size in sample if size != 1], self.mfcc or self.bands
        if len(axes) == 1 and width and axes[0] != UNKNOWN and not axes[0] % width:  # Flattened.
            axes = [axes[0] // width, width][:: 1 if self.first == "time" else -1]
        if len(axes) == 2:
            is_time_first = self.first == "time"
            if width and width != axes[is_time_first] and width == axes[not is_time_first]:
                is_time_first = not is_time_first
            frames, taken = axes if is_time_first else axes[::-1]
            if length is None and frames == UNKNOWN:
                raise OptionError(OPEN_LENGTH)
            length = length or max((frames - 1) * self.hop + self._overhang, 1)
            own = replace(self, bands=self.bands or max(taken, 0), first="time" if is_time_first else "bands")
            made = (own.frames_in(length), own.mfcc or own.bands)
            if min(made) > 0 and own.bands >= own.mfcc and fits(made, (frames, taken)):
                sizes = iter(made if is_time_first else made[::-1])
                is_known = UNKNOWN not in sample and prod(sample) == prod(made)
                return (
                    own,
                    length,
                    sample if is_known else tuple(1 if x == 1 else next(sizes) for x in sample),
                )
        gives = f"{self.frames_in(length)} frames" if length else "frames"
        raise OptionError(
            f"`front_end` gives {gives} of {width or 'bands'}, but the model takes samples of shape {shown(sample)}. "
            "Give the front end that the model was trained with, with its bands, mfcc, hop and `duration`; "
            "for a model that takes a waveform, give none."
        )

    def described(self, name: str) -> str:
        """Returns the text that `parse` reads, with what differs from the named front end."""
        own, base = asdict(self), asdict(PRESETS[name].features)
        changed = ",".join(f"{key}={value}" for key, value in own.items() if value != base[key])
        return f"{name}:{changed}" if changed else name


def spectrogram(waveform: Array, rate: int) -> Array:
    """Returns an image for people to look at: decibels by mel band, with the high ones on top, and time."""
    hop = max(len(waveform) // 192, 1)
    features = replace(PRESETS["librosa"].features, frame=512, hop=hop, fft=1024, bands=128, top_db=70)
    return features(waveform, rate)[::-1]


def _mels(hertz: Array, is_slaney: bool) -> Array:
    """Converts by HTK's formula, or by Slaney's, which is linear up to 1 kHz."""
    if not is_slaney:
        return np.asarray(1127 * np.log1p(hertz / 700))
    return np.where(hertz < 1000, hertz * 0.015, 15 + 27 * np.log(hertz.clip(1000) / 1000) / np.log(6.4))


def _hertz(mels: Array, is_slaney: bool) -> Array:
    if not is_slaney:
        return np.asarray(700 * np.expm1(mels / 1127))
    return np.where(mels < 15, mels / 0.015, 1000 * 6.4 ** ((mels - 15) / 27))


@dataclass(frozen=True)
class Preset:
    features: Features
    rate: int
    about: str
    duration: float | None = None


PRESETS = {
    "mlperf-kws": Preset(
        Features(480, 320, bands=40, low=20.0, high=4000.0, floor=1e-6, mfcc=10, normalize="max"),
        16000,
        "MLPerf Tiny's 49x10 MFCCs",
        1.0,
    ),
    "log-mel": Preset(Features(), 16000, "tf.signal's, with YAMNet's settings"),
    "librosa": Preset(
        Features(2048, 512, 0, "zeros", 2.0, 0, 0.0, 0.0, "slaney", "db", 1e-10, 80.0, first="bands"),
        22050,
        "its melspectrogram in decibels",
    ),
}
CHOICES = ", ".join(f"{name} ({each.about})" for name, each in PRESETS.items())
OPEN_LENGTH = "the model leaves the length of its sounds open. Give one in seconds, as in `duration=1`."


def parse(given: str) -> tuple[str, Features]:
    """Reads a front end's name, which settings may follow, as in "log-mel:bands=40,hop=320"."""
    name, _, rest = given.lower().replace(" ", "").partition(":")
    if name not in PRESETS:
        raise OptionError(f"there is no front end {name!r:.40}. Give `front_end` one of {CHOICES}")
    parsers, settings = {each.name: each.metadata["parse"] for each in fields(Features)}, {}
    for pair in filter(None, rest.split(",")):
        key, _, word = pair.partition("=")
        try:
            settings[key] = parsers[key](word)
        except (KeyError, ValueError):
            usual = ",".join(f"{key}={value}" for key, value in asdict(PRESETS[name].features).items())
            raise OptionError(
                f"`front_end` cannot take {pair!r:.40}. The settings are {name}:{usual}"
            ) from None
    return name, replace(PRESETS[name].features, **settings)
