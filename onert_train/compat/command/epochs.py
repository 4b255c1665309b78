"""The command's training loop, with its checkpoints and its answer to signals."""

from __future__ import annotations

import signal
from pathlib import Path
from time import monotonic

import numpy as np

from onert_train.compat.command.raw_data import Split
from onert_train.compat.experimental.train.metrics import CategoricalAccuracy
from onert_train.compat.training import Training
from onert_train.compat.watching import Stopwatch
from onert_train.ir.errors import DataError, NonFiniteError
from onert_train.training.signals import Signals

_SECONDS_BETWEEN_SAVES = 1.0


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.status = 128 + number  # As a shell reports it.


class Epochs:
    def __init__(self, training: Training, checkpoint: Path | None, has_accuracy: bool) -> None:
        self._training, self._checkpoint, self._has_accuracy = training, checkpoint, has_accuracy
        self._signals, self._save_due, self._is_saved = Signals(), 0.0, False

    def run(self, count: int, training: Split, validation: Split) -> list[float]:
        """Prints a line for each epoch, and returns the milliseconds of its steps."""
        times = []
        with self._signals.watching((signal.SIGINT, signal.SIGTERM)):
            try:
                for epoch in range(1, count + 1):
                    scores, ms = self._pass(training, "")
                    self._save()
                    scores += self._pass(validation, "val_")[0] if validation.starts else []
                    times.append(ms)
                    pace = f"time: {ms / len(training.starts):.3f}ms/step"
                    print(f"Epoch {epoch}/{count}", pace, *scores, sep=" - ", flush=True)
            except (DataError, NonFiniteError):
                self._save()  # The weights are those of the last good step.
                raise
            except (KeyboardInterrupt, SystemExit) as stop:
                self._save()
                raise Interrupted(signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT) from None
        return times

    def _pass(self, split: Split, prefix: str) -> tuple[list[str], float]:
        training, ms = self._training, 0.0
        accuracies = [CategoricalAccuracy() for _ in split.expected if self._has_accuracy]
        sums = np.zeros(len(split.expected))
        for inputs, expected in split.batches():
            for at, output in enumerate(training.predict(inputs) if accuracies else ()):
                accuracies[at].update_state([output], [expected[at]])
            if prefix:
                sums += training.evaluate(inputs, expected)
                continue
            with self._signals:  # The step that is running ends first.
                watch = Stopwatch()
                sums += training.step(inputs, expected)
                ms, self._is_saved = ms + watch.lap(), False
            if monotonic() >= self._save_due:
                self._save()
        scores = {
            "loss": list(sums / len(split.starts)),
            "categorical_accuracy": [x.result() for x in accuracies],
        }
        return [f"{prefix}{name}: {_by_output(values)}" for name, values in scores.items() if values], ms

    def _save(self) -> None:
        with self._signals:
            if self._checkpoint and not self._is_saved:
                self._training.save_checkpoint(self._checkpoint)
            self._is_saved, self._save_due = True, monotonic() + _SECONDS_BETWEEN_SAVES


def _by_output(values: list[float]) -> str:
    return " ".join(f"[{at}] {value:.4f}" for at, value in enumerate(values))
