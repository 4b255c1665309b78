"""Decodes sound files of any length, a piece at a time, into windows of one channel at a model's rate."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np

from onert_train.data.rows import SMALL_BYTES
from onert_train.files.scratch import ScratchFile
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.types import ceil_div

_READ = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".caf")
_UNREAD = (
    ".m4a",
    ".aac",
    ".wma",
    ".amr",
    ".3gp",
    ".weba",
)  # They are samples too, which must not go missing.
_BLOCK = 1 << 16
_LOWEST_RATE = 100
_LOUDEST = 16  # Floats may overshoot 1, but not as integers that were saved unscaled do.
_SILENT = 1e-9  # The power of one step of 16 bits.
_PART = 0.5  # A window with less of its neighbour's power holds only the edge of that one's sound.


class BadSoundError(Exception):
    """Says what is wrong with one file."""


def is_sound(name: str) -> bool:
    return name.lower().endswith((*_READ, *_UNREAD))


class Recording(NamedTuple):
    """A decoded file, in windows that overlap by half or more."""

    file: ScratchFile
    length: int  # Of a window.
    digest: int

    @staticmethod
    def read(path: str, rate: int, length: int) -> Recording:
        file, digest = ScratchFile(path, in_memory=SMALL_BYTES), 0
        for block in _blocks(path, rate):
            file.write(content := block.tobytes())
            digest = crc32(content, digest)
        if not file.nbytes:
            raise BadSoundError("it holds no sound")
        return Recording(file, length, digest)

    @property
    def size(self) -> int:
        return self.file.nbytes // FLOAT32.itemsize

    def starts(self) -> Array:
        spare = max(self.size - self.length, 0)
        # A clip that is only a little too long would give the same window twice.
        count = 1 + ceil_div(spare, ceil_div(self.length, 2)) if 10 * spare > self.length else 1
        return np.linspace(0, spare, count).astype(np.int64)

    def window(self, start: int) -> Array:
        """Returns the window that begins at this sample, with zeros after the file's end."""
        x = np.frombuffer(self.file.read(start * FLOAT32.itemsize, self.length * FLOAT32.itemsize), FLOAT32)
        return np.pad(x, (0, self.length - len(x)))

    def sounding(self, decibels: float) -> Array:
        """Returns the starts of the windows that hold the sound: those within `decibels` of the loudest."""
        starts = self.starts()
        powers = np.array([self.window(start)[: self.size].var() for start in starts.tolist()])
        if powers.max() < _SILENT:
            raise BadSoundError("it is silent. If that is its class, name the class silence or background")
        around = np.pad(powers, 1)
        is_whole = powers >= _PART * np.maximum(around[:-2], around[2:])
        return np.asarray(starts[is_whole & (powers >= powers.max() * 10 ** (-decibels / 10))])


def _blocks(path: str, rate: int) -> Iterator[Array]:
    try:
        import soundfile
        import soxr
    except ImportError:
        raise UnsupportedError(
            "reading sound needs soundfile and soxr: pip install 'onert-train[audio]'"
        ) from None
    try:
        # Given a name, soundfile could not open one that is not UTF-8.
        with Path(path).open("rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as file:
            if file.samplerate < _LOWEST_RATE:
                raise BadSoundError(f"its rate of {file.samplerate} Hz is no sound's")
            resampler = None if file.samplerate == rate else soxr.ResampleStream(file.samplerate, rate, 1)
            while True:
                block = file.read(ceil_div(_BLOCK, file.channels), "float32", always_2d=True)
                if not (peak := abs(block).max(initial=0)) <= _LOUDEST:
                    raise BadSoundError(f"its samples reach {peak:g}. Save them from -1 to 1")
                mono = block.mean(axis=1)
                yield resampler.resample_chunk(mono, last=not len(mono)) if resampler else mono
                if not len(mono):
                    return
    except OSError as error:
        raise BadSoundError(error.strerror) from None
    except soundfile.LibsndfileError as error:
        cause = "its format cannot be read" if path.lower().endswith(_UNREAD) else error.error_string
        raise BadSoundError(f"{cause.rstrip('.')}. Save it as WAV, FLAC or OGG") from None
