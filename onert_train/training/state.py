"""All that a trainer changes: weights, optimizer state and counters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.backends.memory import Variables, aligned_zeros, give_back_pages
from onert_train.compiler.updates import PENDING, RATE, STEP, Update, pending_variable, state_variable
from onert_train.formats.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from onert_train.formats.files import spilled
from onert_train.ir import FLOAT32, Array, TensorType
from onert_train.ir.errors import FileError, NonFiniteError
from onert_train.optimizers.base import Optimizer


class Best(NamedTuple):
    """The best epoch of a run with early stopping."""

    monitor: str
    value: float
    epoch: int
    weights: Mapping[str, Array]


class State:
    """Kernels hold the addresses of these arrays, so they are written in place and never replaced."""

    def __init__(
        self,
        weights: Mapping[str, Array],
        optimizer: Optimizer,
        statistics: Mapping[str, Array],
        scales: Mapping[str, Array],
        rate_factors: Mapping[str, float],
        has_budget: bool,
    ) -> None:
        self._has_budget = has_budget
        self.best: Best | None = None
        self._starts: list[tuple[Array, Array]] = []
        self.steps = 0  # Batches.
        self.epochs = 0
        self.updates = 0
        self.pending = 0  # The batches whose gradients wait for the next update.
        self.weights = {name: self._reserve(data) for name, data in weights.items()}
        self._statistics = {name: self._reserve(data) for name, data in statistics.items()}
        self.scales = {name: self._reserve(data) for name, data in scales.items()}  # And zero points.
        self._optimizer, self._accumulate = optimizer, optimizer.accumulate
        starts = {key: np.asarray(start) for key, start in optimizer.init_all(weights).items()}
        self._state = {key: self._reserve(start) for key, start in starts.items()}
        # Such as the best loss so far, which starts infinite.
        self._unbounded = {f"optimizer/{key}" for key, array in starts.items() if np.isinf(array).any()}
        accumulates = self._accumulate > 1
        self._sums = {
            name: aligned_zeros(data.shape, data.dtype) for name, data in weights.items() if accumulates
        }
        self.variables = Variables(
            {
                **self.weights,
                **self._statistics,
                **self.scales,
                **{state_variable(key): array for key, array in self._state.items()},
                **{pending_variable(name): array for name, array in self._sums.items()},
                **{name: aligned_zeros((), FLOAT32) for name in (RATE, STEP, PENDING)},
            }
        )
        types = {key: TensorType.of(array) for key, array in self._state.items()}
        weight_types = {name: TensorType.of(data) for name, data in weights.items()}
        self.full_update = Update(optimizer, weight_types, types, accumulates, rate_factors=rate_factors)
        self._only_accumulate = replace(self.full_update, applies=False)

    def _reserve(self, start: Array) -> Array:
        """Addresses only: no page is resident until it is written."""
        array = aligned_zeros(start.shape, start.dtype)
        self._starts.append((array, start))
        return array

    def fill(self) -> None:
        """Gives the arrays their starting values, once it is known that a plan fits."""
        for array, start in self._starts:
            array[...] = start
        give_back_pages(start for _, start in self._starts)
        self._starts = []

    @property
    def _update_is_due(self) -> bool:
        return self.pending + 1 >= self._accumulate

    def begin_step(self) -> Update:
        """Sets the variables that the next step reads, and says which update it makes."""
        host = self.variables.host
        if self._update_is_due:
            host[RATE][...] = self._optimizer._rate(self.updates)
        host[STEP][...] = self.updates + 1
        host[PENDING][...] = self.pending
        self.variables.host_changed((RATE, STEP, PENDING))
        return self.full_update if self._update_is_due else self._only_accumulate

    def end_step(self) -> None:
        self.steps += 1
        if self._update_is_due:
            self.updates, self.pending = self.updates + 1, 0
        else:
            self.pending += 1

    def current_weights(self) -> Mapping[str, Array]:
        self.variables.update_host(self.weights)
        return self.weights

    def constants(self) -> Mapping[str, Array]:
        """All that training changes in the model's file."""
        self.variables.update_host(self._statistics)
        return {**self.current_weights(), **self._statistics}

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Statistics and scales may be among them."""
        for name, array in weights.items():
            self.variables.host[name][...] = array
            give_back_pages([array])
        self.variables.host_changed(weights)

    def keep_as_best(self, monitor: str, value: float) -> None:
        present = {**self.constants(), **self.scales}
        self.best = None  # The old copy goes first.
        copies = spilled(present) if self._has_budget else {name: x.copy() for name, x in present.items()}
        self.best = Best(monitor, value, self.epochs, copies)

    def restore_best(self) -> None:
        if self.best is not None:
            self.set_weights(self.best.weights)
        self.best = None

    def _tensors(self, pending: int) -> dict[str, Array]:
        """By their names in a checkpoint. With no batch pending, the sums mean nothing."""
        self.variables.update_host(self.variables.host)
        groups = {
            "weights": {**self.constants(), **self.scales},
            "optimizer": self._state,
            "pending": self._sums if pending else {},
        }
        return {f"{group}/{key}": array for group, arrays in groups.items() for key, array in arrays.items()}

    def _is_sound(self, key: str, array: Array) -> bool:
        return bool((~np.isnan(array) if key in self._unbounded else np.isfinite(array)).all())

    def require_finite(self, action: str) -> None:
        """Gradients are checked at each step, but an update can still overflow or divide by zero."""
        for key, array in self._tensors(self.pending).items():
            if not self._is_sound(key, array):
                raise NonFiniteError(
                    f"nothing was {action}: an update made {key!r} infinite or NaN. Load the last checkpoint, "
                    "and lower the learning rate or mend the optimizer"
                )

    def save(self, path: Path) -> None:
        self.require_finite("saved")
        tensors, optimizer = self._tensors(self.pending), self._optimizer._identity(self.weights)
        write_checkpoint(
            Checkpoint(tensors, optimizer, self.steps, self.epochs, self.updates, self.pending), path
        )

    def load(self, path: Path, weights_only: bool) -> None:
        """Changes nothing unless the whole checkpoint fits."""
        checkpoint = read_checkpoint(path)
        ours, saved = (
            {key: array for key, array in tensors.items() if key.startswith("weights/") or not weights_only}
            for tensors in (self._tensors(checkpoint.pending), checkpoint.tensors)
        )
        if problem := (not weights_only and self._other_optimizer(checkpoint)) or self._mismatch(saved, ours):
            raise FileError(
                f"{path} does not fit this trainer: {problem}. Make the trainer with the model, optimizer and "
                "`trainable` of the run that saved it; with weights_only=True the optimizer may differ"
            )
        if weights_only:
            # State may hold a copy of the weights, which would drag them back.
            fresh = self._optimizer.init_all({name: saved[f"weights/{name}"] for name in self.weights})
            for key, array in self._state.items():
                array[...] = fresh[key]
            self.updates = self.pending = 0
        else:
            self.steps, self.epochs = checkpoint.steps, checkpoint.epochs
            self.updates, self.pending = checkpoint.updates, checkpoint.pending
        self.best = None
        for key, array in ours.items():
            array[...] = saved[key]
            give_back_pages([saved[key]])
        self.variables.host_changed(self.variables.host)

    def _other_optimizer(self, checkpoint: Checkpoint) -> str | None:
        if checkpoint.optimizer != (ours := self._optimizer._identity(self.weights)):
            return f"it was saved with {checkpoint.optimizer!r}, and the trainer uses {ours!r}"
        if checkpoint.pending and not self._sums:
            return "it holds gradients that wait for an update, and the optimizer has no `accumulate`"
        return None

    def _mismatch(self, saved: Mapping[str, Array], ours: Mapping[str, Array]) -> str | None:
        for key, array in ours.items():
            if key not in saved:
                return f"it lacks {key!r}"
            if (theirs := TensorType.of(saved[key])) != TensorType.of(array):
                return f"its {key!r} is {theirs}, and the trainer's is {TensorType.of(array)}"
            if not self._is_sound(key, saved[key]):
                return f"its {key!r} is infinite or NaN"
            give_back_pages([saved[key]])
        extra = [key for key in saved if key not in ours]
        return f"it holds {extra[0]!r}, which the trainer does not train" if extra else None
