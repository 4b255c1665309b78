"""Profiling mode's clocks. All times are in microseconds, taken after a warm-up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations
from math import inf
from random import Random
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from onert_train.backends.memory import Space
from onert_train.compiler.observer import Event, Observer
from onert_train.formats.state.exec_time import Key, transfer_key
from onert_train.ir import Array
from onert_train.training.scheduling.workload import Workload

HOST = "native"

_MOST_CALLS = 15
_LAYERS_SECONDS = 0.3
_TURN_SECONDS = 0.015
# What is this many times slower than the fastest, and has had this long to show otherwise, gets no more turns.
_HOPELESS_RATIO, _HOPELESS_SECONDS = 5, 0.3


class _LayerClock(Observer):
    # A layer that was fused into its neighbour would seem to cost nothing.
    needs_values = True

    def __init__(self) -> None:
        self.invocations: list[dict[int, float]] = []
        self._started = 0.0

    def before_run(self, kind: str, inputs: list[Array]) -> None:
        self.invocations.append(defaultdict(float))

    def before_layer(self, event: Event) -> None:
        self._started = perf_counter()

    def after_layer(self, event: Event) -> None:
        elapsed = perf_counter() - self._started
        # Permutes are timed as transfers.
        if event.backend != "builtin":
            self.invocations[-1][event.layer.position] += elapsed * 1e6


def time_layers(workload: Workload, backend: str) -> dict[int, float]:
    """Measures the time that a batch spends in each layer, by position, with all that it can run on `backend`."""
    clock, batches = _LayerClock(), []
    runner = workload.runner(workload.all_on(backend), "linear", [clock])

    def run() -> None:
        clock.invocations.clear()
        runner()
        # A session runs a large or odd batch in parts.
        batches.append(
            {at: sum(part.get(at, 0.0) for part in clock.invocations) for at in clock.invocations[0]}
        )

    run()
    _time_calls(run, _LAYERS_SECONDS)
    return {at: median(batch.get(at, 0.0) for batch in batches[1:]) for at in batches[-1]}


def time_transfers(workload: Workload) -> Iterator[tuple[Key, int, float]]:
    """Lists each size that the layers exchange, between each two backends that share no memory."""
    spaces = {HOST: None} | {name: backend.space for name, backend in workload.target.backends.items()}
    sizes = {edge.nbytes for layer in workload.layers for edge in layer.inputs}
    sizes.update(size for layer in workload.layers for size in layer.results)
    for source, destination in permutations(spaces, 2):
        if space_name(workload, source) != space_name(workload, destination):
            for size in sorted(sizes):
                move = partial(_time_transfer, spaces[source], spaces[destination], np.ones(size, np.uint8))
                # As in onert, the size counts the input and the output.
                yield (
                    transfer_key(source, destination),
                    2 * size,
                    median([move() for _ in range(_MOST_CALLS)][1:]),
                )


def space_name(workload: Workload, backend: str) -> str:
    return "" if backend == HOST else workload.target.space_of(backend)


def _time_transfer(source: Space | None, destination: Space | None, array: Array) -> float:
    # A new tensor each time, since a space may remember one that it has downloaded.
    tensor: Any = array
    if source is not None:
        tensor = source.upload(array)
        source.wait([tensor])
    started = perf_counter()
    on_host = tensor if source is None else source.download(tensor)
    if destination is None:
        array[...] = on_host
    else:
        destination.wait([destination.upload(on_host)])
    return (perf_counter() - started) * 1e6


def time_side_by_side(functions: Sequence[Callable[[], object]], rounds: int = 9) -> list[float]:
    """Times one call of each: the median of its best turn, since other load can only add to a time.

    They take turns in a changing order, because one's threads may still spin while the next one runs.
    """
    for function in functions:
        function()
    best, spent, random = [inf] * len(functions), [0.0] * len(functions), Random(0)
    for _ in range(rounds):
        for index in random.sample(range(len(functions)), len(functions)):
            if spent[index] < _HOPELESS_SECONDS or best[index] <= _HOPELESS_RATIO * min(best):
                times = _time_calls(functions[index], _TURN_SECONDS)
                best[index] = min(best[index], median(times))
                spent[index] += sum(times)
    return [seconds * 1e6 for seconds in best]


def _time_calls(function: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    while sum(times) < seconds and len(times) < _MOST_CALLS:
        started = perf_counter()
        function()
        times.append(perf_counter() - started)
    return times
