"""The report's samples for an embedding: nearest neighbours before and after training."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onert_train.data import Dataset, SampleView
from onert_train.data.buckets import batch_of
from onert_train.ir import Array
from onert_train.model.model import Model
from onert_train.report import samples
from onert_train.report.markup import figure, section
from onert_train.tasks.embed.objective import has_mate
from onert_train.tasks.job.job import Job
from onert_train.tasks.mistakes import DRAWINGS, outputs
from onert_train.training.trainer import Trainer

_MOST_SEARCHED, _MOST_SHOWN = 1024, 6


def neighbours(
    job: Job,
    original: Model,
    trainer: Trainer,
    data: Dataset,
    vectors: Callable[[Sequence[SampleView], Array], Array],
) -> str:
    """Makes the section, if the samples can be drawn. `vectors` takes a batch's inputs and output."""
    if not (draw := next((each for each in DRAWINGS if each(job, data, 0)), None)):
        return ""
    data = data.subset(np.argsort(data.y[0][:], kind="stable")[:_MOST_SEARCHED])
    classes = data.y[0][:]

    def search(model: Model | None) -> tuple[Array, Array, Array]:
        parts, start = [], 0
        for [y] in outputs(trainer, data, model):
            parts.append(vectors(batch_of(data.x, slice(start, start := start + len(y))), y))
        units = np.concatenate(parts)
        cosines = np.where(np.eye(len(units), dtype=bool), -1, units @ units.T)
        found = cosines.argmax(1)
        return found, cosines.max(1), classes[found] == classes

    stages = {"Before": search(original), "After": search(None)}

    def compared(row: int) -> str:
        panels = [samples.panel(draw(job, data, row), "Query")]
        for stage, (found, cosines, is_right) in stages.items():
            caption = f"{stage}: {'a match' if is_right[row] else 'no match'}, cosine {cosines[row]:.2f}"
            panels.append(samples.panel(draw(job, data, found[row]), samples.judged(caption, is_right[row])))
        return samples.row(*panels)

    def shown(heading: str, is_chosen: Array) -> str:
        rows = np.flatnonzero(is_chosen & has_mate(classes))
        first = rows[np.argsort(-stages["After"][1][rows], kind="stable")][:_MOST_SHOWN]
        heading = f"{heading} ({len(first)} of {len(rows):,})"
        return figure(heading, samples.gallery(map(compared, first))) if len(rows) else ""

    before, after = (is_right for *_, is_right in stages.values())
    figures = [shown("Wrong after training", ~after), shown("Wrong before, and now right", ~before & after)]
    remark = "Each query stands beside its nearest other sample. Close mistakes often reveal wrong labels."
    return section("Nearest neighbours", remark, *figures) if any(figures) else ""
