"""Epochs: the order of steps, validation, callbacks and early stopping."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import isnan
from time import perf_counter
from typing import TYPE_CHECKING

from onert_train.compiler.options import whole_number
from onert_train.executors.trainable import StepResult
from onert_train.ir.errors import DataError, NonFiniteError, OptionError
from onert_train.losses import Loss
from onert_train.training.feeds import Batch, Epoch, Feed
from onert_train.training.progress import EpochProgress, describe
from onert_train.training.scores import Scorer, Tally, score
from onert_train.training.state import State

if TYPE_CHECKING:
    from onert_train.training.trainer import Trainer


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


@dataclass(frozen=True)
class Loop:
    """One call of `fit`. Making it checks the settings."""

    trainer: Trainer  # For the callbacks.
    state: State
    step: Callable[[Batch], StepResult]
    lock: AbstractContextManager[object]
    losses: Sequence[Loss]
    data: Feed
    validation: Feed | None
    metrics: Sequence[str]
    callbacks: Sequence[Callback]
    patience: int | None
    monitor: str | None
    seed: int
    shuffles: bool
    is_shown: bool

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

    def run(self, epochs: int) -> History:
        state, history, first = self.state, History(), self.state.epochs + 1
        if state.best is not None and (self.patience is None or state.best.monitor != self._monitor):
            state.best = None  # It was another run's, which was interrupted.
        if self.is_shown and self.data.cache is not None:
            print(self.data.cache, flush=True)
        must_stop = self._is_out_of_patience()
        try:
            while state.epochs + 1 < first + epochs and not must_stop:
                record, must_stop = self._epoch(first + epochs - 1)
                for name, value in record.items():
                    history.setdefault(name, []).append(value)
                if self.patience is not None:
                    self._judge(record[self._monitor])
                told = {"epoch": state.epochs, "step": state.steps, **record}
                answers = [callback.on_epoch(self.trainer, told) for callback in self.callbacks]
                must_stop = must_stop or any(answers) or self._is_out_of_patience()
        except NonFiniteError:
            self._return_to_best()
            raise
        history.epochs, history.best_epoch = range(first, state.epochs + 1), self._return_to_best()
        return history

    def _epoch(self, last: int) -> tuple[dict[str, float], bool]:
        state = self.state
        number, tally, must_stop = state.epochs + 1, Tally(self.losses), False
        with EpochProgress(number, last, self.data.size, self.is_shown) as bar:
            started, batches = perf_counter(), self.data.read(Epoch(self.seed, state.epochs, self.shuffles))
            while not must_stop:
                with self.lock:  # Fetching a batch may run the frozen layers.
                    if (batch := next(batches, None)) is None:
                        break
                    result = self.step(batch)
                tally.add(result, batch.size)
                bar.advance(batch.size, tally.means)
                if self.callbacks:
                    told = {
                        "epoch": number,
                        "step": state.steps,
                        "loss": sum(result.losses),
                        "samples": batch.size,
                    }
                    answers = [callback.on_step(self.trainer, told) for callback in self.callbacks]
                    must_stop = any(answers)
            record = dict(tally.means())
            if self.validation is not None:
                with self.lock:
                    scores = score(self.validation.read(), self.losses, self.metrics)
                record.update({f"val_{name}": value for name, value in scores.items()})
            state.epochs = number
            record["seconds"] = perf_counter() - started
            bar.finish(record)
        return record, must_stop

    def _judge(self, value: float) -> None:
        from onert_train.training.metrics import higher_is_better

        best, sign = self.state.best, 1 if higher_is_better(self._monitor) else -1
        if best is None and isnan(value):
            raise DataError(
                f"{self._monitor} is NaN, so early stopping cannot follow it. Check the validation data"
            )
        if best is None or sign * value > sign * best.value:
            with self.lock:
                self.state.keep_as_best(self._monitor, value)

    def _is_out_of_patience(self) -> bool:
        best = self.state.best
        return best is not None and self.state.epochs - best.epoch >= (self.patience or 0)

    def _return_to_best(self) -> int | None:
        if (best := self.state.best) is None:
            return None
        if self.is_shown and best.epoch != self.state.epochs:
            print(f"back to epoch {best.epoch}, the best: {describe({best.monitor: best.value})}", flush=True)
        with self.lock:
            self.state.restore_best()
        return best.epoch
