"""Shows how an epoch goes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

_REFRESH_SECONDS = 0.1


def shown_score(name: str, value: float) -> str:
    from onert_train.metrics.streaming import is_share

    return f"{value:.2%}" if is_share(name) else f"{value:#.4g}"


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
