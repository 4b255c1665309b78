"""All that a trainer changes: weights, optimizer state and counters."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onert_train.backends.memory import aligned_zeros
from onert_train.formats.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from onert_train.ir import Array, TensorType
from onert_train.ir.errors import FileError
from onert_train.optimizers.base import RATE, STEP, Optimizer, number, slot_variable


def _own_copy(array: Array) -> Array:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


class State:
    """Kernels hold the addresses of these arrays, so they are written in place and never replaced."""

    def __init__(self, weights: Mapping[str, Array], optimizer: Optimizer) -> None:
        self.steps = 0
        self.epochs = 0
        self.weights = {name: _own_copy(data) for name, data in weights.items()}
        self._optimizer = optimizer
        self._slots = {
            name: {
                slot: _own_copy(np.asarray(start, data.dtype)) for slot, start in optimizer.init(data).items()
            }
            for name, data in weights.items()
        }
        dtype = next(iter(weights.values())).dtype
        self.variables = {
            **self.weights,
            **{
                slot_variable(slot, name): array
                for name in weights
                for slot, array in self._slots[name].items()
            },
            RATE: aligned_zeros((), dtype),
            STEP: aligned_zeros((), dtype),
        }

    @property
    def slot_types(self) -> dict[str, dict[str, TensorType]]:
        return {
            name: {slot: TensorType.of(array) for slot, array in slots.items()}
            for name, slots in self._slots.items()
        }

    def prepare_update(self) -> None:
        self.variables[RATE][...] = number("learning_rate", self._optimizer.learning_rate)
        self.variables[STEP][...] = self.steps + 1

    def _tensors(self) -> dict[str, Array]:
        tensors = {f"weights/{name}": array for name, array in self.weights.items()}
        for name, slots in self._slots.items():
            tensors.update({f"optimizer/{slot}/{name}": array for slot, array in slots.items()})
        return tensors

    def save(self, path: Path) -> None:
        write_checkpoint(
            Checkpoint(self._tensors(), type(self._optimizer).__name__, self.steps, self.epochs), path
        )

    def load(self, path: Path) -> None:
        """Changes nothing unless the whole checkpoint fits."""
        checkpoint, tensors = read_checkpoint(path), self._tensors()
        if problem := self._mismatch(checkpoint, tensors):
            raise FileError(
                f"{path} does not fit this trainer: {problem}. Make the trainer with the model, optimizer and "
                "`trainable` of the run that saved it"
            )
        for key, array in tensors.items():
            array[...] = checkpoint.tensors[key]
        self.steps, self.epochs = checkpoint.steps, checkpoint.epochs

    def _mismatch(self, checkpoint: Checkpoint, tensors: Mapping[str, Array]) -> str | None:
        optimizer = type(self._optimizer).__name__
        if checkpoint.optimizer != optimizer:
            return f"it was saved with {checkpoint.optimizer!r}, and the trainer uses {optimizer!r}"
        for key, array in tensors.items():
            if key not in checkpoint.tensors:
                return f"it lacks {key!r}"
            if (saved := TensorType.of(checkpoint.tensors[key])) != TensorType.of(array):
                return f"its {key!r} is {saved}, and the trainer's is {TensorType.of(array)}"
        extra = [key for key in checkpoint.tensors if key not in tensors]
        return f"it holds {extra[0]!r}, which the trainer does not train" if extra else None
