"""Gathers what `--report` shows."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import onert_train as ot
from onert_train.cli.display import CAUTION, field
from onert_train.cli.results import Result
from onert_train.metrics.streaming import applies
from onert_train.training.fit.loop import History

_MOST_POINTS = 400


class Curve(ot.Callback):
    """The loss of the steps, averaged in ever longer stretches so that the points stay few."""

    def __init__(self, samples: int, start: Mapping[str, float]) -> None:
        self.samples, self.start = samples, start
        self.points: list[tuple[float, float]] = []
        self._stretch, self._losses, self._epoch, self._seen = 1, list[float](), 0, 0.0

    def on_step(self, trainer: ot.Trainer, record: Mapping[str, float]) -> None:
        if record["epoch"] != self._epoch:
            self._epoch, self._seen = int(record["epoch"]), 0
        self._seen += record["samples"]
        self._losses.append(record["loss"])
        if len(self._losses) == self._stretch:
            self.points.append(
                (self._epoch - 1 + self._seen / self.samples, sum(self._losses) / self._stretch)
            )
            self._losses.clear()
        if len(self.points) == _MOST_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points, self._stretch = [(b[0], (a[1] + b[1]) / 2) for a, b in pairs], 2 * self._stretch


def metrics(trainer: ot.Trainer, arguments: argparse.Namespace) -> list[str]:
    has_classes = any(applies("confusion", loss.kind) for loss in trainer.engine.losses)
    return ["confusion"] if arguments.report and has_classes else []


def write(
    arguments: argparse.Namespace,
    trainer: ot.Trainer,
    facts: Sequence[tuple[str, str]],
    history: History,
    curve: Curve,
    result: Result,
) -> None:
    from onert_train.report import Run, write_report

    model, before, after = trainer.engine.model, result.comparison.before, result.comparison.after
    outcome = (
        f"Wrote {' and '.join(map(str, result.written))}. It" if result.written else "Not saved. The model"
    )
    cautions = [text for label, text in facts if label == CAUTION]
    run = Run(
        title=model.name,
        facts=[(label, _without_folders(text, arguments)) for label, text in facts if label != CAUTION],
        history=history,
        first_epoch=history.epochs.start,
        best_epoch=history.best_epoch,
        step_losses=curve.points,
        subject=result.subject,
        before=before,
        after=after,
        verdict=_without_folders(result.refusal or f"{outcome} has {result.comparison}.", arguments),
        doubts=[_without_folders(text, arguments) for text in (*result.doubts, *cautions)],
        start=curve.start if history.epochs.start == 1 else {},
        is_good=not (result.refusal or result.comparison.is_worse),
        classes=model.classes,
        confusion_before=before.confusion,
        confusion_after=after.confusion,
        bytes_by_kind=trainer.plan.bytes_by_kind,
        budget=arguments.memory_budget,
        peak_resident=_peak_resident(),
        samples=curve.samples,
    )
    write_report(run, arguments.report)
    field("Report", str(arguments.report))


def _without_folders(text: str, arguments: argparse.Namespace) -> str:
    """Leave only the names of the run's files, since a report is passed on and a path holds the user's name."""
    folders = {path.parent for path in vars(arguments).values() if isinstance(path, Path)}
    spellings = {str(each) for folder in folders for each in (folder, folder.absolute()) if each.name}
    for folder in sorted(spellings, key=len, reverse=True):
        text = text.replace(folder + os.sep, "")
    return text


def _peak_resident() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
