"""Reports how a run goes: on the terminal, and in a log."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from math import inf, isfinite
from pathlib import Path

from onert_train.files.atomic import append_line
from onert_train.ir.progress import duration
from onert_train.training.evaluation.evaluator import shown_score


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


def time_left(seconds: Sequence[float], epochs: int, may_stop: bool, most: float = inf) -> str:
    """Estimates what `epochs` more will take, from the `seconds` of typical ones. Empty if there are none."""
    if not (seconds and epochs):
        return ""
    left = min(sum(seconds) / len(seconds) * epochs, most)
    return f"({'at most' if may_stop else 'about'} {duration(left)} left)"


class Log:
    """Appends a line of JSON for each epoch, so that a resumed run goes on in the same file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        append_line(path, b"")  # A place that cannot be written must not cost an epoch.

    def add(self, record: Mapping[str, float]) -> None:
        numbers = {name: value if isfinite(value) else None for name, value in record.items()}
        line = {**numbers, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        append_line(self._path, json.dumps(line).encode() + b"\n")
