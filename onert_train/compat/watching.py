"""Watches runs: with the observers that onert's configuration keys ask for, and with a stopwatch."""

from __future__ import annotations

import warnings
import weakref
from pathlib import Path
from time import monotonic, perf_counter

from onert_train.compat.config import Config
from onert_train.compiler.observer import Observer
from onert_train.ir.errors import Error, FileError
from onert_train.observers import Dump, Log, MinMax, Trace

_PROMPT_SAVES = 100


def checked_path(config: Config, switch: str, path: Path) -> Path:
    """Refuses to write through a link, which a package that was unpacked into the working folder could bring."""
    if config.is_on(switch) and config.is_from_package(switch) and path.is_symlink():
        raise FileError(f"the package's {switch} would write through the link {path}. Remove the link")
    return path


class _Ranges:
    def __init__(self, path: Path) -> None:
        self.observer, self._path = MinMax(), path.absolute()
        self._calls, self._is_saved, self._due = 0, True, 0.0

    def note_run(self) -> None:
        # The file is written whole, so saving every run would take quadratic time.
        self._calls, self._is_saved = self._calls + 1, False
        if self._calls <= _PROMPT_SAVES or monotonic() > self._due:
            self._save()

    def close(self) -> None:
        try:
            if not self._is_saved:
                self._save()
        except Error as error:
            warnings.warn(str(error), stacklevel=1)

    def _save(self) -> None:
        self._is_saved = True
        self.observer.save(self._path)
        self._due = monotonic() + 1


class Watchers:
    def __init__(self, config: Config) -> None:
        def file(path_key: str, switch: str, name: str) -> Path | None:
            if given := config.text(path_key):
                return Path(given)
            return checked_path(config, switch, config.workspace / name) if config.is_on(switch) else None

        self.observers: list[Observer] = []
        self._ranges: _Ranges | None = None
        if config.is_on("ONERT_LOG_ENABLE") or config.is_on("ENABLE_LOG"):
            self.observers.append(Log())
        if config.is_on("GRAPH_DOT_DUMP"):
            self.observers.append(Dump(config.workspace))
        if path := file("MINMAX_FILEPATH", "MINMAX_DUMP", "minmax.bin"):
            self._ranges = _Ranges(path)
            self.observers.append(self._ranges.observer)
            weakref.finalize(self, self._ranges.close)
        if path := file("TRACE_FILEPATH", "TRACING_MODE", "trace.chrome.json"):
            self.observers.append(Trace(path))

    def note_run(self) -> None:
        if self._ranges:
            self._ranges.note_run()


class Stopwatch:
    def __init__(self) -> None:
        self._start = perf_counter()

    def lap(self) -> float:
        """Returns the milliseconds since the start or the last lap."""
        start, self._start = self._start, perf_counter()
        return (self._start - start) * 1000
