"""Shows how far a long piece of work has come, and the time left: as a bar on a terminal, and as lines in a log."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

Item = TypeVar("Item")

QUIET_SECONDS = 0.5  # Shorter work gets no bar.
LOG_SECONDS = 30.0  # Between the lines of a log.
_NOTE_SECONDS = 0.1

# Where progress is shown: the meters to close, so that no bar stands in the way of an error.
_meters: ContextVar[ExitStack | None] = ContextVar("meters", default=None)


@contextmanager
def showing(is_shown: bool) -> Iterator[None]:
    """Shows or hides the progress of all work that this thread starts inside the block."""
    with ExitStack() as meters:
        token = _meters.set(meters if is_shown and sys.stderr is not None else None)
        try:
            yield
        finally:
            _meters.reset(token)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


class Meter:
    """Counts up to `total`, if that is known. With `is_bound`, the work may end sooner."""

    def __init__(self, title: str, total: int | None, done: int = 0, is_bound: bool = False) -> None:
        self._title, self._total, self._first, self._done = title, total, done, done
        self._hedge = "at most" if is_bound else "about"
        self._started = self._noted = monotonic()
        self._is_shown = (meters := _meters.get()) is not None
        self._bar: Any = None
        if meters is not None and sys.stderr.isatty():
            from tqdm import tqdm

            known = f"{{percentage:3.0f}}%|{{bar}}| {{n_fmt}}/{{total_fmt}} {'at most ' * is_bound}{{remaining}} left"
            layout = f"{{desc}} {known if total else '{n_fmt} samples {elapsed}'}{{postfix}}"
            self._bar = tqdm(
                None,
                title,
                total,
                False,
                initial=done,
                bar_format=layout,
                dynamic_ncols=True,
                delay=QUIET_SECONDS,
            )
            meters.callback(self.close)

    def advance(self, count: int, note: Callable[[], str] = str) -> None:
        """Counts more work as done. `note` is asked only when there is something to show."""
        self._done += count
        pause = LOG_SECONDS if self._bar is None else _NOTE_SECONDS
        if self._is_shown and (now := monotonic()) - self._noted >= pause:
            self._noted = now
            if self._bar is None:
                print(f"{self._title}  {self._state(now)}  {note()}".rstrip(), file=sys.stderr, flush=True)
            else:
                self._bar.set_postfix_str(note(), refresh=False)
        if self._bar is not None:
            self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _state(self, now: float) -> str:
        if not self._total:
            return f"{self._done:,} samples"
        left = (now - self._started) * max(self._total - self._done, 0) / max(self._done - self._first, 1)
        return f"{self._done / self._total:.0%}, {self._hedge} {duration(left)} left"


def tracked(
    items: Iterable[Item], title: str, total: int | None, size: Callable[[Item], int] = lambda _: 1
) -> Iterator[Item]:
    """Yields the items, and counts each one's `size` once its reader is done with it."""
    with closing(Meter(title, total)) as meter:
        for item in items:
            yield item
            meter.advance(size(item))
