"""What a fine-tuning run found out and made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onert_train.ir import Array
from onert_train.ir.text import count
from onert_train.training.evaluation.guard import Comparison
from onert_train.training.fit.loop import History
from onert_train.training.trainer import Trainer

_WIDE, _FEW = 0.05, 100  # An interval of accuracy that is worth stating, and a regression's samples.


class Fact(NamedTuple):
    label: str  # Empty where it adds to the fact before.
    value: str
    reason: str = ""  # Why it is so, or the option that changes it.

    @property
    def text(self) -> str:
        return f"{self.value}  ({self.reason})" if self.reason else self.value


@dataclass(frozen=True)
class Result:
    """The outcome of `finetune`."""

    task: str
    trainer: Trainer  # It holds the tuned weights.
    facts: Sequence[Fact]  # How the model and the data were understood, and what was chosen.
    cautions: Sequence[str]  # What may have been misunderstood.
    history: History
    comparison: Comparison  # `before` and `after`; the latter is the exported file's, if one was scored.
    is_held_out: bool  # Whether the comparison is on data that was not trained on.
    written: Sequence[Path]  # The export and the adapter.
    not_written: str = ""  # Why one that was asked for is missing.
    unit: str = "sample"  # What the comparison counts.

    @property
    def subject(self) -> str:
        """Says what the comparison was measured on."""
        kind = "held-out" if self.is_held_out else "training"
        return f"On {count(self.comparison.after.samples, f'{kind} {self.unit}')}"

    @property
    def doubts(self) -> list[str]:
        """Says why the scores may not hold in the application."""
        if not self.is_held_out:
            return ["No data was held out, so these scores do not show how the model does on new samples."]
        interval, samples = self.comparison.interval, self.comparison.after.samples
        few = f"With only {count(samples, f'held-out {self.unit}')}"
        if interval is None:
            return [f"{few}, these scores are rough."] if samples < _FEW else []
        low, high = interval
        doubt = f"{few}, the true accuracy may be anywhere from {low:.0%} to {high:.0%}."
        return [doubt] if high - low > _WIDE else []


class Predictions(NamedTuple):
    """A model's answers, which are computed as `rows`, `batches` or `masks` is read."""

    size: int
    name_of: Callable[[int], str]  # A sample's file, line or number.
    classes: Sequence[str]
    batches: Callable[[], Iterator[list[Array]]]  # The raw outputs, a few samples at a time.
    # A header, and then the task's rows. Each starts with its sample.
    rows: Callable[[], Iterator[list[object]]]
    masks: Callable[[], Iterable[bytes]] = tuple  # A segmenter's answers, as PNG files of the images' sizes.
