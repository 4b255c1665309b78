"""The time and the peak memory of the command's phases."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

from onert_train.compat.watching import Stopwatch

_RULE = "=" * 35
_POLL_SECONDS = 0.1
_GAUGES = {"RSS": ("status", "VmRSS"), "HWM": ("status", "VmHWM"), "PSS": ("smaps_rollup", "Pss")}


class Phases:
    def __init__(self, polls_memory: bool) -> None:
        self._times: dict[str, float] = {}
        self._peaks: dict[str, dict[str, int]] = {gauge: {} for gauge in _GAUGES if polls_memory}

    @contextmanager
    def measuring(self, phase: str) -> Iterator[None]:
        watch, ended = Stopwatch(), Event()
        poller = Thread(target=self._poll, args=(phase, ended), daemon=True)
        if self._peaks:
            poller.start()
        try:
            yield
        finally:
            self._times[phase] = watch.lap()
            ended.set()
            if self._peaks:
                poller.join()

    def _poll(self, phase: str, ended: Event) -> None:
        is_last = False
        while not is_last:
            is_last = ended.wait(_POLL_SECONDS)
            for gauge, peaks in self._peaks.items():
                peaks[phase] = max(peaks.get(phase, 0), _kilobytes(*_GAUGES[gauge]))

    def report(self, epoch_times: Sequence[float]) -> str:
        lines = [_RULE, *(f"{phase:<12} takes {ms:.4f} ms" for phase, ms in self._times.items())]
        lines += [f"- {f'Epoch {number}':<12} takes {ms:.4f} ms" for number, ms in enumerate(epoch_times, 1)]
        for gauge, peaks in self._peaks.items():
            lines += [_RULE, gauge, *(f"- {phase:<12} takes {size} kb" for phase, size in peaks.items())]
        return "\n".join([*lines, _RULE])


def _kilobytes(file: str, field: str) -> int:
    """Reads a gauge from /proc, or returns 0 on a system without it."""
    with suppress(OSError):
        if found := re.search(rf"^{field}:\s*(\d+)", Path("/proc/self", file).read_text("latin-1"), re.M):
            return int(found[1])
    return 0
