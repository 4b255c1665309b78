"""All that a trainer changes: weights, optimizer state and counters."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onert_train.backends.memory import Variables, aligned_zeros
from onert_train.compiler.updates import Update
from onert_train.formats.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from onert_train.ir import FLOAT32, Array, TensorType
from onert_train.ir.errors import FileError, NonFiniteError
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
        host = {
            **self.weights,
            **{
                slot_variable(slot, name): array
                for name in weights
                for slot, array in self._slots[name].items()
            },
            RATE: aligned_zeros((), FLOAT32),
            STEP: aligned_zeros((), FLOAT32),
        }
        self.variables = Variables(host)
        slot_types = {
            name: {slot: TensorType.of(array) for slot, array in slots.items()}
            for name, slots in self._slots.items()
        }
        self.full_update = Update(optimizer, slot_types)  # The one that needs most memory.

    def begin_step(self) -> Update:
        """Sets the variables that the next step reads, and says which update it makes."""
        self.variables.host[RATE][...] = number(
            "learning_rate", getattr(self._optimizer, "learning_rate", None)
        )
        self.variables.host[STEP][...] = self.steps + 1
        self.variables.host_changed((RATE, STEP))
        return self.full_update

    def end_step(self) -> None:
        self.steps += 1

    def current_weights(self) -> Mapping[str, Array]:
        self.variables.update_host(self.weights)
        return self.weights

    def _tensors(self) -> dict[str, Array]:
        self.variables.update_host(self.variables.host)
        tensors = {f"weights/{name}": array for name, array in self.weights.items()}
        for name, slots in self._slots.items():
            tensors.update({f"optimizer/{slot}/{name}": array for slot, array in slots.items()})
        return tensors

    def require_finite(self, action: str) -> None:
        """Gradients are checked at each step, but an update can still overflow or divide by zero."""
        for key, array in self._tensors().items():
            if not np.isfinite(array).all():
                raise NonFiniteError(
                    f"nothing was {action}: an update made {key!r} infinite or NaN. Load the last checkpoint, "
                    "and lower the learning rate or mend the optimizer"
                )

    def save(self, path: Path) -> None:
        self.require_finite("saved")
        write_checkpoint(
            Checkpoint(self._tensors(), type(self._optimizer).__name__, self.steps, self.epochs), path
        )

    def load(self, path: Path, weights_only: bool) -> None:
        """Changes nothing unless the whole checkpoint fits."""
        checkpoint, optimizer = read_checkpoint(path), type(self._optimizer).__name__
        ours, saved = (
            {key: array for key, array in tensors.items() if key.startswith("weights/") or not weights_only}
            for tensors in (self._tensors(), checkpoint.tensors)
        )
        problem = _mismatch(saved, ours)
        if checkpoint.optimizer != optimizer and not weights_only:
            problem = f"it was saved with {checkpoint.optimizer!r}, and the trainer uses {optimizer!r}"
        if problem:
            raise FileError(
                f"{path} does not fit this trainer: {problem}. Make the trainer with the model, optimizer and "
                "`trainable` of the run that saved it; with weights_only=True the optimizer may differ"
            )
        for key, array in ours.items():
            array[...] = saved[key]
        self.variables.host_changed(self.variables.host)
        if not weights_only:
            self.steps, self.epochs = checkpoint.steps, checkpoint.epochs


def _mismatch(saved: Mapping[str, Array], ours: Mapping[str, Array]) -> str | None:
    for key, array in ours.items():
        if key not in saved:
            return f"it lacks {key!r}"
        if TensorType.of(saved[key]) != TensorType.of(array):
            return f"its {key!r} is {TensorType.of(saved[key])}, and the trainer's is {TensorType.of(array)}"
        if not np.isfinite(saved[key]).all():
            return f"its {key!r} is infinite or NaN"
    extra = [key for key in saved if key not in ours]
    return f"it holds {extra[0]!r}, which the trainer does not train" if extra else None
