"""Writes runs in Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter_ns
from typing import Any

from onert_train.files.atomic import replacing
from onert_train.ir.arguments import whole_number
from onert_train.ir.text import layer_label
from onert_train.observers.paths import absolute_path
from onert_train.observers.timing import Span, Timer

_PROCESS, _RUNS = 1, "runs"
_ENDING = b"\n]}\n"


class Trace(Timer):
    """Appends each run to `path`, which is a complete trace between runs. Memory holds only the present run.

    Recording ends with the run that brings the file to `max_events` kernel calls.
    """

    def __init__(self, path: str | os.PathLike[str], *, max_events: int = 500_000) -> None:
        super().__init__()
        self._path = absolute_path(path)
        self._room = whole_number("max_events", max_events, 1)
        self._tracks: dict[str, int] = {}
        self._runs, self._origin = 0, perf_counter_ns()
        process = {"name": "process_name", "ph": "M", "pid": _PROCESS, "args": {"name": "onert_train"}}
        beginning = f'{{"traceEvents": [\n{json.dumps(process)}'.encode()
        with replacing(self._path) as file:
            file.write(beginning + _ENDING)
        self._length = len(beginning)

    def _record(self, kind: str, start: int, end: int, spans: Sequence[Span]) -> None:
        if self._room <= 0:
            return
        self._room -= max(len(spans), 1)
        records = self._span(_RUNS, kind, "run", start, end, {"run": self._runs})
        for event, begun, ended in sorted(spans, key=lambda span: span.start):
            details = {
                "layer": event.layer.name,
                "operations": ", ".join(event.operations),
                "inputs": ", ".join(map(str, event.inputs)),
                "outputs": ", ".join(map(str, event.outputs)),
            }
            name = f"{layer_label(event.layer)} {event.phase}"
            records += self._span(event.backend, name, event.phase, begun, ended, details)
        if self._room <= 0:
            mark = {"name": "max_events reached: later runs are left out", "ph": "i", "s": "p"}
            records.append({**mark, "pid": _PROCESS, "tid": self._tracks[_RUNS], "ts": self._time(end)})
        self._runs += 1
        self._append("".join(f",\n{json.dumps(record)}" for record in records).encode())

    def _span(
        self, track: str, name: str, category: str, start: int, end: int, details: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """Makes a complete event, after its track's name if the track is new."""
        is_new = track not in self._tracks
        place = {"pid": _PROCESS, "tid": self._tracks.setdefault(track, len(self._tracks) + 1)}
        naming = {"name": "thread_name", "ph": "M", **place, "args": {"name": track}}
        times = {"ts": self._time(start), "dur": (end - start) / 1000}
        event = {"name": name, "cat": category, "ph": "X", **place, **times, "args": details}
        return [naming, event] if is_new else [event]

    def _time(self, nanoseconds: int) -> float:
        return (nanoseconds - self._origin) / 1000

    def _append(self, records: bytes) -> None:
        try:
            self._write_ending(records)
            self._length += len(records)
        except OSError as error:
            # A full disk must cost neither the training run nor the part of the trace that was written.
            self._room = 0
            warnings.warn(f"the trace ends here: cannot write {self._path}: {error.strerror}", stacklevel=1)
            with suppress(OSError):
                self._write_ending(b"")

    def _write_ending(self, records: bytes) -> None:
        # In place, as a log is: replacing the file after each run would take quadratic time.
        with self._path.open("r+b") as file:
            file.seek(self._length)
            file.write(records + _ENDING)
            file.truncate()
            os.fsync(file.fileno())
