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
    model: str  # The .tflite or .onnx file.
    scratch: str  # A folder with the model's description and the batch.
    last: int | None  # Only so many of the file's last operators train.
    threads: int
    seconds: float
    batch: int = 0
    loss: str = "categorical_crossentropy"
    checked_steps: int = 3
    budget: int | None = None  # In bytes, for onert_train.
    checkpoints: bool = False  # PyTorch computes each block again for the backward pass.
    batch_norm: str = "stored"

    @property
    def folder(self) -> Path:
        return Path(self.scratch)

    @property
    def name(self) -> str:
        return Path(self.model).stem

    def save_arrays(self, *arrays: Array) -> None:
        for position, array in enumerate(arrays):
            np.save(self.folder / f"batch{position}.npy", array)

    def load_arrays(self) -> list[Array]:
        """Returns the inputs, then the labels."""
        return [np.load(path) for path in sorted(self.folder.glob("batch*.npy"))]


class Measurement(NamedTuple):
    losses: list[float]  # Of the first steps, which are not among the timed ones.
    step_ms: float  # The median.
    timed_steps: int
    peak_mib: float  # Resident, for the whole process.
    first_step_s: float  # From the start of the process to the end of the first step.
