"""Epochs: the order of steps, validation, callbacks, checkpoints and early stopping."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from math import isnan
from time import perf_counter
from typing import TYPE_CHECKING
from warnings import warn

from onert_train.compiler.options import whole_number
from onert_train.formats.state.checkpoint import Best, Progress
from onert_train.ir.errors import DataError, Error, NonFiniteError, OptionError
from onert_train.losses import Loss
from onert_train.metrics.streaming import higher_is_better
from onert_train.runtime.executors.trainable import StepResult
from onert_train.training.checkpoints.provenance import RunData
from onert_train.training.evaluation.scores import Scorer, Tally, score
from onert_train.training.fit.loaders import Batch, DataLoader, Epoch
from onert_train.training.fit.progress import EpochProgress, describe
from onert_train.training.fit.signals import Signals
from onert_train.training.state import State

if TYPE_CHECKING:
    from onert_train.training.checkpoints.autosave import Schedule
    from onert_train.training.fit.log import Log
    from onert_train.training.trainer import Trainer

_NOT_THE_SAME = "the run goes on, but not as an unbroken one would"


class Callback:
    """Watches `fit`. A method that returns True stops the run, once the epoch so far has been validated."""

    def on_step(self, trainer: Trainer, record: Mapping[str, float]) -> bool | None:
        """`record` has `epoch` and `step`, both from 1, and the batch's `loss` and `samples`."""
        return None

    def on_epoch(self, trainer: Trainer, record: Mapping[str, float]) -> bool | None:
        """`record` has `epoch`, `step`, and what the history gets."""
        return None


class History(dict[str, list[float]]):
    epochs = range(0)  # The number of each entry's epoch. A trainer counts them from 1, over all its runs.
    best_epoch: int | None = None  # With `patience`: the one whose weights the trainer ends with.


@dataclass(frozen=True, kw_only=True)
class Loop:
    """One call of `fit`. Making it checks the settings."""

    trainer: Trainer  # For the callbacks.
    state: State
    step: Callable[[Batch], StepResult | None]  # None if it skipped the batch.
    lock: AbstractContextManager[object]
    losses: Sequence[Loss]
    data: DataLoader
    validation: DataLoader | None
    metrics: Sequence[str]
    callbacks: Sequence[Callback]
    patience: int | None
    monitor: str | None
    baseline: bool  # The starting weights compete for the best.
    keep: (
        Callable[[float, float], bool] | None
    )  # Given a score and the best so far: whether its epoch is kept.
    schedule: Schedule | None
    log: Log | None
    seed: int
    settings: Mapping[str, str]  # Those of `Progress`, but for the data and the shuffling.
    shuffles: bool
    is_shown: bool
    _signals: Signals = field(default_factory=Signals)

    def __post_init__(self) -> None:
        if not isinstance(self.callbacks, Sequence) or not all(
            isinstance(x, Callback) for x in self.callbacks
        ):
            raise OptionError(f"callbacks must be a list of ot.Callback, but is {self.callbacks!r}")
        on_validation = [f"val_{name}" for name in Scorer(self.losses, self.metrics).names]
        if self.validation is None and (self.metrics or (self.patience and self._monitor in on_validation)):
            raise OptionError(
                f"{'metrics' if self.metrics else 'early stopping'} in fit needs validation data"
            )
        if self.patience is not None:
            whole_number("patience", self.patience, 1)
        elif self.monitor is not None:
            raise OptionError("monitor names the score for early stopping, which needs `patience` too")
        if self._monitor not in (known := [*Scorer(self.losses).names, *on_validation]):
            raise OptionError(
                f"there is no score {self.monitor!r} to monitor; choose from {', '.join(known)}"
            )

    @property
    def _monitor(self) -> str:
        return self.monitor or "val_loss"

    def run(self, epochs: int, is_resumed: bool, given: RunData) -> History:
        with self.lock:
            if is_resumed and (changed := self._changed_data(given)):
                warn(
                    f"the {changed} data has changed since the checkpoint, so a new run starts from its weights",
                    stacklevel=3,
                )
                self.state.restore_best()
                self.state.adopt({}, None, 0)  # A schedule that has run out would learn nothing.
            state, progress = self.state, self._progress(is_resumed, given)
            if epochs:
                state.provenance = given.added_to(state.provenance)
        last_epoch = state.epochs - len(progress.history) + epochs
        if state.best is not None and (self.patience is None or state.best.monitor != self._monitor):
            state.forget_best()  # It was another run's, which was interrupted.
        if self.data.cache is not None and state.epochs < last_epoch:
            self._say(str(self.data.cache))
        with self._signals.watching():
            try:
                if self.baseline and self.patience and not is_resumed and self._monitor.startswith("val_"):
                    scores = self._validate()
                    with self._signals, self.lock:
                        self._judge(scores[self._monitor], state.epochs)
                while state.epochs < last_epoch and not (progress.has_ended or self._is_out_of_patience()):
                    self._epoch(progress, last_epoch)
                with self.lock:
                    state.require_finite("the run has failed")
            except BaseException as reason:
                self._save_after(reason)
                if isinstance(reason, NonFiniteError):
                    self._return_to_best()
                raise
            if self.schedule is not None:
                # With the last weights, and the best beside them, so that more epochs can follow.
                with self._signals, self.lock:
                    self.schedule.save()
            records = progress.history
            names = dict.fromkeys(name for record in records for name in record)
            history = History(
                {name: [record.get(name, float("nan")) for record in records] for name in names}
            )
            history.epochs = range(state.epochs - len(records) + 1, state.epochs + 1)
            history.best_epoch = self._return_to_best()
        return history

    def _changed_data(self, given: RunData) -> str | None:
        state = self.state
        if given.is_other_data(state.provenance, state.progress):
            return "training"
        # The best epoch's score cannot be compared with scores on other samples.
        is_comparable = state.best is None or state.provenance.validation in ("", given.validation.whole)
        return None if is_comparable else "validation"

    def _progress(self, is_resumed: bool, given: RunData) -> Progress:
        """An epoch that was cut short goes on, if its samples come in the same order."""
        order = {"data": self.data.fingerprint, "shuffling": str(self.shuffles)}
        old, new = self.state.progress, Progress(self.seed, {**order, **self.settings})
        if old is not None:
            is_stream = self.data.size is None
            if is_stream and is_resumed:
                new.settings["data"] = old.settings.get("data", "")  # Its first batch will tell.
            changed = [name for name, value in new.settings.items() if old.settings.get(name) != value]
            goes_on = old.seed == self.seed and order.keys().isdisjoint(changed)
            goes_on &= not given.is_other_data(self.state.provenance, old)
            if changed and is_resumed:
                again = "" if goes_on or not old.position else f". Epoch {self.state.epochs + 1} starts again"
                warn(f"{_NOT_THE_SAME}, since these have changed: {', '.join(changed)}{again}", stacklevel=4)
            new = replace(old, settings=new.settings) if goes_on else new
            new.history, new.has_ended = (old.history, old.has_ended) if is_resumed else ([], False)
        self.state.progress = new
        return new

    def _epoch(self, progress: Progress, last: int) -> None:
        state, started = self.state, perf_counter()
        with EpochProgress(state.epochs + 1, last, self.data.size, progress.position, self.is_shown) as bar:
            tally, is_stopped = self._steps(progress, bar)
            if not tally.samples:
                raise NonFiniteError(
                    f"every batch of epoch {state.epochs + 1} was skipped. See the first one's warning"
                )
            record = {**tally.means(), **self._validate()}
            if state.full_update.is_all_or_nothing:
                record["skipped"] = progress.skipped
            record["seconds"] = perf_counter() - started
            told = {"epoch": state.epochs + 1, "step": state.steps, **record}
            with self._signals, self.lock:
                if self.patience is not None:
                    self._judge(record[self._monitor], state.epochs + 1)
                state.epochs += 1
                progress.position = progress.skipped = progress.scored = 0
                progress.history.append(record)
                progress.has_ended = is_stopped
                if self.log is not None:
                    self.log.add(told)
            bar.finish(record)
        answers = [callback.on_epoch(self.trainer, told) for callback in self.callbacks]
        progress.has_ended = is_stopped or any(answers)
        self._save_if_due()

    def _validate(self) -> dict[str, float]:
        scores = (
            score(self.validation.read(), self.losses, self.metrics, self.lock) if self.validation else {}
        )
        return {f"val_{name}": value for name, value in scores.items()}

    def _steps(self, progress: Progress, bar: EpochProgress) -> tuple[Tally, bool]:
        """The rest of an epoch, and whether a callback stopped it."""
        state, tally = self.state, Tally(self.losses)
        if progress.scored and len(progress.losses) == len(progress.hits) == len(self.losses):
            tally.sums, tally.hits, tally.samples = progress.losses, progress.hits, progress.scored
        progress.losses, progress.hits = tally.sums, tally.hits
        for batch in self.data.read(Epoch(self.seed, state.epochs, self.shuffles, progress.position)):
            if progress.position and progress.settings["data"] != self.data.fingerprint:
                warn(f"{_NOT_THE_SAME}: the iterable starts with another batch than it did", stacklevel=5)
            with self._signals, self.lock:
                if (result := self.step(batch)) is None:
                    progress.skipped += 1
                else:
                    tally.add(result, batch.size)
                progress.position, progress.scored = progress.position + batch.size, tally.samples
                progress.settings["data"] = self.data.fingerprint
            bar.advance(batch.size, tally.means)
            if self.callbacks and result is not None:
                loss = sum(result.losses)
                told = {"epoch": state.epochs + 1, "step": state.steps, "loss": loss, "samples": batch.size}
                answers = [callback.on_step(self.trainer, told) for callback in self.callbacks]
                if any(answers):
                    return tally, True
            self._save_if_due()
        return tally, False

    def _save_if_due(self) -> None:
        if self.schedule is not None:
            with self._signals, self.lock:
                self.schedule.save_if_due()

    def _save_after(self, reason: BaseException) -> None:
        if self.schedule is not None:
            try:
                with self._signals, self.lock:
                    self.schedule.save()
            except Error as failure:
                cause = "" if str(failure) == str(reason) else f": {failure}"
                reason.add_note(f"The steps since the last checkpoint were not saved{cause or '.'}")
            else:
                self._say(
                    f"saved {self.schedule.path} after step {self.state.steps:,}; resume to go on from there"
                )

    def _judge(self, value: float, epoch: int) -> None:
        best, sign = self.state.best, 1 if higher_is_better(self._monitor) else -1
        if best is None and isnan(value):
            raise DataError(
                f"{self._monitor} is NaN, so early stopping cannot follow it. Check the validation data"
            )
        if best is None or sign * value > sign * best.value:
            self.state.keep_as_best(Best(self._monitor, value, epoch))
        elif self.keep is not None and self.keep(value, best.value):
            self.state.keep_as_best(Best(self._monitor, best.value, epoch))

    def _is_out_of_patience(self) -> bool:
        best = self.state.best
        return best is not None and self.state.epochs - best.epoch >= (self.patience or 0)

    def _return_to_best(self) -> int | None:
        if (best := self.state.best) is None:
            return None
        if best.epoch != self.state.epochs:
            is_start = self.state.epochs - best.epoch == len(self.trainer.history)
            which = "the starting weights" if is_start else f"epoch {best.epoch}"
            self._say(
                f"back to {which}"
                + ("" if self.keep else f", the best: {describe({best.monitor: best.value})}")
            )
        with self._signals, self.lock:
            self.state.restore_best()
            if self.state.progress is not None and best.epoch != self.state.epochs:
                self.state.progress.has_ended = True  # The last epoch's weights are gone.
        return best.epoch

    def _say(self, line: str) -> None:
        if self.is_shown:
            print(line, flush=True)
