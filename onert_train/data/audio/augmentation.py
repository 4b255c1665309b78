"""Changes waveforms at random, each decided by the seed, the epoch and the sample alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.ir import FLOAT32, Array

KINDS = ("shift", "noise")

_SHIFT = 0.1  # Of the sound's own length, the most that may leave the window.
_SPARED = 0.5  # The share of samples that each kind leaves alone, since applications also feed clean clips.
_SIGNAL_TO_NOISE = (15, 45)  # In decibels.


def augment(kinds: Sequence[str], waveform: Array, random: np.random.Generator) -> None:
    """Changes a stored waveform in place."""
    size, used = len(waveform), len(np.trim_zeros(waveform, "b")) or len(waveform)
    loudness = waveform[:used].std()
    if "shift" in kinds and random.random() > _SPARED:
        # A short clip goes anywhere in its window, as it would in a stream.
        lost = int(_SHIFT * used)
        offset = int(random.integers(-lost, size - used + lost + 1))
        waveform[:] = np.pad(waveform, (max(offset, 0), max(-offset, 0)))[max(-offset, 0) :][:size]
    if "noise" in kinds and random.random() > _SPARED:
        level = loudness * 10 ** (-random.uniform(*_SIGNAL_TO_NOISE) / 20)
        waveform += random.standard_normal(size, FLOAT32) * np.float32(level)
