"""What a worker process is asked to do, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from .network import Array

# Trains on the job's batch, waits for the update to finish, and returns the loss from before it.
Step: TypeAlias = Callable[[], float]


class Job(NamedTuple):
    model: str  # The .tflite file.
    scratch: str  # A folder with the model's description and the batch.
    last: int | None  # Only so many of the file's last operators train.
    threads: int
    seconds: float

    @property
    def folder(self) -> Path:
        return Path(self.scratch)

    def save_batch(self, x: Array, one_hot: Array) -> None:
        np.save(self.folder / "x.npy", x)
        np.save(self.folder / "y.npy", one_hot)

    def load_batch(self) -> tuple[Array, Array]:
        """The inputs and their one-hot labels."""
        return np.load(self.folder / "x.npy"), np.load(self.folder / "y.npy")


class Measurement(NamedTuple):
    losses: list[float]  # Of the first steps, which are not among the timed ones.
    step_ms: float  # The median.
    timed_steps: int
    peak_mib: float  # Resident, for the whole process.
    first_step_s: float  # From the start of the process to the end of the first step.
