"""Shares a job's time limit between the trials, the training and what must follow it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from time import monotonic

_FOR_TRIALS = 0.25  # Of the time that is left.
_MARGIN = 0.03  # Of the limit.


@dataclass
class Clock:
    limit: float = inf  # In seconds.
    started: float = field(default_factory=lambda: monotonic())
    reserved: float = 0  # For after the training.

    @property
    def left(self) -> float:
        return self.started + (1 - _MARGIN) * self.limit - monotonic()

    @contextmanager
    def rehearsing(self, times: int) -> Iterator[None]:
        """Reserves the time for doing the block's work so many more times."""
        before = monotonic()
        yield
        self.reserved += times * (monotonic() - before)

    def end_of_trials(self) -> float:
        return monotonic() + _FOR_TRIALS * self.left

    def for_training(self) -> float:
        """Returns seconds. A rehearsal also compiles, so it may claim too much: it gets at most half."""
        return max(self.left - self.reserved, self.left / 2, 1e-3)
