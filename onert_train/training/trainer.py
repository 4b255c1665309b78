"""The trainer."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from threading import RLock
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from onert_train.compiler.budget import EARLY_UPDATES
from onert_train.compiler.executor_factory import ExecutorFactory
from onert_train.compiler.options import Options, RuntimeArguments, whole_number
from onert_train.compiler.summary import Plan
from onert_train.data.batching import Samples
from onert_train.executors.trainable import StepResult
from onert_train.formats.files import rehearsal
from onert_train.ir import Array
from onert_train.ir.errors import NonFiniteError, OptionError, WorseModelError
from onert_train.ir.model import Model
from onert_train.ir.types import UNKNOWN, Column
from onert_train.losses import Losses
from onert_train.ops.narrow import FORMATS
from onert_train.optimizers import Optimizer, as_optimizer
from onert_train.training import selection
from onert_train.training.cache import MOST_IN_MEMORY
from onert_train.training.calibration import Calibration
from onert_train.training.feeds import Batch, feed
from onert_train.training.loading import as_path
from onert_train.training.loop import Callback, History, Loop
from onert_train.training.problem import Problem
from onert_train.training.scores import Scorer, Scores, score
from onert_train.training.selection import Trainable
from onert_train.training.state import State
from onert_train.training.steps import Steps
from onert_train.training.variants import Variants

if TYPE_CHECKING:
    from onert_train.training.guard import Comparison


class Trainer:
    """Trains its own copy of a model's weights. Threads that share a trainer take turns.

    `x` and `y` are arrays with the samples along axis 0, or lists of them for several inputs or outputs.
    """

    def __init__(
        self,
        model: Model,
        *,
        loss: Losses,
        optimizer: Optimizer | Any,
        batch_size: int = 32,
        trainable: Trainable = "auto",
        freeze: Trainable = (),
        rate_factors: Mapping[Any, float] | None = None,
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
        trainable = selection.with_frozen(trainable, freeze)
        problem = Problem(model, loss, trainable, options, updates_statistics=batch_norm == "update")
        self._losses = problem.objective.losses
        self._state = State(
            problem.initial_weights,
            self._optimizer,
            problem.initial_statistics,
            problem.initial_scales,
            selection.rate_factors(model, rate_factors, problem.initial_weights),
            has_budget=options.memory_budget is not None,
        )
        self._factory = factory = ExecutorFactory(options, self._state.variables)
        settings = self._batch_size, dropout, saved_activations, self._state.full_update
        self._variants = Variants(model, lambda variant: Steps(problem.at(variant), factory, *settings))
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
            return (self._latest or self._variants.for_own_shapes(self._batch_size)).plan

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

    def step(self, x: Any, y: Any, sample_weights: Any = None) -> float:
        """Trains on one batch, of any size, and returns its loss from before the update."""
        return sum(self._step(Batch.whole(self._variants, x, y, sample_weights)).losses)

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        validation: Any = None,
        sample_weights: Any = None,
        metrics: Sequence[str] = (),
        patience: int | None = None,
        monitor: str | None = None,
        callbacks: Sequence[Callback] = (),
        log: str | os.PathLike[str] | None = None,
        shuffle: bool = True,
        cache: bool = True,
        progress: bool = True,
    ) -> History:
        """Trains for `epochs` more epochs, and returns each one's scores and seconds.

        Without `y`, `x` is a data set or an iterable of batches, as `validation` is. With `patience`, the run stops
        once `monitor` has not improved for so many epochs, and ends with the weights of its best one.
        """
        whole_number("epochs", epochs, 0)
        data = feed(self._variants, self._batch_size, x, y, sample_weights)
        held_out = None if validation is None else feed(self._variants, self._batch_size, validation)
        parts = self, self._state, self._step, self._lock, self._losses
        loop = Loop(
            *parts, data, held_out, metrics, callbacks, patience, monitor, self._seed, shuffle, progress
        )
        if log is not None:
            from onert_train.training.log import Log

            loop = replace(loop, callbacks=[Log(as_path(log)), *callbacks])
        if isinstance(x, tuple) and (preprocessing := getattr(x, "preprocessing", None)) is not None:
            # What `load_data` knows of the data goes into the export.
            classes = getattr(x, "classes", ()) or self._model.classes
            self._model = replace(self._model, classes=classes, preprocessing=preprocessing)
        with ExitStack() as stack:
            room = self._spare_memory() if cache else 0
            for each in filter(None, (data, held_out)):
                each.prepare(epochs, is_training=each is data)
                stack.callback(each.close)
                if cache:
                    each.keep_frozen_outputs(room, is_training=each is data)
                    room -= each.cache.nbytes if each.cache and each.cache.is_in_memory else 0
            return loop.run(epochs)

    def evaluate(
        self, x: Any, y: Any = None, *, sample_weights: Any = None, metrics: Sequence[str] = ()
    ) -> Scores:
        """The loss, a classifier's accuracy, and the metrics that are named."""
        batches = feed(self._variants, self._batch_size, x, y, sample_weights)
        with self._lock:
            return score(batches.read(), self._losses, metrics)

    def predict(self, x: Any) -> Any:
        """The model's output with the present weights: an array, or a list if there are several."""
        steps = self._variants.for_inputs(x)
        samples = Samples((steps.problem.inputs, x))
        with self._lock:
            outputs = steps.predictor.run(samples, self._batch_size)
        return outputs[0] if len(outputs) == 1 else outputs

    def gradients(self, x: Any, y: Any, sample_weights: Any = None) -> dict[str, Array]:
        """The gradient of one batch's loss for each trainable weight. Changes nothing."""
        steps, columns, size, weights = Batch.whole(self._variants, x, y, sample_weights)
        with self._lock:
            found = steps.train(None, columns, size, self._dropout_key, weights).gradients
        return {name: found.get(name, np.zeros_like(array)) for name, array in self._state.weights.items()}

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        with self._lock:
            self._state.save(as_path(path))

    def load_checkpoint(self, path: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        """Restores state, not settings: the seed, learning rate and the like stay as they were given."""
        with self._lock:
            self._state.load(as_path(path), weights_only)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        calibration: Any = None,
        validation: Any = None,
        metrics: Sequence[str] = (),
        monitor: str | None = None,
        force: bool = False,
    ) -> Comparison | None:
        """Writes the model with the present weights, in the format that the suffix names.

        Quantized activations get the ranges that training has come to, or those of the inputs in `calibration`.
        With `validation`, the file is first opened again and scored. If it is worse than the original, by `monitor`
        or else by accuracy or loss, only `force` writes it.
        """
        problem = None if calibration is None else self._variants.for_inputs(calibration).problem
        samples = None if problem is None else Samples((problem.inputs, calibration))
        target, comparison = as_path(path), None
        if validation is None and (metrics or monitor):
            raise OptionError("metrics and monitor are for scoring the export, which needs `validation` too")
        with self._lock:
            self._state.require_finite("exported")
            constants = {**self._state.constants(), **self._calibration.ranges(problem, samples)}
            if validation is not None:
                with rehearsal(target) as stand_in:
                    self._model._export(constants, stand_in)
                    comparison = self._compare(stand_in, validation, metrics, monitor)
                if comparison.is_worse and not force:
                    raise WorseModelError(
                        f"{target} was not written: on the validation data it has {comparison}. Try a lower "
                        "learning rate, fewer trainable layers or early stopping; force=True writes it anyway",
                        comparison,
                    )
            self._model._export(constants, target)
        return comparison

    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Writes only what training changed in a model with adapters. `ot.load_adapter` applies it."""
        from onert_train.training.lora import save_adapter

        with self._lock:
            self._state.require_finite("saved")
            save_adapter(
                self._model, {**self._state.constants(), **self._calibration.ranges()}, as_path(path)
            )

    def _compare(
        self, export: Path, validation: Any, metrics: Sequence[str], monitor: str | None
    ) -> Comparison:
        from onert_train.training.evaluation import Evaluation
        from onert_train.training.guard import Comparison, deciding_scores, reopened

        deciding = deciding_scores(self._losses, metrics, monitor)
        factory, models = (
            self._factory.beside(observers=(), placement={}),
            (self._model, reopened(export, self._model)),
        )
        sides = [
            (Evaluation(x, self._losses, factory, self._batch_size), Scorer(self._losses, metrics))
            for x in models
        ]
        # In one pass, since an iterable may give other samples the next time.
        for batch in feed(self._variants, self._batch_size, validation).read():
            for evaluation, scorer in sides:
                scorer.add(evaluation.adopt(batch))
        before, after = (scorer.result() for _, scorer in sides)
        return Comparison(before, after, deciding)

    @property
    def _dropout_key(self) -> tuple[int, int, int]:
        # The 1 keeps these numbers apart from those that shuffle an epoch.
        return self._seed, self._state.steps, 1

    def _spare_memory(self) -> int:
        """What the frozen layers' outputs may take."""
        budget = self._factory.options.memory_budget
        if budget is None:
            return MOST_IN_MEMORY
        # With open sizes, the plan is not known before the data is.
        return 0 if self._model.open_shapes else min(MOST_IN_MEMORY, budget - self.plan.peak_bytes)

    def _step(self, batch: Batch) -> StepResult:
        steps, columns, size, weights = batch
        with self._lock:
            if not steps.problem.is_partial:
                self._latest = steps
            try:
                result = steps.train(self._state.begin_step(), columns, size, self._dropout_key, weights)
            except NonFiniteError:
                raise NonFiniteError(self._explain_non_finite(steps, columns)) from None
            self._state.end_step()
            self._calibration.follow(steps.problem, columns[: len(steps.problem.inputs)])
        return result

    def _explain_non_finite(self, steps: Steps, arrays: Sequence[Column]) -> str:
        problem = steps.problem
        what = f"step {self._state.steps + 1} gave a NaN or overflowing loss or gradient, and was not applied"
        if EARLY_UPDATES in steps.plan.choices:
            what += " in full (updates are early, so those of finite gradients may have been made)"
        for port, column in zip((*problem.inputs, *problem.targets), arrays, strict=True):
            array = column[:]
            if not (finite := np.isfinite(array)).all():
                sample = int(np.argwhere(~finite)[0][0])
                return f"{what}: {port} holds {array[~finite][0]} in sample {sample} of the batch. Clean the data"
        return f"{what}. Lower the learning rate, or check that the inputs are scaled as the model expects"
