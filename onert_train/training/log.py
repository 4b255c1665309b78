"""A run's log, in JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING

from onert_train.formats.files import append_line
from onert_train.training.loop import Callback

if TYPE_CHECKING:
    from onert_train.training.trainer import Trainer


class Log(Callback):
    """Adds a line for each epoch, so that a resumed run goes on in the same file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        append_line(path, b"")  # A place that cannot be written must not cost an epoch.

    def on_epoch(self, trainer: Trainer, record: Mapping[str, float]) -> None:
        numbers = {name: value if isfinite(value) else None for name, value in record.items()}
        line = {**numbers, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        append_line(self._path, json.dumps(line).encode() + b"\n")
