"""The command's training loop, with its checkpoints and its answer to signals."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import numpy as np

from onert_train.compat.command.raw_data import Part
from onert_train.compat.experimental.train.metrics import CategoricalAccuracy
from onert_train.compat.stopwatch import Stopwatch
from onert_train.compat.training import Training
from onert_train.ir.errors import DataError, NonFiniteError

_SECONDS_BETWEEN_SAVES = 1.0


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number  # As a shell reports it.


class Epochs:
    def __init__(self, training: Training, checkpoint: Path | None, has_accuracy: bool) -> None:
        self._training, self._checkpoint, self._has_accuracy = training, checkpoint, has_accuracy
        self._signal, self._save_due, self._is_saved = 0, 0.0, False

    def run(self, count: int, training: Part, validation: Part) -> list[float]:
        """Prints a line for each epoch, and returns the milliseconds of its steps."""
        times = []
        with self._noting_signals():
            try:
                for epoch in range(1, count + 1):
                    scores, ms = self._pass(training, "")
                    self._save()
                    scores += self._pass(validation, "val_")[0] if validation.starts else []
                    times.append(ms)
                    pace = f"time: {ms / len(training.starts):.3f}ms/step"
                    print(f"Epoch {epoch}/{count}", pace, *scores, sep=" - ", flush=True)
            except (Interrupted, DataError, NonFiniteError):
                # The weights are those of the last good step.
                self._save()
                raise
        if self._signal:
            raise Interrupted(self._signal)
        return times

    def _pass(self, part: Part, prefix: str) -> tuple[list[str], float]:
        training, ms = self._training, 0.0
        accuracies = [CategoricalAccuracy() for _ in part.expected if self._has_accuracy]
        sums = np.zeros(len(part.expected))
        for inputs, expected in part.batches():
            if self._signal:
                raise Interrupted(self._signal)
            for at, output in enumerate(training.predict(inputs) if accuracies else ()):
                accuracies[at].update_state([output], [expected[at]])
            if prefix:
                sums += training.evaluate(inputs, expected)
                continue
            watch = Stopwatch()
            sums += training.step(inputs, expected)
            ms, self._is_saved = ms + watch.lap(), False
            if monotonic() >= self._save_due:
                self._save()
        scores = {
            "loss": list(sums / len(part.starts)),
            "categorical_accuracy": [x.result() for x in accuracies],
        }
        return [f"{prefix}{name}: {_by_output(values)}" for name, values in scores.items() if values], ms

    def _save(self) -> None:
        if self._checkpoint and not self._is_saved:
            self._training.save_checkpoint(self._checkpoint)
        self._is_saved, self._save_due = True, monotonic() + _SECONDS_BETWEEN_SAVES

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        """The step that is running ends first."""

        def note(number: int, _: object) -> None:
            self._signal = number

        is_main = threading.current_thread() is threading.main_thread()
        earlier = {each: signal.signal(each, note) for each in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for each, handler in earlier.items():
                signal.signal(each, handler)


def _by_output(values: list[float]) -> str:
    return " ".join(f"[{at}] {value:.4f}" for at, value in enumerate(values))
