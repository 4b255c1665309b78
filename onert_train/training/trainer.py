"""The trainer."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from math import nan
from pathlib import Path
from signal import SIGINT
from threading import Lock, RLock
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Unpack
from warnings import warn

import numpy as np

from onert_train.adapt import selectors as selection
from onert_train.adapt.selectors import Trainable
from onert_train.compiler.memory.budget import OPTIMIZER_IN_BACKWARD
from onert_train.compiler.options import Options, RuntimeArguments, whole_number
from onert_train.compiler.summary import Plan
from onert_train.compiler.training.weights import with_copies
from onert_train.data.batching import Samples
from onert_train.files.atomic import staged_file
from onert_train.files.snapshots import originals, require_unchanged
from onert_train.ir import Array
from onert_train.ir.errors import FileError, NonFiniteError, OptionError, WorseModelError
from onert_train.ir.types import UNKNOWN
from onert_train.losses import Losses
from onert_train.model.model import Model, as_path, destination, require_model
from onert_train.ops.narrow import FORMATS
from onert_train.optimizers import Optimizer, as_optimizer
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.executors.trainable import StepResult
from onert_train.runtime.specializations import Specializations
from onert_train.training.calibration import Calibration
from onert_train.training.checkpoints.autosave import previous
from onert_train.training.checkpoints.provenance import Digests, RunData
from onert_train.training.evaluation.scores import Scores, score
from onert_train.training.fit.feature_cache import MOST_IN_MEMORY
from onert_train.training.fit.loaders import Batch, DataLoader, feed
from onert_train.training.fit.loop import Callback, History, Loop
from onert_train.training.fit.signals import Signals
from onert_train.training.spec import TrainingSpec
from onert_train.training.state import State
from onert_train.training.steps import CompiledSteps

if TYPE_CHECKING:
    from onert_train.training.checkpoints.manager import Checkpoints
    from onert_train.training.evaluation.guard import Comparison
    from onert_train.training.fit.log import Log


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
        self._model, self._optimizer = model, as_optimizer(optimizer)
        self._originals = originals(require_model(model).graph)
        require_unchanged(self._originals)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._seed = whole_number("seed", seed, 0)
        options = Options.parse(**runtime)
        if batch_norm not in ("stored", "update"):
            raise OptionError(f"batch_norm must be 'stored' or 'update', but is {batch_norm!r}")
        if not isinstance(saved_activations, str) or saved_activations not in ("float32", *FORMATS):
            raise OptionError(
                f"saved_activations must be 'float32', 'bfloat16' or 'float16', but is {saved_activations!r}"
            )
        if non_finite not in ("stop", "skip"):
            raise OptionError(f"non_finite must be 'stop' or 'skip', but is {non_finite!r}")
        # For a trainer that differs only in its optimizer or its weights.
        self._another = partial(
            Trainer,
            model,
            loss=loss,
            batch_size=batch_size,
            trainable=trainable,
            freeze=freeze,
            rate_factors=rate_factors,
            seed=seed,
            batch_norm=batch_norm,
            dropout=dropout,
            saved_activations=saved_activations,
            non_finite=non_finite,
            **runtime,
        )
        self._trainable = trainable = selection.with_frozen(trainable, freeze)
        spec = TrainingSpec(model, loss, trainable, options, updates_statistics=batch_norm == "update")
        self._losses = spec.objective.losses
        self._state = State(
            spec.initial_weights,
            self._optimizer,
            spec.initial_statistics,
            spec.initial_scales,
            selection.rate_factors(model, rate_factors, spec.initial_weights),
            has_budget=options.memory_budget is not None,
            skips=non_finite == "skip",
        )
        self._factory = factory = ExecutorFactory(options, self._state.variables)
        settings = self._batch_size, dropout, saved_activations, self._state.full_update
        self._specializations = Specializations(
            model, lambda specialization: CompiledSteps(spec.at(specialization), factory, *settings)
        )
        self._calibration = Calibration(spec, self._state, factory)
        self._lock, self._fitting, self._has_skipped = RLock(), Lock(), False
        self._latest: CompiledSteps | None = None
        if not model.dynamic_shapes or (
            options.memory_budget and all(UNKNOWN not in x[1:] for x in model.dynamic_shapes)
        ):
            _ = self.plan  # Where no data is needed to compile, faults show at once.
        self._state.fill()

    @property
    def plan(self) -> Plan:
        """For a model with open sizes, the plan for those of the last step."""
        with self._lock:
            return (self._latest or self._specializations.for_own_shapes(self._batch_size)).plan

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def steps(self) -> int:
        """The batches so far, those before a loaded checkpoint included."""
        return self._state.steps

    @property
    def history(self) -> list[Mapping[str, float]]:
        """The scores of each finished epoch of the latest run, those from before it was resumed included."""
        return list(self._state.progress.history) if self._state.progress else []

    @property
    def weights(self) -> Mapping[str, Array]:
        """A copy of the trainable weights, by name and in the file's own layout."""
        with self._lock:
            return MappingProxyType(
                {name: array.copy() for name, array in self._state.current_weights().items()}
            )

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Gives real values to the trainable weights and running statistics that are named: to all, or to none.

        The optimizer starts afresh, since its state and any pending gradients belong to the old weights.
        """
        with self._lock:
            if self._fitting.locked():
                raise OptionError("this trainer is in `fit`. Set its weights before or after that run")
            checked = self._state.conformed(weights)
            # Ctrl-C must not leave half of them set.
            with Signals().watching((SIGINT,)) as signals, signals:
                self._state.adopt(checked, None, 0)
                self._calibration.follow_weights()

    def step(self, x: Any, y: Any, sample_weights: Any = None) -> float:
        """Trains on one batch, of any size, and returns its loss from before the update; NaN if it was skipped."""
        batch = Batch.whole(self._specializations, x, y, sample_weights)
        # Ctrl-C must not come between the update and its count.
        with Signals().watching((SIGINT,)) as signals, signals:
            result = self._step(batch)
        return nan if result is None else sum(result.losses)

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
        baseline: bool = False,
        keep: Callable[[float, float], bool] | None = None,
        callbacks: Sequence[Callback] = (),
        log: str | os.PathLike[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | str = "1min",
        resume: bool | str | os.PathLike[str] = False,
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
        """
        whole_number("epochs", epochs, 0)
        if (source := checkpoint if resume is True else resume) and not self._fitting.locked():
            for path in (as_path(source), previous(as_path(source))):
                with self._lock, suppress(FileError):  # Resuming says what is wrong with it.
                    self._take_selection(path)
                    break
        data = self._feed(x, y, sample_weights)
        held_out = None if validation is None else self._feed(validation)
        loop = Loop(
            trainer=self,
            state=self._state,
            step=self._step,
            lock=self._lock,
            losses=self._losses,
            data=data,
            validation=held_out,
            metrics=metrics,
            callbacks=callbacks,
            patience=patience,
            monitor=monitor,
            baseline=baseline,
            keep=keep,
            schedule=None if checkpoint is None else self._checkpoints.schedule(checkpoint, checkpoint_every),
            log=None if log is None else self._log(log, checkpoint),
            seed=self._seed,
            settings=self._settings(),
            shuffles=shuffle,
            is_shown=progress,
        )
        with ExitStack() as stack:
            if not self._fitting.acquire(blocking=False):
                raise OptionError(
                    "this trainer is in `fit` already. Wait for that run, or make a trainer for each"
                )
            stack.callback(self._fitting.release)
            if loop.schedule is not None:
                stack.enter_context(self._checkpoints.holding(loop.schedule.path))
            self._prepare([data, held_out], epochs, cache, stack)
            digests = data.digests(), held_out.digests() if held_out else Digests()
            with self._lock:
                self._note_data(x)
                given = RunData(self._model, *digests, data.fingerprint if data.size else "")
                is_resumed = bool(resume or checkpoint) and self._checkpoints.start(
                    resume, loop.schedule, given, progress
                )
            return loop.run(epochs, is_resumed, given)

    def evaluate(
        self, x: Any, y: Any = None, *, sample_weights: Any = None, metrics: Sequence[str] = ()
    ) -> Scores:
        """The loss, a classifier's accuracy, and the metrics that are named."""
        return self._score(self._feed(x, y, sample_weights), metrics)

    def predict(self, x: Any) -> Any:
        """The model's output with the present weights: an array, or a list if there are several."""
        require_unchanged(self._originals)
        steps = self._specializations.for_inputs(x)
        samples = Samples((steps.spec.inputs, x))
        with self._lock:
            outputs = steps.predictor.run(samples, self._batch_size)
        return outputs[0] if len(outputs) == 1 else outputs

    def gradients(self, x: Any, y: Any, sample_weights: Any = None) -> dict[str, Array]:
        """The gradient of one batch's loss for each trainable weight. Changes nothing."""
        steps, columns, size, weights, *_ = Batch.whole(self._specializations, x, y, sample_weights)
        with self._lock:
            found = steps.train(None, columns, size, self._dropout_key, weights).gradients
        return {name: found.get(name, np.zeros_like(array)) for name, array in self._state.weights.items()}

    def save_checkpoint(self, path: str | os.PathLike[str], *, format: str = "safetensors") -> None:
        with self._lock:
            self._checkpoints.save(path, format)

    def load_checkpoint(self, path: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        """Restores state, not settings: the seed, learning rate and the like stay as they were given.

        With the default `trainable`, the trainer goes on with the weights that the checkpoint's run trained.
        """
        with self._lock:
            if not self._take_selection(as_path(path), weights_only):
                self._checkpoints.load(as_path(path), weights_only)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        calibration: Any = None,
        validation: Any = None,
        metrics: Sequence[str] = (),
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
        require_unchanged(self._originals)
        spec = None if calibration is None else self._specializations.for_inputs(calibration).spec
        samples = None if spec is None else Samples((spec.inputs, calibration))
        target = (
            as_path(path)
            if overwrite_source
            else destination(path, self._model, ", or say overwrite_source=True")
        )
        metadata, comparison = self._training_metadata() if circle_plus else {}, None
        if validation is None and (metrics or monitor):
            raise OptionError("metrics and monitor are for scoring the export, which needs `validation` too")
        with self._lock:
            self._state.require_finite("nothing was exported")
            constants = {**self._state.constants(), **self._calibration.ranges(spec, samples)}
            constants = with_copies(self._model.graph, constants)
            if validation is not None:
                with staged_file(target) as stand_in:
                    self._model.write(stand_in, constants, metadata)
                    comparison = self._compare(stand_in, validation, metrics, monitor)
                if comparison.is_worse and not force:
                    raise WorseModelError(
                        f"{target} was not written: on the validation data it has {comparison}. Try a lower "
                        "learning rate, fewer trainable layers or early stopping; force=True writes it anyway",
                        comparison,
                    )
            require_unchanged(self._originals)
            self._model.write(target, constants, metadata)
        return comparison

    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Writes only what training changed in a model with adapters. `ot.load_adapter` applies it."""
        from onert_train.adapt.lora import save_adapter

        require_unchanged(self._originals)
        with self._lock:
            self._state.require_finite("nothing was saved")
            save_adapter(
                self._model,
                {**self._state.constants(), **self._calibration.ranges()},
                destination(path, self._model),
            )

    @cached_property
    def _checkpoints(self) -> Checkpoints:
        from onert_train.training.checkpoints.manager import Checkpoints

        return Checkpoints(self._model, self._state, self._optimizer, self._seed)

    def _take_selection(self, path: Path, weights_only: bool = False) -> bool:
        """Becomes a trainer of the checkpoint's weights and loads it, if those are others. Returns whether it did."""
        from onert_train.training.checkpoints.saved_selection import saved_selection

        names = saved_selection(self._checkpoints, self._trainable, self._state, path)
        if not names or self._fitting.locked():
            return False
        other = self._another(optimizer=self._optimizer, trainable=names)
        other._model = self._model
        other._checkpoints.load(path, weights_only)
        other._checkpoints.own |= self._checkpoints.own
        warn(
            f"{path} is from a run that trained {len(names):,} weight(s), and those train on, in place of the "
            f"{len(self._state.weights):,} that were selected",
            stacklevel=3,
        )
        vars(self).update(vars(other), _lock=self._lock, _fitting=self._fitting, _trainable=self._trainable)
        return True

    def _feed(self, x: Any, y: Any = None, sample_weights: Any = None) -> DataLoader:
        require_unchanged(self._originals)
        return feed(self._specializations, self._batch_size, x, y, sample_weights)

    def _score(self, data: DataLoader, metrics: Sequence[str]) -> Scores:
        return score(data.read(), self._losses, metrics, self._lock)

    def _compare(
        self, export: Path, validation: Any, metrics: Sequence[str], monitor: str | None
    ) -> Comparison:
        from onert_train.training.evaluation.evaluator import Evaluation
        from onert_train.training.evaluation.guard import compare_export

        factory = self._factory.beside(observers=(), placement={})
        evaluation_of = partial(Evaluation, loss=self._losses, factory=factory, batch_size=self._batch_size)
        batches = self._feed(validation).read()
        return compare_export(self._model, export, batches, evaluation_of, self._losses, metrics, monitor)

    def _training_metadata(self) -> Mapping[str, bytes]:
        from onert_train.formats.onert.circle_plus import training_metadata
        from onert_train.training.checkpoints.onert_files import training_info

        settings = self._losses, self._optimizer, self._batch_size, list(self._state.weights)
        return training_metadata(training_info(self._model, *settings))

    def _log(self, path: object, checkpoint: object) -> Log:
        from onert_train.training.fit.log import Log

        target = destination(path, self._model)
        if checkpoint is not None and os.path.realpath(as_path(checkpoint)) == os.path.realpath(target):
            raise OptionError(f"the log and the checkpoint are both {target}. Give each its own file")
        return Log(target)

    def _settings(self) -> dict[str, str]:
        """What a resumed run must share with the first to give the same bits, as far as that can be told."""
        options, numbers = self._factory.options, vars(self._optimizer).items()
        return {
            "batch size": str(self._batch_size),
            "optimizer's settings": ", ".join(
                f"{name} {x}" for name, x in numbers if isinstance(x, int | float)
            ),
            "threads": str(options.threads),
            "backends": ", ".join(options.backends),
            "memory budget": str(options.memory_budget),
        }

    def _note_data(self, data: Any) -> None:
        """What `load_data` knows of a data set goes into the export."""
        if isinstance(data, tuple) and (preprocessing := getattr(data, "preprocessing", None)) is not None:
            from onert_train.data import Dataset
            from onert_train.training.answers import require_class_order

            if isinstance(data, Dataset):
                require_class_order(self._model, data, {"threads": self._factory.options.threads})
            classes = getattr(data, "classes", ()) or self._model.classes
            self._model = replace(self._model, classes=classes, preprocessing=preprocessing)
            self._checkpoints.model = self._model

    def _prepare(
        self, feeds: Sequence[DataLoader | None], epochs: int, cache: bool, stack: ExitStack
    ) -> None:
        room = self._spare_memory() if cache else 0
        for each in filter(None, feeds):
            each.prepare(epochs, is_training=each is feeds[0])
            stack.callback(each.close)
            if cache:
                with self._lock:
                    each.keep_frozen_outputs(room, each is feeds[0], self._lock)
                room -= each.cache.nbytes if each.cache and each.cache.is_in_memory else 0

    @property
    def _dropout_key(self) -> tuple[int, int]:
        return self._seed, self._state.steps

    def _spare_memory(self) -> int:
        """What the frozen layers' outputs may take."""
        budget = self._factory.options.memory_budget
        if budget is None:
            return MOST_IN_MEMORY
        # With open sizes, the plan is not known before the data is.
        return 0 if self._model.dynamic_shapes else min(MOST_IN_MEMORY, budget - self.plan.peak_bytes)

    def _step(self, batch: Batch) -> StepResult | None:
        """None if the batch was skipped."""
        steps, columns, size, weights, _, uncached = batch
        require_unchanged(self._originals)
        with self._lock:
            self._latest = (uncached or batch).steps
            try:
                result = steps.train(self._state.begin_step(), columns, size, self._dropout_key, weights)
            except NonFiniteError:
                if not self._state.full_update.is_all_or_nothing:
                    raise NonFiniteError(self._explain_non_finite(batch)) from None
                if not self._has_skipped:
                    warn(
                        f"{self._explain_non_finite(batch)}. Later such batches are skipped silently",
                        stacklevel=3,
                    )
                self._has_skipped = True
                self._state.skip_step()
                return None
            self._state.end_step()
            self._calibration.follow(steps.spec, columns)
        return result

    def _explain_non_finite(self, batch: Batch) -> str:
        from onert_train.training.fit.diagnosis import cause

        what = f"step {self._state.steps + 1} gave a NaN or overflowing loss or gradient, and was not applied"
        if OPTIMIZER_IN_BACKWARD in batch.steps.plan.choices:
            what += " in full (updates are early, so those of finite gradients may have been made)"
        return f"{what}: {cause(batch, self._dropout_key)}"
