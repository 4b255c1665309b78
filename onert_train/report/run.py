"""What a report is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onert_train.ir import Array
from onert_train.metrics.base import MetricList


@dataclass(frozen=True)
class Run:
    title: str
    facts: Sequence[tuple[str, str]]  # An empty label continues the line before.
    history: Mapping[str, Sequence[float]]  # As `Trainer.fit` returns it.
    first_epoch: int  # Epochs are numbered from 1.
    best_epoch: int | None  # The one that early stopping restored.
    step_losses: Sequence[tuple[float, float]]  # (epochs done, counting on from first_epoch - 1; loss)
    subject: str  # What `before` and `after` were measured on.
    before: Mapping[str, float]
    after: Mapping[str, float]
    verdict: str
    is_good: bool
    classes: Sequence[str]
    confusion_before: Array | None  # [true, predicted]
    confusion_after: Array | None
    bytes_by_kind: Mapping[str, int]
    budget: int | None
    peak_resident: int | None
    samples: int  # Trained on in an epoch.
    doubts: Sequence[str] = ()  # Why the verdict may not hold.
    metrics: MetricList = ()  # Objects among them say which way their scores improve.
    illustration: str = ""  # The task's own section, with real samples.
    start: Mapping[str, float] = field(default_factory=dict)  # The validation scores before the first epoch.

    @property
    def epochs(self) -> range:
        return range(self.first_epoch, self.first_epoch + max(map(len, self.history.values()), default=0))
