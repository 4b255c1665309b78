"""Reports how a run goes: on the terminal, and in a log."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from math import isfinite
from pathlib import Path
from time import monotonic
from typing import Any

from onert_train.files.atomic import append_line
from onert_train.training.evaluation.evaluator import shown_score

_REFRESH_SECONDS = 0.1


def describe(scores: Mapping[str, float]) -> str:
    def one(name: str, value: float) -> str:
        if name == "skipped":
            return f"skipped {value:.0f}"
        return (
            f"{value:.{1 if value >= 1 else 2}f} s"
            if name == "seconds"
            else f"{name} {shown_score(name, value)}"
        )

    return "  ".join(one(name, value) for name, value in scores.items())


class EpochProgress:
    """A bar while the epoch runs, on a terminal only, and then one line that stays."""

    def __init__(self, epoch: int, epochs: int, samples: int | None, done: int, shown: bool) -> None:
        self._title = f"epoch {epoch}/{epochs}"
        self._shown = shown
        self._bar: Any = None
        self._refreshed = 0.0
        if shown and sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {remaining} left{postfix}"
            if samples is None:
                layout = "{desc} {n_fmt} samples {elapsed}{postfix}"
            self._bar = tqdm(
                total=samples,
                initial=done,
                desc=self._title,
                leave=False,
                bar_format=layout,
                dynamic_ncols=True,
            )

    def __enter__(self) -> EpochProgress:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def advance(self, samples: int, scores: Callable[[], Mapping[str, float]]) -> None:
        if self._bar is None:
            return
        if monotonic() - self._refreshed > _REFRESH_SECONDS:
            self._refreshed = monotonic()
            self._bar.set_postfix_str(describe(scores()), refresh=False)
        self._bar.update(samples)

    def finish(self, record: Mapping[str, float]) -> None:
        self._close()
        if self._shown:
            print(f"{self._title}  {describe(record)}", flush=True)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Log:
    """Appends a line of JSON for each epoch, so that a resumed run goes on in the same file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        append_line(path, b"")  # A place that cannot be written must not cost an epoch.

    def add(self, record: Mapping[str, float]) -> None:
        numbers = {name: value if isfinite(value) else None for name, value in record.items()}
        line = {**numbers, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        append_line(self._path, json.dumps(line).encode() + b"\n")
