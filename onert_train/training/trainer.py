"""The public face of training. The work is in `Engine`, `fit.loop` and `export`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf, nan
from pathlib import Path
from threading import Lock
from time import monotonic
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Unpack
from warnings import warn

import numpy as np

from onert_train.adapt.selectors import Trainable, with_frozen
from onert_train.compiler.artifact import Plan
from onert_train.compiler.target import RuntimeArguments, Target
from onert_train.files.pages import copied
from onert_train.ir import Array
from onert_train.ir.arguments import parse_time_limit, whole_number
from onert_train.ir.errors import FileError, OptionError
from onert_train.losses import Losses
from onert_train.metrics.base import MetricList
from onert_train.model.model import Model, as_path, destination
from onert_train.optimizers import Optimizer, as_optimizer
from onert_train.training.engine import Engine, TrainerSettings
from onert_train.training.loading.loaders import Batch
from onert_train.training.signals import uninterrupted

if TYPE_CHECKING:
    from onert_train.training.evaluation.guard import Comparison
    from onert_train.training.evaluation.scores import Scores
    from onert_train.training.fit.loop import History


class Callback:
    """Watches `fit`. A method that returns True stops the run, once the epoch so far has been validated."""

    def on_step(self, trainer: Trainer, record: Mapping[str, float]) -> bool | None:
        """Follows a step. `record` has `epoch` and `step`, both from 1, and the batch's `loss` and `samples`."""
        return None

    def on_epoch(self, trainer: Trainer, record: Mapping[str, float]) -> bool | None:
        """Follows an epoch. `record` has `epoch`, `step`, and what the history gets."""
        return None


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
        non_finite: str = "stop",
        **runtime: Unpack[RuntimeArguments],
    ) -> None:
        settings = TrainerSettings(
            model=model,
            loss=loss,
            optimizer=as_optimizer(optimizer),
            batch_size=whole_number("batch_size", batch_size, 1),
            trainable=trainable,
            freeze=freeze,
            rate_factors=rate_factors,
            seed=whole_number("seed", seed, 0),
            batch_norm=batch_norm,
            dropout=dropout,
            saved_activations=saved_activations,
            non_finite=non_finite,
            target=Target.parse(**runtime),
        )
        self.engine = Engine(settings)  # A checkpoint of other weights replaces it.
        self._selection, self._fitting = with_frozen(trainable, freeze), Lock()

    @property
    def plan(self) -> Plan:
        """Returns the step's plan: for a model with dynamic dimensions, that of the last step."""
        return self.engine.plan

    @property
    def optimizer(self) -> Optimizer:
        return self.engine.optimizer

    @property
    def steps(self) -> int:
        """Counts the batches so far, those before a loaded checkpoint included."""
        return self.engine.state.steps

    @property
    def history(self) -> list[Mapping[str, float]]:
        """Returns the scores of each finished epoch of the latest run, also from before it was resumed."""
        return list(progress.history) if (progress := self.engine.state.progress) else []

    @property
    def weights(self) -> Mapping[str, Array]:
        """Returns a copy of the trainable weights, by name and in the file's own layout."""
        with self.engine.lock:
            return MappingProxyType(
                {name: copied(x) for name, x in self.engine.state.current_weights().items()}
            )

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Gives real values to the trainable weights and running statistics that are named: to all, or to none.

        The optimizer starts afresh, since its state and any pending gradients belong to the old weights.
        """
        with self.engine.lock:
            if self._fitting.locked():
                raise OptionError("this trainer is in `fit`. Set its weights before or after that run")
            checked = self.engine.state.conformed(weights)
            with uninterrupted():  # Ctrl-C must not leave half of them set.
                self.engine.state.adopt(checked, None, 0)
                self.engine.calibration.follow_weights()

    def step(self, x: Any, y: Any, sample_weights: Any = None) -> float:
        """Trains on one batch, of any size, and returns its loss from before the update; NaN if it was skipped."""
        batch = Batch.whole(self.engine.steps, x, y, sample_weights)
        with uninterrupted():  # Ctrl-C must not come between the update and its count.
            result = self.engine.step(batch)
        return nan if result is None else sum(result.losses)

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        validation: Any = None,
        sample_weights: Any = None,
        metrics: MetricList = (),
        patience: int | None = None,
        monitor: str | None = None,
        baseline: bool = False,
        keep: Callable[[float, float], bool] | None = None,
        callbacks: Sequence[Callback] = (),
        log: str | os.PathLike[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | str = "1min",
        resume: bool | str | os.PathLike[str] = False,
        time_limit: float | str | None = None,
        shuffle: bool = True,
        cache: bool = True,
        progress: bool = True,
    ) -> History:
        """Trains for `epochs` more epochs, and returns each one's scores and seconds.

        Without `y`, `x` is a data set or an iterable of batches, as `validation` is. With `patience`, the run stops
        once `monitor` has not improved for so many epochs, and ends with the weights of its best one, or with
        `baseline` the starting weights if none beats them on the validation data. A later epoch that is not
        the best is kept all the same if `keep(its score, the best score)` says so. With `resume`,
        it goes on from that checkpoint, or from `checkpoint` if there is one yet, and `epochs` is that run's.
        No step starts once `time_limit` has passed, in seconds or as '10min'; the checkpoint can go on from there.
        """
        from onert_train.training.checkpoints.autosave import previous
        from onert_train.training.fit.loop import FitSettings, Loop

        if not isinstance(callbacks, Sequence) or not all(isinstance(x, Callback) for x in callbacks):
            raise OptionError(f"callbacks must be a list of ot.Callback, but is {callbacks!r}")
        settings = FitSettings(
            epochs=whole_number("epochs", epochs, 0),
            metrics=metrics,
            patience=patience,
            monitor=monitor,
            baseline=baseline,
            keep=keep,
            on_step=[partial(each.on_step, self) for each in callbacks],
            on_epoch=[partial(each.on_epoch, self) for each in callbacks],
            log=log,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            resume=resume,
            deadline=inf if time_limit is None else monotonic() + parse_time_limit(time_limit),
            shuffle=shuffle,
            cache=cache,
            progress=progress,
        )
        if not self._fitting.acquire(blocking=False):
            raise OptionError(
                "this trainer is in `fit` already. Wait for that run, or make a trainer for each"
            )
        try:
            if source := checkpoint if resume is True else resume:
                for path in (as_path(source), previous(as_path(source))):
                    with self.engine.lock, suppress(FileError):  # Resuming says what is wrong with it.
                        self._take_selection(path)
                        break
            data = self.engine.loader(x, y, sample_weights)
            held_out = None if validation is None else self.engine.loader(validation)
            return Loop(self.engine, settings, data, held_out).run()
        finally:
            self._fitting.release()

    def evaluate(
        self, x: Any, y: Any = None, *, sample_weights: Any = None, metrics: MetricList = ()
    ) -> Scores:
        """Returns the loss, a classifier's accuracy, and the metrics that are named."""
        return self.engine.evaluator.score(
            self.engine.loader(x, y, sample_weights).tracked("scoring"), metrics
        )

    def predict(self, x: Any) -> Any:
        """Returns the model's output with the present weights: an array, or a list if there are several."""
        self.engine.require_source_unchanged()
        outputs = self.engine.evaluator.predict(x)
        return outputs[0] if len(outputs) == 1 else outputs

    def gradients(self, x: Any, y: Any, sample_weights: Any = None) -> dict[str, Array]:
        """Returns the gradient of one batch's loss for each trainable weight. Changes nothing."""
        engine = self.engine
        batch = Batch.whole(engine.steps, x, y, sample_weights)
        with engine.lock:
            found = batch.train(None, engine.dropout_key).gradients
        return {name: found.get(name, np.zeros_like(array)) for name, array in engine.state.weights.items()}

    def save_checkpoint(self, path: str | os.PathLike[str], *, format: str = "safetensors") -> None:
        """Writes the weights, the optimizer's state and the run's position."""
        with self.engine.lock:
            self.engine.checkpoints.save(path, format)

    def load_checkpoint(self, path: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        """Restores state, not settings: the seed, learning rate and the like stay as they were given.

        With the default `trainable`, the trainer goes on with the weights that the checkpoint's run trained.
        """
        with self.engine.lock:
            if self._fitting.locked() or not self._take_selection(as_path(path), weights_only):
                self.engine.checkpoints.load(as_path(path), weights_only)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        calibration: Any = None,
        validation: Any = None,
        metrics: MetricList = (),
        monitor: str | None = None,
        force: bool = False,
        overwrite_source: bool = False,
        circle_plus: bool = False,
    ) -> Comparison | None:
        """Writes the model with the present weights, in the format that the suffix names.

        Quantized activations get the ranges that training has come to, or those of the inputs in `calibration`.
        With `validation`, the file is first opened again and scored. If it is worse than the original, by `monitor`
        or else by accuracy or loss, only `force` writes it. `circle_plus` adds the settings as onert reads them.
        """
        from onert_train.training.export import export_model

        advice = ", or say `overwrite_source=True`"
        return export_model(
            self.engine,
            as_path(path) if overwrite_source else destination(path, self.engine.model, advice),
            calibration=calibration,
            validation=validation,
            metrics=metrics,
            monitor=monitor,
            force=force,
            circle_plus=circle_plus,
        )

    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Writes only what training changed in a model with adapters. `ot.load_adapter` applies it."""
        from onert_train.training.export import export_adapter

        export_adapter(self.engine, destination(path, self.engine.model))

    def _take_selection(self, path: Path, weights_only: bool = False) -> bool:
        """Loads a checkpoint into a new engine, if its run trained other weights. Returns whether it did."""
        from onert_train.training.checkpoints.saved_selection import saved_selection

        old = self.engine
        if not (names := saved_selection(old.checkpoints, self._selection, old.state, path)):
            return False
        new = old.rebuilt(trainable=names)
        new.checkpoints.load(path, weights_only)
        new.checkpoints.own |= old.checkpoints.own
        warn(
            f"{path} is from a run that trained {len(names):,} weight(s), and those train on, in place of the "
            f"{len(old.state.weights):,} that were selected",
            stacklevel=3,
        )
        self.engine = new
        return True
