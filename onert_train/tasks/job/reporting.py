"""Turns a result into the report's page."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from onert_train.tasks.job.job import Job
from onert_train.tasks.job.result import Result
from onert_train.training.trainer import Callback, Trainer

_MOST_POINTS = 400


class Curve(Callback):
    """Records the loss of the steps, averaged in ever longer stretches so that the points stay few."""

    def __init__(self, samples: int, start: Mapping[str, float]) -> None:
        self.samples, self.start = samples, start
        self.points: list[tuple[float, float]] = []
        self._stretch, self._losses, self._epoch, self._seen = 1, list[float](), 0, 0.0

    def on_step(self, trainer: Trainer, record: Mapping[str, float]) -> None:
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


def write_report(job: Job, result: Result, curve: Curve, illustration: str, path: Path) -> None:
    from onert_train import report

    folders = {each.parent for each in job.paths()}
    spellings = {str(each) for folder in folders for each in (folder, folder.absolute()) if each.name}

    def shown(text: str) -> str:
        """Leaves only the names of the run's files, since a report is passed on and a path holds the user's name."""
        for folder in sorted(spellings, key=len, reverse=True):
            text = text.replace(folder + os.sep, "")
        return job.listener.spell(text)

    model, history, comparison = result.trainer.engine.model, result.history, result.comparison
    written = " and ".join(map(str, result.written))
    outcome = f"Wrote {written}. It" if written else "Not saved. The model"
    run = report.Run(
        title=model.name,
        facts=[(fact.label, shown(fact.text)) for fact in result.facts],
        history=history,
        first_epoch=history.epochs.start,
        best_epoch=history.best_epoch,
        step_losses=curve.points,
        subject=result.subject,
        before=comparison.before,
        after=comparison.after,
        verdict=shown(result.not_written or f"{outcome} has {comparison}."),
        doubts=[shown(text) for text in (*result.doubts, *result.cautions)],
        start=curve.start if history.epochs.start == 1 else {},
        is_good=not (result.not_written or comparison.is_worse),
        classes=model.classes,
        confusion_before=comparison.before.confusion,
        confusion_after=comparison.after.confusion,
        bytes_by_kind=result.trainer.plan.bytes_by_kind,
        budget=job.options.memory_budget,
        peak_resident=_peak_resident(),
        samples=curve.samples,
        illustration=illustration,
        metrics=comparison.after.metrics,
    )
    report.write_report(run, path)
    job.fact("Report", str(path))


def _peak_resident() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
