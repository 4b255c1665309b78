"""Lets signals stop a run only where its state is whole."""

from __future__ import annotations

# What `signal` wraps. Its enums take ten times as long, which shows in a step of half a millisecond.
import _signal as signal  # type: ignore[import-not-found]
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import Any

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    """Defers a watched signal until the `with` block ends.

    Then, or at once outside a block, its usual handler runs. One that would end the process raises `SystemExit`.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._waiting: list[tuple[int, Any]] = []
        self._usual: dict[int, Any] = {}

    @contextmanager
    def watching(self, numbers: tuple[int, ...] = STOPPING) -> Iterator[Signals]:
        try:
            for number in numbers if current_thread() is main_thread() else ():
                if (usual := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    self._usual[number] = usual
                    signal.signal(number, self._handle)
            yield self
        finally:
            for number, usual in self._usual.items():
                signal.signal(number, usual)

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._waiting and not self._depth:
            waiting, self._waiting = self._waiting, []
            for each in waiting:
                self._handle(*each)

    def _handle(self, number: int, frame: Any) -> None:
        if self._depth:
            self._waiting.append((number, frame))
        else:
            _deliver(self._usual[number], number, frame)


class uninterrupted:
    """Holds back Ctrl-C until the block ends. Every step enters one, so it has no generator."""

    def __enter__(self) -> None:
        self._waiting: list[Any] = []
        self._usual = signal.getsignal(signal.SIGINT) if current_thread() is main_thread() else None
        if self._usual not in (signal.SIG_IGN, None):
            signal.signal(signal.SIGINT, lambda number, frame: self._waiting.append(frame))

    def __exit__(self, *exception: object) -> None:
        if self._usual not in (signal.SIG_IGN, None):
            signal.signal(signal.SIGINT, self._usual)
        for frame in self._waiting:
            _deliver(self._usual, signal.SIGINT, frame)


def _deliver(usual: Any, number: int, frame: Any) -> None:
    if not callable(usual):
        raise SystemExit(128 + number)
    usual(number, frame)
