"""The clock behind traces and profiles."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import perf_counter_ns
from typing import NamedTuple

from onert_train.compiler.observer import Event, Observer
from onert_train.ir import Array


class Span(NamedTuple):
    event: Event
    start: int  # In nanoseconds.
    end: int


class Timer(Observer, ABC):
    """Only reads the clock while a batch runs, and leaves all other work until it has ended."""

    def __init__(self) -> None:
        self._kind, self._run_start = "", 0
        self._spans: list[Span] = []
        # A backend runs one kernel at a time, so the Parallel executor's threads never share a key.
        self._starts: dict[str, int] = {}

    @abstractmethod
    def _record(self, kind: str, start: int, end: int, spans: Sequence[Span]) -> None: ...

    def before_run(self, kind: str, inputs: list[Array]) -> None:
        self._kind, self._run_start = kind, perf_counter_ns()

    def before_layer(self, event: Event) -> None:
        self._starts[event.backend] = perf_counter_ns()

    def after_layer(self, event: Event) -> None:
        end = perf_counter_ns()
        self._spans.append(Span(event, self._starts[event.backend], end))

    def after_run(self) -> None:
        end, spans, self._spans = perf_counter_ns(), self._spans, []
        self._record(self._kind, self._run_start, end, spans)
