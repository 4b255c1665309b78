"""Running scores, and their display."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from time import monotonic
from typing import Any

from onert_train.executors.trainable import StepResult

_REFRESH_SECONDS = 0.1


class Scores:
    """Means over samples, so that a short batch counts for its size."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._samples = 0

    def add(self, result: StepResult, samples: int) -> None:
        scores = {"loss": sum(result.losses)}
        for output, accuracy in result.accuracies.items():
            scores["accuracy" if len(result.accuracies) == 1 else f"accuracy_{output}"] = accuracy
        for name, score in scores.items():
            self._sums[name] = self._sums.get(name, 0.0) + score * samples
        self._samples += samples

    def means(self) -> dict[str, float]:
        return {name: total / self._samples for name, total in self._sums.items()}


def describe(scores: Mapping[str, float]) -> str:
    def one(name: str, value: float) -> str:
        if name == "seconds":
            return f"{value:.1f} s"
        return f"{name} {value:.2%}" if "accuracy" in name else f"{name} {value:#.4g}"

    return "  ".join(one(name, value) for name, value in scores.items())


class EpochProgress:
    """A bar while the epoch runs, on a terminal only, and then one line that stays."""

    def __init__(self, epoch: int, epochs: int, samples: int, shown: bool) -> None:
        self._title = f"epoch {epoch}/{epochs}"
        self._shown = shown
        self._bar: Any = None
        self._refreshed = 0.0
        if shown and sys.stderr is not None and sys.stderr.isatty():
            from tqdm import tqdm

            layout = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {remaining} left{postfix}"
            self._bar = tqdm(
                total=samples, desc=self._title, leave=False, bar_format=layout, dynamic_ncols=True
            )

    def __enter__(self) -> EpochProgress:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def advance(self, samples: int, scores: Scores) -> None:
        if self._bar is None:
            return
        if monotonic() - self._refreshed > _REFRESH_SECONDS:
            self._refreshed = monotonic()
            self._bar.set_postfix_str(describe(scores.means()), refresh=False)
        self._bar.update(samples)

    def finish(self, record: Mapping[str, float]) -> None:
        self._close()
        if self._shown:
            print(f"{self._title}  {describe(record)}", flush=True)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
