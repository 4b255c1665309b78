"""A run's log, in JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from math import isfinite
from pathlib import Path

from onert_train.files.atomic import append_line


class Log:
    """Adds a line for each epoch, so that a resumed run goes on in the same file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        append_line(path, b"")  # A place that cannot be written must not cost an epoch.

    def add(self, record: Mapping[str, float]) -> None:
        numbers = {name: value if isfinite(value) else None for name, value in record.items()}
        line = {**numbers, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        append_line(self._path, json.dumps(line).encode() + b"\n")
