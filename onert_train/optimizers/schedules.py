"""Learning-rate schedules: functions of the number of updates done."""

from __future__ import annotations

from collections.abc import Callable
from math import cos, pi
from typing import SupportsFloat, TypeAlias

from onert_train.ir.errors import OptionError
from onert_train.optimizers.settings import count, number, positive

Schedule: TypeAlias = Callable[[int], SupportsFloat]


def cosine_decay(peak: float, steps: int, warmup: int = 0, end: float = 0) -> Callable[[int], float]:
    """Rises from 0 to `peak` over `warmup` updates, then follows half a cosine to `end` at update `steps`."""
    return _rise_and_fall(peak, steps, warmup, end, lambda progress: (1 + cos(pi * progress)) / 2)


def linear_decay(peak: float, steps: int, warmup: int = 0, end: float = 0) -> Callable[[int], float]:
    """Rises from 0 to `peak` over `warmup` updates, then follows a line to `end` at update `steps`."""
    return _rise_and_fall(peak, steps, warmup, end, lambda progress: 1 - progress)


def exponential_decay(
    start: float, steps: int, rate: float, staircase: bool = False
) -> Callable[[int], float]:
    """Shrinks by the factor `rate` in every `steps` updates: smoothly, or all at once with `staircase`."""
    start, steps, rate = number("start", start), count("steps", steps, 1), positive("rate", rate)
    if rate > 1:
        raise OptionError(
            f"rate is the factor by which the learning rate shrinks, so at most 1, not {rate:g}"
        )
    return lambda done: start * rate ** (done // steps if staircase else done / steps)


def _rise_and_fall(
    peak: float, steps: int, warmup: int, end: float, height: Callable[[float], float]
) -> Callable[[int], float]:
    peak, end = number("peak", peak), number("end", end)
    steps, warmup = count("steps", steps, 1), count("warmup", warmup, 0)
    if warmup > steps:
        raise OptionError(f"the warm-up of {warmup} updates is part of `steps`, which is only {steps}")

    def schedule(done: int) -> float:
        if done < warmup:
            return peak * done / warmup
        return end + (peak - end) * height((done - warmup) / (steps - warmup)) if done < steps else end

    return schedule
