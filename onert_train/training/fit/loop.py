"""Epochs: the order of steps, validation, callbacks, checkpoints and early stopping."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from math import isnan, nan
from time import monotonic, perf_counter
from typing import TypeAlias
from warnings import warn

from onert_train.formats.state.checkpoint import Best, Progress
from onert_train.ir.arguments import whole_number
from onert_train.ir.errors import DataError, Error, NonFiniteError, OptionError
from onert_train.ir.progress import Meter, showing
from onert_train.metrics.base import MetricList
from onert_train.metrics.streaming import higher_is_better
from onert_train.model.model import destination
from onert_train.training.checkpoints.provenance import Digests, RunData
from onert_train.training.engine import Engine
from onert_train.training.evaluation.scores import Scorer, Tally
from onert_train.training.fit.progress import Log, describe, time_left
from onert_train.training.fit.resuming import NOT_THE_SAME, begin_run
from onert_train.training.loading.loaders import DataLoader
from onert_train.training.loading.samplers import Epoch
from onert_train.training.signals import Signals

# Takes a step's or an epoch's record, and returns True to stop the run.
Hook: TypeAlias = Callable[[Mapping[str, float]], bool | None]


class History(dict[str, list[float]]):
    """Each epoch's scores and seconds, by name."""

    epochs = range(0)  # The number of each entry's epoch. A trainer counts them from 1, over all its runs.
    best_epoch: int | None = None  # With `patience`: the one whose weights the trainer ends with.
    is_out_of_time = False  # `time_limit` ended the run, perhaps within its last epoch.


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """The arguments of `Trainer.fit`, apart from the data."""

    epochs: int
    metrics: MetricList
    patience: int | None
    monitor: str | None
    baseline: bool
    keep: Callable[[float, float], bool] | None
    on_step: Sequence[Hook]
    on_epoch: Sequence[Hook]
    log: str | os.PathLike[str] | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | str
    resume: bool | str | os.PathLike[str]
    deadline: float  # By `time.monotonic`.
    shuffle: bool
    cache: bool
    progress: bool


class Loop:
    """One call of `fit`. Making it checks the settings."""

    def __init__(
        self, engine: Engine, settings: FitSettings, data: DataLoader, validation: DataLoader | None
    ) -> None:
        self._engine, self._state, self._settings = engine, engine.state, settings
        self._data, self._validation = data, validation
        self._monitor, self._signals = settings.monitor or "val_loss", Signals()
        self._check_settings()
        self._schedule = self._log = None
        self._epoch_seconds: list[float] = []
        self._is_first_epoch, self._is_out_of_time = True, False
        if settings.checkpoint is not None:
            self._schedule = self._engine.checkpoints.schedule(settings.checkpoint, settings.checkpoint_every)
        if settings.log is not None:
            path = destination(settings.log, self._engine.model)
            if self._schedule and os.path.realpath(self._schedule.path) == os.path.realpath(path):
                raise OptionError(f"the log and the checkpoint are both {path}. Give each its own file")
            self._log = Log(path)

    def run(self) -> History:
        engine, settings = self._engine, self._settings
        with showing(settings.progress), ExitStack() as stack:
            if self._schedule is not None:
                stack.enter_context(engine.checkpoints.holding(self._schedule.path))
            self._prepare_data(stack)
            digests = self._data.digests(), self._validation.digests() if self._validation else Digests()
            with engine.lock:
                engine.note_data(self._data.dataset, digests[0].whole)
                given = RunData(engine.model, *digests, self._data.fingerprint if self._data.size else "")
                is_resumed = bool(settings.resume or settings.checkpoint) and engine.checkpoints.start(
                    settings.resume, self._schedule, given, settings.progress
                )
                progress = begin_run(engine, self._data, given, is_resumed, settings.shuffle)
                if settings.epochs:
                    self._state.provenance = given.added_to(self._state.provenance)
            with self._signals.watching():
                self._epochs(progress, is_resumed)
                return self._finish(progress)

    def _check_settings(self) -> None:
        settings, losses = self._settings, self._engine.losses
        metrics, patience = settings.metrics, settings.patience
        on_validation = [f"val_{name}" for name in Scorer(losses, metrics).names]
        if self._validation is None and (metrics or (patience and self._monitor in on_validation)):
            raise OptionError(f"{'metrics' if metrics else 'early stopping'} in fit needs validation data")
        if patience is not None:
            whole_number("patience", patience, 1)
        elif settings.monitor is not None:
            raise OptionError("monitor names the score for early stopping, which needs `patience` too")
        if self._monitor not in (known := [*Scorer(losses).names, *on_validation]):
            raise OptionError(
                f"there is no score {self._monitor!r} to monitor; choose from {', '.join(known)}"
            )

    def _prepare_data(self, stack: ExitStack) -> None:
        engine, caches = self._engine, self._settings.cache
        room = engine.cache_bytes() if caches else 0
        for loader in filter(None, (self._data, self._validation)):
            loader.prepare(self._settings.epochs, is_training=loader is self._data)
            stack.callback(loader.close)
            if caches:
                with engine.lock:
                    room -= loader.cache_features(room, loader is self._data, engine.lock)

    def _epochs(self, progress: Progress, is_resumed: bool) -> None:
        state, settings = self._state, self._settings
        last_epoch = state.epochs - len(progress.history) + settings.epochs
        if state.best is not None and (settings.patience is None or state.best.monitor != self._monitor):
            state.forget_best()  # It was another run's, which was interrupted.
        if self._data.cache is not None and state.epochs < last_epoch:
            self._say(str(self._data.cache))
        try:
            if (
                settings.baseline
                and settings.patience
                and not is_resumed
                and self._monitor.startswith("val_")
            ):
                scores = self._validate()
                with self._signals, self._engine.lock:
                    self._judge(scores[self._monitor], state.epochs)
            while state.epochs < last_epoch and not (progress.has_ended or self._is_out_of_patience()):
                if not self._is_first_epoch and self._stops_for_time():
                    break
                self._epoch(progress, last_epoch)
            with self._engine.lock:
                state.require_finite("the run has failed")
        except BaseException as reason:
            self._save_after(reason)
            if isinstance(reason, NonFiniteError):
                self._return_to_best()
            raise

    def _finish(self, progress: Progress) -> History:
        if self._schedule is not None:
            # With the last weights, and the best beside them, so that more epochs can follow.
            with self._signals, self._engine.lock:
                self._schedule.save()
        records, epochs = progress.history, self._state.epochs
        names = dict.fromkeys(name for record in records for name in record)
        history = History({name: [record.get(name, nan) for record in records] for name in names})
        history.epochs = range(epochs - len(records) + 1, epochs + 1)
        history.is_out_of_time = self._is_out_of_time
        history.best_epoch = self._return_to_best()
        return history

    def _epoch(self, progress: Progress, last: int) -> None:
        state, started, title = self._state, perf_counter(), f"epoch {self._state.epochs + 1}/{last}"
        # Half an epoch, or the one that fills the feature cache, says nothing about the others.
        is_typical = not progress.position and not (self._is_first_epoch and self._data.cache)
        with closing(Meter(title, self._data.size, progress.position)) as meter:
            tally, is_stopped = self._steps(progress, meter)
        if not tally.samples:
            raise NonFiniteError(
                f"every batch of epoch {state.epochs + 1} was skipped. See the first one's warning"
            )
        record = {**tally.means(), **self._validate()}
        if state.full_update.is_all_or_nothing:
            record["skipped"] = progress.skipped
        record["seconds"] = perf_counter() - started
        event = {"epoch": state.epochs + 1, "step": state.steps, **record}
        with self._signals, self._engine.lock:
            if self._settings.patience is not None:
                self._judge(record[self._monitor], state.epochs + 1)
            state.epochs += 1
            progress.position = progress.skipped = progress.scored = 0
            progress.history.append(record)
            progress.has_ended = is_stopped
            if self._log is not None and not self._is_out_of_time:  # A resumed run logs the whole epoch.
                self._log.add(event)
        self._is_first_epoch = False
        self._epoch_seconds += [record["seconds"]] * is_typical
        more = 0 if is_stopped or self._is_out_of_patience() else last - state.epochs
        may_stop = self._settings.patience is not None
        left = time_left(self._epoch_seconds, more, may_stop, self._settings.deadline - monotonic())
        self._say(f"{title}  {describe(record)}  {left}".rstrip())
        answers = [hook(event) for hook in self._settings.on_epoch]
        progress.has_ended = is_stopped or any(answers)
        self._save_if_due()

    def _validate(self) -> dict[str, float]:
        if self._validation is None:
            return {}
        scores = self._engine.evaluator.score(self._validation.tracked("validating"), self._settings.metrics)
        return {f"val_{name}": value for name, value in scores.items()}

    def _steps(self, progress: Progress, meter: Meter) -> tuple[Tally, bool]:
        """Runs the rest of an epoch. Returns its totals, and whether a callback or the clock stopped it."""
        state, tally, first = self._state, Tally(self._engine.losses, progress), progress.position
        for batch in self._data.read(
            Epoch(self._engine.seed, state.epochs, self._settings.shuffle, progress.position)
        ):
            if progress.position > first and tally.samples and self._stops_for_time():
                return tally, True
            if progress.position and progress.settings["data"] != self._data.fingerprint:
                warn(f"{NOT_THE_SAME}: the iterable starts with another batch than it did", stacklevel=6)
            with self._signals, self._engine.lock:
                if (result := self._engine.step(batch)) is None:
                    progress.skipped += 1
                else:
                    tally.add(result, batch.size)
                progress.position += batch.size
                progress.settings["data"] = self._data.fingerprint
            meter.advance(batch.size, lambda: describe(tally.means()))
            if self._settings.on_step and result is not None:
                loss = sum(result.losses)
                event = {"epoch": state.epochs + 1, "step": state.steps, "loss": loss, "samples": batch.size}
                answers = [hook(event) for hook in self._settings.on_step]
                if any(answers):
                    return tally, True
            self._save_if_due()
        return tally, False

    def _stops_for_time(self) -> bool:
        """Saves for the last time if it does, so that the checkpoint knows nothing of an epoch that was cut short."""
        if monotonic() < self._settings.deadline:
            return False
        if self._schedule is not None:
            with self._signals, self._engine.lock:
                self._schedule.save()
        self._schedule, self._is_out_of_time = None, True
        self._say(f"out of time after step {self._state.steps:,}")
        return True

    def _save_if_due(self) -> None:
        if self._schedule is not None:
            with self._signals, self._engine.lock:
                self._schedule.save_if_due()

    def _save_after(self, reason: BaseException) -> None:
        if self._schedule is not None:
            try:
                with self._signals, self._engine.lock:
                    self._schedule.save()
            except Error as failure:
                cause = "" if str(failure) == str(reason) else f": {failure}"
                reason.add_note(f"The steps since the last checkpoint were not saved{cause or '.'}")
            else:
                self._say(
                    f"saved {self._schedule.path} after step {self._state.steps:,}; resume to go on from there"
                )

    def _judge(self, value: float, epoch: int) -> None:
        best, sign = self._state.best, 1 if higher_is_better(self._monitor, self._settings.metrics) else -1
        if best is None and isnan(value):
            raise DataError(
                f"{self._monitor} is NaN, so early stopping cannot follow it. Check the validation data"
            )
        if best is None or sign * value > sign * best.value:
            self._state.keep_as_best(Best(self._monitor, value, epoch))
        elif self._settings.keep is not None and self._settings.keep(value, best.value):
            self._state.keep_as_best(Best(self._monitor, best.value, epoch))

    def _is_out_of_patience(self) -> bool:
        best = self._state.best
        return best is not None and self._state.epochs - best.epoch >= (self._settings.patience or 0)

    def _return_to_best(self) -> int | None:
        if (best := self._state.best) is None:
            return None
        if best.epoch != self._state.epochs:
            progress = self._state.progress
            is_start = progress and self._state.epochs - best.epoch == len(progress.history)
            which = "the starting weights" if is_start else f"epoch {best.epoch}"
            self._say(
                f"back to {which}"
                + ("" if self._settings.keep else f", the best: {describe({best.monitor: best.value})}")
            )
        with self._signals, self._engine.lock:
            self._state.restore_best()
            if self._state.progress is not None and best.epoch != self._state.epochs:
                self._state.progress.has_ended = True  # The last epoch's weights are gone.
        return best.epoch

    def _say(self, line: str) -> None:
        if self._settings.progress:
            print(line, flush=True)
