"""All that a trainer changes: weights, optimizer state and counters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onert_train.backends.memory import Variables, aligned_zeros
from onert_train.compiler.memory.allowance import Allowance
from onert_train.compiler.training.updates import (
    PENDING,
    RATE,
    STEP,
    Update,
    pending_variable,
    state_variable,
)
from onert_train.files.pages import evict_pages, pieces_of
from onert_train.formats.state.checkpoint import Best, Checkpoint, Progress, Provenance
from onert_train.ir import FLOAT32, Array, TensorType
from onert_train.ir.errors import FileError, NonFiniteError, OptionError
from onert_train.ir.quantization import with_grouped_ranges
from onert_train.optimizers.base import Optimizer
from onert_train.training.spec import TrainingSpec


class Misfit(FileError):
    """Arrays from elsewhere do not fit. The message completes "... does not fit this trainer:"."""


class TrainState:
    """Weights, optimizer state and counters. Kernels hold the arrays' addresses, so they are written in place."""

    def __init__(
        self,
        spec: TrainingSpec,
        optimizer: Optimizer,
        rate_factors: Mapping[str, float],
        allowance: Allowance,
        skips: bool,
    ) -> None:
        """Reserves the arrays, which `fill` writes. With `skips`, a step with a NaN changes none of them."""
        weights, statistics, scales = spec.initial_weights, spec.initial_statistics, spec.initial_scales
        self._allowance = allowance
        self.progress: Progress | None = None
        self.provenance = Provenance()
        self.best: Best | None = None
        self.best_weights: Mapping[str, Array] = {}
        self.steps = 0  # Batches.
        self.epochs = 0
        self.updates = 0
        self.pending = 0  # The batches whose gradients wait for the next update.
        self.weights = {name: _like(data) for name, data in weights.items()}
        self._statistics = {name: _like(data) for name, data in statistics.items()}
        self.scales = {name: _like(data) for name, data in scales.items()}  # And zero points.
        self._optimizer, self._accumulate = optimizer, optimizer.accumulate
        starts = {key: np.asarray(start) for key, start in optimizer.init_all(weights).items()}
        self._state = {key: _like(start) for key, start in starts.items()}
        # Such as the best loss so far, which starts infinite.
        self._unbounded = {f"optimizer/{key}" for key, array in starts.items() if np.isinf(array).any()}
        accumulates = self._accumulate > 1
        self._sums = {name: _like(data) for name, data in weights.items() if accumulates}
        self._starts = {
            **weights,
            **statistics,
            **scales,
            **{state_variable(key): x for key, x in starts.items()},
        }
        self.variables = Variables(
            {
                **self.weights,
                **self._statistics,
                **self.scales,
                **{state_variable(key): array for key, array in self._state.items()},
                **{pending_variable(name): array for name, array in self._sums.items()},
                **{name: aligned_zeros((), FLOAT32) for name in (RATE, STEP, PENDING)},
            },
            pageable=[*weights, *map(state_variable, self._state), *map(pending_variable, self._sums)],
        )
        types = {key: TensorType.of(array) for key, array in self._state.items()}
        weight_types = {name: TensorType.of(data) for name, data in weights.items()}
        self.full_update = Update(
            optimizer, weight_types, types, accumulates, is_all_or_nothing=skips, rate_factors=rate_factors
        )
        self._only_accumulate = replace(self.full_update, applies=False)

    def fill(self, paged: bool = False) -> None:
        """Gives the arrays their starting values, once it is known that a plan fits."""
        if paged:
            self.variables.start_paged()
        self.set_weights(self._starts)
        self._starts = {}

    @property
    def _update_is_due(self) -> bool:
        return self.pending + 1 >= self._accumulate

    def begin_step(self) -> Update:
        """Sets the variables that the next step reads, and says which update it makes."""
        host = self.variables.host
        if self._update_is_due:
            host[RATE][...] = self._optimizer.rate_after(self.updates)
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
        return {name: self.variables.current(name) for name in self.weights}

    def constants(self) -> Mapping[str, Array]:
        """Returns the weights and running statistics: all that training changes in the model's file."""
        return {name: self.variables.current(name) for name in (*self.weights, *self._statistics)}

    def skip_step(self) -> None:
        self.steps += 1

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Writes variables by name: weights, statistics, scales or optimizer state."""
        for name, array in weights.items():
            self.variables.assign(name, np.asarray(array))

    def keep_as_best(self, best: Best) -> None:
        self.best_weights, self.best = self._copies(self._restorable()), best

    def restore_best(self) -> None:
        self.set_weights(self.best_weights)
        self.forget_best()

    def forget_best(self) -> None:
        self.best, self.best_weights = None, {}

    def optimizer_state(self) -> Mapping[str, Array]:
        return {key: self.variables.current(state_variable(key)) for key in self._state}

    def _restorable(self) -> dict[str, Array]:
        return {**self.constants(), **self.scales}

    def _copies(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        copies = self._allowance.copies(arrays)
        evict_pages(arrays.values())
        return copies

    def _saved_variables(self, pending: int) -> dict[str, str]:
        """Maps the names in a checkpoint to variables. Accumulated gradients count only if some are pending."""
        return {
            **{f"weights/{name}": name for name in (*self.weights, *self._statistics, *self.scales)},
            **{f"optimizer/{key}": state_variable(key) for key in self._state},
            **{f"pending/{name}": pending_variable(name) for name in self._sums if pending},
        }

    def _tensors(self, pending: int, best: Mapping[str, Array] = {}) -> dict[str, Array]:
        own = {key: self.variables.current(name) for key, name in self._saved_variables(pending).items()}
        return {**own, **{f"best/{name}": array for name, array in best.items()}}

    def _is_sound(self, key: str, array: Array) -> bool:
        ends = np.array([(x.min(), x.max()) for x in pieces_of(array)])  # A NaN reaches both.
        return bool((~np.isnan(ends) if key in self._unbounded else np.isfinite(ends)).all())

    def require_finite(self, failure: str) -> None:
        """Raises an error if an update overflowed or divided by zero. Steps check only the gradients."""
        for key, array in self._tensors(self.pending).items():
            if not self._is_sound(key, array):
                raise NonFiniteError(
                    f"{failure}: an update made {key!r} infinite or NaN. Load the last checkpoint, "
                    "and lower the learning rate or mend the optimizer"
                )

    def checkpoint(self, model: Mapping[str, str]) -> Checkpoint:
        """Returns a checkpoint that shares the state's arrays, so it must be written before the next step."""
        self.require_finite("nothing was saved")
        tensors, optimizer = (
            self._tensors(self.pending, self.best_weights),
            self._optimizer.state_identity(self.weights),
        )
        counts = self.steps, self.epochs, self.updates, self.pending
        return Checkpoint(tensors, optimizer, *counts, model, self.progress, self.best, self.provenance)

    def restore(self, checkpoint: Checkpoint, weights_only: bool) -> None:
        """Loads a checkpoint, or raises `Misfit` and changes nothing."""
        checkpoint = replace(checkpoint, tensors=with_grouped_ranges(checkpoint.tensors, self.scales))
        best = self._restorable() if checkpoint.best else {}
        ours, saved = (
            {key: array for key, array in tensors.items() if key.startswith("weights/") or not weights_only}
            for tensors in (self._tensors(checkpoint.pending, best), checkpoint.tensors)
        )
        if problem := (not weights_only and self._other_optimizer(checkpoint)) or self._mismatch(saved, ours):
            raise Misfit(problem)
        if weights_only:
            self.adopt({key.removeprefix("weights/"): array for key, array in saved.items()}, None, 0)
            self.provenance = replace(checkpoint.provenance, classes=())
            return
        self.best_weights = self._copies({name: saved[f"best/{name}"] for name in best})
        self.set_weights(
            {name: saved[key] for key, name in self._saved_variables(checkpoint.pending).items()}
        )
        self.steps, self.epochs = checkpoint.steps, checkpoint.epochs
        self.updates, self.pending = checkpoint.updates, checkpoint.pending
        self.progress, self.best = checkpoint.progress, checkpoint.best
        self.provenance = checkpoint.provenance

    def adopt(
        self, weights: Mapping[str, Array], optimizer: Mapping[str, Array] | None, updates: int
    ) -> None:
        """Takes some weights, and the optimizer's state or else a fresh one. `Misfit` leaves all as it was."""
        ours = self._restorable()
        problem = self._mismatch(weights, {name: array for name, array in ours.items() if name in weights})
        if problem := problem or (None if optimizer is None else self._mismatch(optimizer, self._state)):
            raise Misfit(problem)
        self.set_weights(weights)
        # State may hold a copy of the weights, which would drag them back.
        state = self._optimizer.init_all(self.current_weights()) if optimizer is None else optimizer
        self.set_weights({state_variable(key): np.asarray(array) for key, array in state.items()})
        self.updates, self.pending, self.progress = updates, 0, None
        self.forget_best()

    def conformed(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """Checks a user's values for some weights and statistics, and casts them to the state's types."""
        if not isinstance(given, Mapping):
            raise OptionError(
                f"weights must be a mapping of names to arrays, but is a {type(given).__name__}"
            )
        ours = {**self.weights, **self._statistics}
        for name in given:
            if name not in ours:
                known = ", ".join(map(repr, list(ours)[:3])) + (", ..." if len(ours) > 3 else "")
                raise OptionError(
                    f"the trainer does not train a weight {name!r}; it trains {known}. "
                    "Check the model, `trainable` and `batch_norm`"
                )
        return {name: _conformed(name, value, ours[name]) for name, value in given.items()}

    def _other_optimizer(self, checkpoint: Checkpoint) -> str | None:
        if checkpoint.optimizer != (ours := self._optimizer.state_identity(self.weights)):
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
        extra = [key for key in saved if key not in ours]
        return f"it holds {extra[0]!r}, which the trainer does not train" if extra else None


def _like(start: Array) -> Array:
    """Allocates an array for `fill` to write. No page is resident until then."""
    return aligned_zeros(start.shape, start.dtype)


def _conformed(name: str, value: Any, ours: Array) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionError(f"the value for {name!r} is not an array ({error}). Give a NumPy array") from None
    # Integers might be quantized values, whose scale is not known here.
    if array.dtype.kind != "f":
        raise OptionError(f"the value for {name!r} holds {array.dtype}. Give real values, as floats")
    if array.shape != ours.shape:
        raise OptionError(
            f"the value for {name!r} has the shape {list(array.shape)}, and the trainer's has "
            f"{list(ours.shape)}. Use the same model, and the layout of `trainer.weights`"
        )
    with np.errstate(over="ignore"):
        array = array.astype(ours.dtype, copy=False)
    if not np.isfinite(array).all():
        raise OptionError(
            f"the value for {name!r} is infinite or NaN in {ours.dtype}. If training made it, lower the learning rate"
        )
    return array
