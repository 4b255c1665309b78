"""Running scores, and their display."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from math import isnan, nan
from time import monotonic
from typing import Any

from onert_train.executors.trainable import StepResult
from onert_train.losses import Loss

_REFRESH_SECONDS = 0.1


class Scores:
    """The scores that all the samples so far would have had as one batch."""

    def __init__(self, losses: Sequence[Loss]) -> None:
        self._is_mean = [loss.reduction == "mean" for loss in losses]
        self._losses = [0.0] * len(losses)
        self._hits: dict[int, float] = {}
        self._samples = 0

    def add(self, result: StepResult, samples: int) -> None:
        for output, loss in enumerate(result.losses):
            self._losses[output] += loss * samples if self._is_mean[output] else loss
        for output, accuracy in result.accuracies.items():
            # The arg-max of NaNs is class 0, which would pass for a right answer.
            hits = nan if isnan(result.losses[output]) else accuracy * samples
            self._hits[output] = self._hits.get(output, 0.0) + hits
        self._samples += samples

    def means(self) -> dict[str, float]:
        losses = zip(self._losses, self._is_mean, strict=True)
        scores = {"loss": sum(loss / self._samples if is_mean else loss for loss, is_mean in losses)}
        for output, hits in self._hits.items():
            scores["accuracy" if len(self._hits) == 1 else f"accuracy_{output}"] = hits / self._samples
        return scores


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
