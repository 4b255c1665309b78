"""Classes that do not exclude each other, as a table's columns of 0 and 1 or its lists of names give them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np

from onert_train.compiler.training.logits import output_info
from onert_train.data import Dataset
from onert_train.data.naming import listed
from onert_train.ir import Array
from onert_train.ir.errors import DataError
from onert_train.ir.text import shortened
from onert_train.model.model import Model
from onert_train.tasks.job import reading
from onert_train.tasks.job.job import Job


def is_multi_label(job: Job, model: Model) -> bool:
    """Tells whether the labels are, or else whether the model was trained so and they could be."""
    labels = job.once(reading.Files, model).source.main.labels()
    if len(labels) != 1 or not labels[0].headings:
        return False
    return labels[0].is_multi_label or bool(model.preprocessing.get("multi_label"))


def adopt(job: Job, model: Model, data: Dataset) -> None:
    """Chooses the loss and the metric, and has the export say how its scores are read."""
    if "softmax" in (output_info(model.graph, model.graph.outputs[0]).activation or ""):
        raise DataError(
            f"samples in {data.y[0].origin} have several classes or none, but the model's softmax chooses exactly "
            "one. `new_head=True` gives each class a sigmoid. If a label such as 'a;b' is one class, "
            "add `label_separator='none'`."
        )
    job.options = job.options.with_defaults({"loss": "binary_crossentropy", "metrics": "f1"})
    data.preprocessing = {**data.preprocessing, "multi_label": True}
    counts = (f"{name} ({int(n):,})" for name, n in zip(data.classes, _counts(data), strict=True))
    job.fact("Classes", shortened(", ".join(counts), 400), "a sample may have any number of them")


def require_every_class(train: Dataset) -> None:
    if absent := [name for name, n in zip(train.classes, _counts(train), strict=True) if not n]:
        raise DataError(
            f"no training sample has {listed(absent, 5)}, so the model would learn never to give that. Add samples "
            "of every class, or use `new_head=True` for the data's classes alone; `force=True` goes on as it is."
        )


def _counts(data: Dataset) -> Array:
    return np.asarray(sum(chunk.sum(0, np.int64).ravel() for chunk in data.y[0].chunks()))


def rows(model: Model, batches: Iterable[list[Array]], top: int | None) -> Iterator[list[object]]:
    """Yields the classes whose probability is above a half, or else the `top` ones, and then each one's."""
    are_logits = output_info(model.graph, model.graph.outputs[0]).values != "probabilities"
    yield ["sample", "classes", *model.classes]
    samples = count()
    for [scores] in batches:
        for row in ((1 + np.tanh(scores / 2)) / 2 if are_logits else scores).reshape(len(scores), -1):
            chosen = np.argsort(-row, kind="stable")[:top] if top else np.flatnonzero(row > 0.5)
            yield [next(samples), ";".join(model.classes[at] for at in chosen), *row]
