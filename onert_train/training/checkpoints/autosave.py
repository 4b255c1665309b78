"""Decides when a run is saved."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from time import monotonic

from onert_train.ir.arguments import parse_seconds
from onert_train.ir.errors import OptionError
from onert_train.training.state import TrainState


def previous(path: Path) -> Path:
    return Path(f"{path}.previous")


class Schedule:
    """Saves during `fit`: every so many steps, after so much time, or after each epoch.

    `save` is told where the file that it replaces goes.
    """

    def __init__(self, save: Callable[[Path], None], state: TrainState, path: Path, every: int | str) -> None:
        self._save, self._state, self.path = save, state, path
        self._keeps = previous(path)
        self._steps, self._seconds = parse_interval(every)
        self._saved, self._saved_at, self._has_saved = self._place, monotonic(), False

    @property
    def _place(self) -> tuple[int, int]:
        return self._state.steps, self._state.epochs

    def note_saved(self) -> None:
        self._saved, self._saved_at, self._has_saved = self._place, monotonic(), True

    def set_aside(self) -> None:
        """Keeps a damaged checkpoint under another name, so that it does not replace the sound one before it."""
        self._keeps = Path(f"{self.path}.refused")

    def save_if_due(self) -> None:
        (steps, epochs), state = self._saved, self._state
        if self._steps:
            is_due = state.steps // self._steps > steps // self._steps
        else:
            is_due = monotonic() - self._saved_at >= self._seconds if self._seconds else state.epochs > epochs
        if is_due:
            self.save()

    def save(self) -> None:
        if self._place != self._saved or not self._has_saved:
            self._save(self._keeps)
            self._keeps = previous(self.path)
            self.note_saved()


def parse_interval(every: object) -> tuple[int, float]:
    """Returns steps and seconds, of which at most one is above 0."""
    if isinstance(every, Integral) and not isinstance(every, bool) and int(every) > 0:
        return int(every), 0
    if seconds := parse_seconds(every):
        return 0, seconds
    if every != "epoch":
        raise OptionError(
            f"checkpoints are taken every so many steps, every '30s', '10min' or '2h', or every 'epoch', not {every!r}"
        )
    return 0, 0
