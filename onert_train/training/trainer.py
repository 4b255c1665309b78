"""The trainer."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from threading import RLock
from time import perf_counter
from types import MappingProxyType
from typing import Any, Unpack

import numpy as np

from onert_train.compiler.budget import EARLY_UPDATES
from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.compiler.options import Options, RuntimeArguments, whole_number
from onert_train.compiler.summary import Plan
from onert_train.data.batching import Samples
from onert_train.executors.trainable import StepResult
from onert_train.ir import Array
from onert_train.ir.errors import DataError, NonFiniteError, OptionError
from onert_train.ir.model import Model
from onert_train.ir.types import UNKNOWN, Column
from onert_train.losses import Loss
from onert_train.ops.narrow import FORMATS
from onert_train.optimizers import Optimizer, as_optimizer
from onert_train.training.calibration import Calibration
from onert_train.training.loading import as_path
from onert_train.training.problem import Problem
from onert_train.training.progress import EpochProgress, Scores
from onert_train.training.selection import Trainable
from onert_train.training.state import State
from onert_train.training.steps import Batches, Steps
from onert_train.training.variants import Variants


class Trainer:
    """Trains its own copy of a model's weights. Threads that share a trainer take turns.

    `x` and `y` are arrays with the samples along axis 0, or lists of them for several inputs or outputs.
    """

    def __init__(
        self,
        model: Model,
        *,
        loss: str | Loss | Sequence[str | Loss],
        optimizer: Optimizer | Any,
        batch_size: int = 32,
        trainable: Trainable = "all",
        seed: int = 0,
        batch_norm: str = "stored",
        dropout: bool = True,
        saved_activations: str = "float32",
        **runtime: Unpack[RuntimeArguments],
    ) -> None:
        self._model, self._optimizer = model, as_optimizer(optimizer)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._seed = whole_number("seed", seed, 0)
        options = Options.parse(**runtime)
        if batch_norm not in ("stored", "update"):
            raise OptionError(f"batch_norm must be 'stored' or 'update', but is {batch_norm!r}")
        if not isinstance(saved_activations, str) or saved_activations not in ("float32", *FORMATS):
            raise OptionError(
                f"saved_activations must be 'float32', 'bfloat16' or 'float16', but is {saved_activations!r}"
            )
        problem = Problem(model, loss, trainable, options, updates_statistics=batch_norm == "update")
        self._losses = problem.objective.losses
        self._state = State(
            problem.initial_weights, self._optimizer, problem.initial_statistics, problem.initial_scales
        )
        factory, size = ExecutorFactory(options, self._state.variables), self._batch_size
        self._variants = Variants(
            model, lambda variant: Steps(problem.at(variant), factory, size, dropout, saved_activations)
        )
        self._calibration = Calibration(problem, self._state, factory)
        self._lock = RLock()
        self._latest: Steps | None = None
        if not model.open_shapes or (
            options.memory_budget and all(UNKNOWN not in x[1:] for x in model.open_shapes)
        ):
            _ = self.plan  # Where no data is needed to compile, faults show at once.
        self._state.fill()

    @property
    def plan(self) -> Plan:
        """For a model with open sizes, the plan for those of the last step."""
        with self._lock:
            steps = self._latest or self._variants.for_own_shapes(self._batch_size)
            return steps.plan(self._state.full_update)

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def weights(self) -> Mapping[str, Array]:
        """A copy of the trainable weights, by name and in the file's own layout."""
        with self._lock:
            return MappingProxyType(
                {name: array.copy() for name, array in self._state.current_weights().items()}
            )

    def step(self, x: Any, y: Any) -> float:
        """Trains on one batch, of any size, and returns its loss from before the update."""
        steps = self._variants.for_inputs(x)
        samples = steps.problem.samples(x, y)
        return sum(self._step(steps, samples.columns(), samples.count).losses)

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        epochs: int = 1,
        validation: tuple[Any, Any] | None = None,
        shuffle: bool = True,
        progress: bool = True,
    ) -> dict[str, list[float]]:
        """Trains for `epochs` more epochs, and returns each one's scores and seconds."""
        whole_number("epochs", epochs, 0)
        if validation is not None and not (isinstance(validation, (tuple, list)) and len(validation) == 2):
            raise DataError("validation must be a pair: validation=(x, y)")
        batches = self._batches(x, y)
        held_out = None if validation is None else self._batches(*validation)
        for each in filter(None, (batches, held_out)):
            each.samples.check_targets()
        samples = batches.samples
        history: dict[str, list[float]] = {}
        last_epoch = self._state.epochs + epochs
        for epoch in range(self._state.epochs, last_epoch):
            with EpochProgress(epoch + 1, last_epoch, samples.count, shown=progress) as bar:
                started = perf_counter()
                # Keyed by the epoch, so that a resumed run sees the order that an unbroken one would.
                order = (
                    np.random.default_rng([self._seed, epoch]).permutation(samples.count) if shuffle else None
                )
                scores = Scores(self._losses)
                for steps, arrays, count in batches.read(order):
                    scores.add(self._step(steps, arrays, count), count)
                    bar.advance(count, scores)
                self._state.epochs = epoch + 1
                record = scores.means()
                if held_out is not None:
                    record.update({f"val_{name}": value for name, value in self._evaluate(held_out).items()})
                record["seconds"] = perf_counter() - started
                bar.finish(record)
            for name, value in record.items():
                history.setdefault(name, []).append(value)
        return history

    def evaluate(self, x: Any, y: Any) -> dict[str, float]:
        """The loss and, for a cross-entropy, the accuracy."""
        return self._evaluate(self._batches(x, y))

    def predict(self, x: Any) -> Any:
        """The model's output with the present weights: an array, or a list if there are several."""
        steps = self._variants.for_inputs(x)
        samples = Samples((steps.problem.inputs, x))
        with self._lock:
            outputs = steps.predictor.run(samples, self._batch_size)
        return outputs[0] if len(outputs) == 1 else outputs

    def gradients(self, x: Any, y: Any) -> dict[str, Array]:
        """The gradient of one batch's loss for each trainable weight. Changes nothing."""
        steps = self._variants.for_inputs(x)
        samples = steps.problem.samples(x, y)
        with self._lock:
            found = steps.train(None, samples.columns(), samples.count, self._dropout_key).gradients
        return {name: found.get(name, np.zeros_like(array)) for name, array in self._state.weights.items()}

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        with self._lock:
            self._state.save(as_path(path))

    def load_checkpoint(self, path: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        """Restores state, not settings: the seed, learning rate and the like stay as they were given."""
        with self._lock:
            self._state.load(as_path(path), weights_only)

    def export(self, path: str | os.PathLike[str], *, calibration: Any = None) -> None:
        """Writes the model with the present weights, in the format that the suffix names.

        Quantized activations get the ranges that training has come to, or those of the inputs in `calibration`.
        """
        problem = None if calibration is None else self._variants.for_inputs(calibration).problem
        samples = None if problem is None else Samples((problem.inputs, calibration))
        with self._lock:
            self._state.require_finite("exported")
            ranges = self._calibration.ranges(problem, samples)
            self._model._export({**self._state.constants(), **ranges}, as_path(path))

    @property
    def _dropout_key(self) -> tuple[int, int, int]:
        # The 1 keeps these numbers apart from those that shuffle an epoch.
        return self._seed, self._state.steps, 1

    def _step(self, steps: Steps, arrays: Sequence[Column], count: int) -> StepResult:
        with self._lock:
            self._latest = steps
            try:
                result = steps.train(self._state.begin_step(), arrays, count, self._dropout_key)
            except NonFiniteError:
                raise NonFiniteError(self._explain_non_finite(steps.problem, arrays)) from None
            self._state.end_step()
            self._calibration.follow(steps.problem, arrays[: len(steps.problem.inputs)])
        return result

    def _evaluate(self, batches: Batches) -> dict[str, float]:
        scores = Scores(self._losses)
        with self._lock:
            for steps, arrays, count in batches.read():
                scores.add(steps.evaluator.step(arrays, count), count)
        return scores.means()

    def _batches(self, x: Any, y: Any) -> Batches:
        return Batches(self._variants, x, y, self._batch_size)

    def _explain_non_finite(self, problem: Problem, arrays: Sequence[Column]) -> str:
        what = f"step {self._state.steps + 1} gave a NaN or overflowing loss or gradient, and was not applied"
        if EARLY_UPDATES in self.plan.choices:
            what += " in full (updates are early, so those of finite gradients may have been made)"
        for port, column in zip((*problem.inputs, *problem.targets), arrays, strict=True):
            array = column[:]
            if not (finite := np.isfinite(array)).all():
                sample = int(np.argwhere(~finite)[0][0])
                return f"{what}: {port} holds {array[~finite][0]} in sample {sample} of the batch. Clean the data"
        return f"{what}. Lower the learning rate, or check that the inputs are scaled as the model expects"
