"""Times functions in turns, since a machine's speed drifts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median
from time import perf_counter

# Long enough that most short calls find their own data in the cache and their own threads awake.
_TURN_SECONDS = 0.03


def median_seconds(
    functions: Sequence[Callable[[], object]], seconds: float, least_rounds: int = 3
) -> list[float]:
    """Returns the median time of a call of each, over about so many seconds in all. The caller warms them up."""
    times: list[list[float]] = [[] for _ in functions]
    turns, rounds, deadline = list(zip(functions, times, strict=True)), 0, perf_counter() + seconds
    while rounds < least_rounds or perf_counter() < deadline:
        for function, taken in turns:
            spent = 0.0
            while spent < _TURN_SECONDS:
                started = perf_counter()
                function()
                taken.append(perf_counter() - started)
                spent += taken[-1]
        turns.reverse()
        rounds += 1
    return [median(taken) for taken in times]
