"""Counts each class's labels, and weighs the classes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from onert_train.data import Dataset
from onert_train.data.naming import listed
from onert_train.ir import Array
from onert_train.ir.errors import DataError
from onert_train.ir.text import shortened
from onert_train.losses import Loss
from onert_train.model.model import Model
from onert_train.ops.outputs import describe_output
from onert_train.tasks.job.job import Job

_RARE = 2  # Classes are weighed once one has so many times the samples of another.
_HEAVIEST = 50  # Against the commonest class. A stray label must not outweigh a whole batch.
_HEAVIEST_SOFTENED = 10

Weighing = Callable[[Array], Array | None]  # From the count of each class.


def choose_weights(job: Job, counted: Callable[[], Array], default: Weighing | None) -> Array | None:
    """Follows `class_weights`, or else the task's `default`, and states the result. None weighs all alike."""
    given = job.options.class_weights
    if isinstance(given, tuple):
        weights: Array | None = np.array(given)
    else:
        weigh = balanced_weights if given == "balanced" else default if given is None else None
        weights = weigh(counted()) if weigh else None
    if weights is not None:
        shown = shortened(", ".join(f"{weight:.3g}" for weight in weights))
        job.fact("", f"class weights {shown}", "`class_weights` changes them" * (given is None))
    return weights


def balanced_weights(counts: Array) -> Array:
    """Weighs classes so that each counts the same. A sample's mean weight stays 1, as does an absent class's."""
    present = counts > 0
    return np.where(present, counts.sum() / present.sum() / np.maximum(counts, 1e-30), 1)


def rare_class_weights(counts: Array) -> Array | None:
    """Weighs the rare classes up, or returns None if there are none."""
    return None if counts.max() < _RARE * counts[counts > 0].min() else _weights(counts, 1, _HEAVIEST)


def softened_weights(counts: Array) -> Array | None:
    """Goes half of the way. Mean IoU and AP count every class alike, but full balance would swell the small ones."""
    return _weights(counts, 0.5, _HEAVIEST_SOFTENED) if counts.any() else None


def _weights(counts: Array, power: float, heaviest: float) -> Array:
    weights = np.where(
        counts > 0, np.minimum((counts.max() / np.maximum(counts, 1e-30)) ** power, heaviest), 1
    )
    return np.asarray(weights * counts.sum() / (weights @ counts))


def refuse_absent(absent: Sequence[str], classes: int, noun: str) -> None:
    """Refuses to export a model that has forgotten classes, which held-out data without them cannot show."""
    if absent:
        raise DataError(
            f"the data has no {noun} of {len(absent):,} of the model's {classes:,} classes ({listed(absent, 5)}), "
            f"so training would make it forget them, and no score would show that. Add {noun} of every class, or use "
            "`new_head=True` for the data's classes alone; `force=True` goes on as it is."
        )


def has_one_class_each(model: Model, data: Dataset, loss: Loss) -> bool:
    shape = model.graph.operands[model.graph.outputs[0]].type.shape
    width = prod(shape[1:] or shape)
    is_row = width == 1 if loss.kind == "binary" else loss.kind == "categorical" and width in shape
    return len(data.y) == 1 and is_row


def class_counts(model: Model, data: Dataset, loss: Loss) -> Array:
    graph = model.graph
    axis = describe_output(graph, graph.outputs[0]).class_axis
    width = 2 if loss.kind == "binary" else graph.operands[graph.outputs[0]].type.shape[axis]
    counts = np.zeros(width)
    for chunk in data.y[0].chunks():
        if loss.kind == "binary":
            counts += (1 - chunk).sum(), chunk.sum()
        elif chunk.dtype.kind == "f" and chunk.ndim > 1 and chunk.shape[axis] == width:
            counts += np.moveaxis(chunk, axis, -1).reshape(-1, width).sum(0)
        else:
            counts += np.bincount(chunk.ravel().astype(np.int64).clip(0, width - 1), minlength=width)
    return counts
