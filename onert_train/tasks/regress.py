"""Regression: each sample has real values."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.compiler import output_activation
from onert_train.data import Dataset
from onert_train.data.matching import sized_for
from onert_train.ir.errors import DataError
from onert_train.losses import Loss
from onert_train.model.model import Model
from onert_train.tasks.job import reading
from onert_train.tasks.job.job import Job
from onert_train.tasks.task import Recipe, Task, plain_losses


class Regress(Task):
    name = "regress"
    data = "a table, arrays or images, with real values in the output's shape for each sample"
    is_general = True

    def allows(self, model: Model) -> bool:
        return any(output_activation(model.graph, y) != "softmax" for y in model.graph.outputs)

    def fits(self, job: Job, model: Model) -> str:
        return "the output holds real values" if job.purpose == "predict" else "the labels are real values"

    def recipe(self, job: Job, model: Model) -> Recipe:
        # Whoever names this task means it, even for labels that are all 0 or 1.
        return Recipe({"loss": "mse"} if job.options.task else {})

    def losses(self, job: Job, model: Model, data: Dataset) -> Sequence[Loss]:
        if any(y.dtype.kind == "i" for y in data.y) and "loss" not in job.options.given:
            raise DataError(
                "`task='regress'` needs a value for each of the model's outputs, but the labels are classes."
            )
        return super().losses(job, model, data)


def has_real_labels(job: Job, model: Model) -> bool:
    """Tells whether the job's loss, given or inferred, is a regression's, on labels that are no classes."""
    data = job.once(reading.Files, model).assembled(model)[0]
    losses = plain_losses(job, sized_for(model, [x.shape for x in data.x]), data)
    return all(loss.kind in ("regression", None) for loss in losses) and data.class_numbers() is None
