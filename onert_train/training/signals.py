"""Lets Ctrl-C and SIGTERM stop a run only where its state is whole."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import current_thread, main_thread
from typing import Any

_USUAL = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Signals:
    """In a `with` block, a signal waits for the block's end. Elsewhere it raises at once."""

    def __init__(self) -> None:
        self._depth = 0
        self._waiting: int | None = None

    @contextmanager
    def watching(self) -> Iterator[Signals]:
        """Handlers that the application has set are left alone."""
        present = {number: signal.getsignal(number) for number in _USUAL if current_thread() is main_thread()}
        taken = {
            number: handler
            for number, handler in present.items()
            if handler == _USUAL[number] or isinstance(getattr(handler, "__self__", None), Signals)
        }
        try:
            for number in taken:
                signal.signal(number, self._handle)
            yield self
        finally:
            for number, handler in taken.items():
                signal.signal(number, handler)

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, kind: object, *details: object) -> None:
        self._depth -= 1
        if self._waiting is not None and not self._depth:
            number, self._waiting = self._waiting, None
            raise _exception(number)

    def _handle(self, number: int, frame: Any) -> None:
        if not self._depth:
            raise _exception(number)
        self._waiting = number


def _exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
