"""Chooses the learning rate, lowers it when progress stalls, and says which epoch is kept."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from math import cos, inf, isfinite, pi
from time import monotonic

import numpy as np

from onert_train.data import Dataset
from onert_train.ir import Array
from onert_train.ir.errors import NonFiniteError
from onert_train.ir.progress import Meter, showing
from onert_train.ir.types import ceil_div
from onert_train.metrics.base import MetricList
from onert_train.metrics.streaming import higher_is_better
from onert_train.training.trainer import Callback, Trainer

RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
_FIRST_RATE = 1e-4
_TRIAL_BATCHES, _TRIAL_EPOCHS = 8, 3
_ENOUGH = 0.9  # Of the best trial's gain.

_WARMUP = 10  # Updates.
_DECAY, _PLATEAUS = 0.3, 3
_PLATEAU_STEPS, _PLATEAU_EPOCHS = 150, (2, 10)
_PROGRESS = 0.005  # Of the first epoch's score.


def choose_rate(
    make_trainer: Callable[[Callable[[int], float]], Trainer],
    rates: Sequence[float],
    data: Dataset,
    batch_size: int,
    seed: int,
    deadline: float = inf,
) -> float | None:
    """Finds the gentlest rate that, in a short trial, lowers the training loss nearly as much as any.

    Good rates differ a hundredfold between models. The held-out data has no say, so that it can judge the result.
    A trial that `time.monotonic` finds unfinished at the deadline does not count. None means that no
    rate was seen to help by then.
    """
    if len(rates) == 1:
        return rates[0]
    first = _nearest(rates, _FIRST_RATE)
    rows = np.random.default_rng(seed).permutation(data.size)[: _TRIAL_BATCHES * batch_size]
    sample = data.subset(np.sort(rows))
    # The trials are judged on augmented samples too, or those that learn them best would seem to do harm.
    judged = sample.with_views(*([view.for_epoch(seed, 0) for view in side] for side in sample))
    batches = ceil_div(sample.size, batch_size)
    epochs = _TRIAL_EPOCHS * _TRIAL_BATCHES // batches
    steps, losses, start = epochs * batches, dict[int, float](), list[float]()

    def trial(at: int) -> float:
        if monotonic() >= deadline:
            return inf
        rise = steps / 4
        trainer = make_trainer(
            lambda done: rates[at] * min((done + 1) / rise, abs(steps - done) / (steps - rise))
        )
        start[:] = start or [trainer.evaluate(judged)["loss"]]
        try:
            left = max(deadline - monotonic(), 1e-3)
            if trainer.fit(
                sample, epochs=epochs, callbacks=[counter], time_limit=left, progress=False
            ).is_out_of_time:
                return inf
            loss = trainer.evaluate(judged)["loss"]
        except NonFiniteError:
            loss = inf
        losses[at] = loss if isfinite(loss) else inf
        return losses[at]

    counter = _StepCounter(Meter("trying learning rates", steps * len(rates), is_bound=True))
    with closing(counter.meter), showing(False):
        for at in range(first, len(rates)):
            if not trial(at) <= 1.1 * min([*losses.values(), *start], default=0):
                break
        for at in reversed(range(first if losses else 0)):
            if min(losses, key=lambda each: (losses[each], each)) > at + 1:
                break
            trial(at)
    best = min(losses.values(), default=inf)
    if monotonic() >= deadline and not (start and best < start[0]):
        return None
    enough = best + (1 - _ENOUGH) * max(start[0] - best, 0)
    return rates[min((at for at, loss in losses.items() if loss <= enough), default=first)]


def untried_rate(rates: Sequence[float]) -> float:
    """Returns a rate that is safe without a trial. The first that is tried can wreck a transformer."""
    return rates[_nearest(rates, _FIRST_RATE / 10)]


def _nearest(rates: Sequence[float], rate: float) -> int:
    return int(np.abs(np.log(np.divide(rates, rate))).argmin())


class _StepCounter(Callback):
    def __init__(self, meter: Meter) -> None:
        self.meter = meter

    def on_step(self, trainer: Trainer, record: Mapping[str, float]) -> None:
        self.meter.advance(1)


def keeps_within_noise(
    is_share: bool, counts: Array, floor: float, slack: float = 0
) -> Callable[[float, float], bool]:
    """Prefers a later epoch unless it is worse than the best by a standard error, or worse than `floor` at all.

    On a few held-out samples the best score is mostly luck, and falls to an epoch that has not finished learning.
    `counts` are the held-out samples of each class that the score averages over.
    It is a share of them, or else a loss, which may be worse by `slack` too.
    """
    counts = counts[counts > 0]
    scale = float(np.sqrt((1 / counts).sum()) / len(counts))

    def keeps(score: float, best: float) -> bool:
        if not is_share:
            return score <= min(best * (1 + scale / 2) + slack, floor)
        # Even a perfect score may be a sample too high.
        error = max(scale * np.sqrt(max(best * (1 - best), 0)), 1.01 / (len(counts) * counts.min()))
        return bool(score >= max(best - error, floor))

    return keeps


class Plateaus(Callback):
    """A learning-rate schedule that falls whenever none of some scores improves, and can end the run.

    It is a function of the trainer's history, so a resumed run follows it too.
    """

    def __init__(
        self, rate: float, scores: Sequence[str], metrics: MetricList, steps_per_epoch: int, ends_run: bool
    ) -> None:
        self.history: Callable[[], Sequence[Mapping[str, float]]] = list
        self.horizon = inf  # The update by which the rate has fallen to 0, on a cosine.
        self.warmup: float = _WARMUP
        self._rate, self._scores, self._ends_run = rate, scores, ends_run
        self._signs = np.array([-1 if higher_is_better(name, metrics) else 1 for name in scores])
        self._patience = int(np.clip(ceil_div(_PLATEAU_STEPS, steps_per_epoch), *_PLATEAU_EPOCHS))
        self._counted = 0, 0  # The epochs that were looked at, and their plateaus.

    def __call__(self, updates: int) -> float:
        share = min((updates + 1) / self.warmup, 1) * (1 + cos(pi * min(updates / self.horizon, 1))) / 2
        return self._rate * share * _DECAY ** min(self._plateaus(), _PLATEAUS)

    def on_epoch(self, trainer: Trainer, record: Mapping[str, float]) -> bool:
        return self._ends_run and self._plateaus() >= _PLATEAUS

    def _plateaus(self) -> int:
        if len(history := self.history()) != self._counted[0] and history:
            scores = self._signs * [[record.get(name, np.nan) for name in self._scores] for record in history]
            best, waited, plateaus = np.full(len(self._signs), inf), 0, 0
            for score in scores:
                is_better = score < best - _PROGRESS * abs(scores[0])
                best, waited = np.where(is_better, score, best), 0 if is_better.any() else waited + 1
                if waited == self._patience:
                    waited, plateaus = 0, plateaus + 1
            self._counted = len(history), plateaus
        return self._counted[1]
