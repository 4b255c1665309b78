"""Epochs: the order of steps, validation, callbacks and early stopping."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import isnan
from time import perf_counter
from typing import TYPE_CHECKING

from onert_train.ir.errors import OptionError
from onert_train.training.feeds import Epoch, Feed
from onert_train.training.progress import EpochProgress, describe
from onert_train.training.scores import Tally, score, score_names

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
    best_epoch: int | None = None  # With `patience`: the one whose weights the trainer ends with, from 1.


@dataclass(frozen=True)
class Loop:
    trainer: Trainer
    data: Feed
    validation: Feed | None
    metrics: Iterable[str]
    callbacks: Sequence[Callback]
    patience: int | None
    monitor: str
    seed: int
    shuffles: bool
    is_shown: bool

    def run(self, epochs: int) -> History:
        state, history = self.trainer._state, History()
        last = state.epochs + epochs
        known = score_names(self.trainer._losses)
        known += [
            f"val_{name}" for name in score_names(self.trainer._losses, self.metrics) if self.validation
        ]
        if self.patience is not None and self.monitor not in known:
            raise OptionError(
                f"there is no score {self.monitor!r} to monitor; choose from {', '.join(known)}"
            )
        if self.is_shown and self.data.cache is not None:
            print(self.data.cache, flush=True)
        must_stop = self._is_out_of_patience()
        while state.epochs < last and not must_stop:
            record, must_stop = self._epoch(last)
            for name, value in record.items():
                history.setdefault(name, []).append(value)
            if self.patience is not None:
                self._judge(record)
            told = {"epoch": state.epochs, "step": state.steps, **record}
            answers = [callback.on_epoch(self.trainer, told) for callback in self.callbacks]
            must_stop = must_stop or any(answers) or self._is_out_of_patience()
        if self.patience is not None and (best := state.best) is not None:
            history.best_epoch = best.epoch
            if self.is_shown and best.epoch != state.epochs:
                print(
                    f"back to epoch {best.epoch}, the best: {describe({best.monitor: best.value})}",
                    flush=True,
                )
            with self.trainer._lock:
                state.restore_best()
        return history

    def _epoch(self, last: int) -> tuple[dict[str, float], bool]:
        trainer, state = self.trainer, self.trainer._state
        number, tally, must_stop = state.epochs + 1, Tally(trainer._losses), False
        with EpochProgress(number, last, self.data.size, self.is_shown) as bar:
            started, batches = perf_counter(), self.data.read(Epoch(self.seed, state.epochs, self.shuffles))
            while not must_stop:
                with trainer._lock:  # Fetching a batch may run the frozen layers.
                    if (batch := next(batches, None)) is None:
                        break
                    result = trainer._step(batch)
                tally.add(result, batch.size)
                bar.advance(batch.size, tally.means)
                if self.callbacks:
                    told = {
                        "epoch": number,
                        "step": state.steps,
                        "loss": sum(result.losses),
                        "samples": batch.size,
                    }
                    answers = [callback.on_step(trainer, told) for callback in self.callbacks]
                    must_stop = any(answers)
            record = dict(tally.means())
            if self.validation is not None:
                with trainer._lock:
                    scores = score(self.validation.read(), trainer._losses, self.metrics)
                record.update({f"val_{name}": value for name, value in scores.items()})
            state.epochs = number
            record["seconds"] = perf_counter() - started
            bar.finish(record)
        return record, must_stop

    def _judge(self, record: Mapping[str, float]) -> None:
        from onert_train.training.metrics import higher_is_better

        state, value = self.trainer._state, record[self.monitor]
        best = state.best if state.best is not None and state.best.monitor == self.monitor else None
        sign = 1 if higher_is_better(self.monitor) else -1
        if not isnan(value) and (best is None or sign * value > sign * best.value):
            with self.trainer._lock:
                state.keep_as_best(self.monitor, value)

    def _is_out_of_patience(self) -> bool:
        state = self.trainer._state
        if self.patience is None or state.best is None or state.best.monitor != self.monitor:
            return False
        return state.epochs - state.best.epoch >= self.patience
