"""Counts each class's labels, and weighs the classes."""

from __future__ import annotations

from math import prod

import numpy as np

from onert_train.data import Dataset
from onert_train.ir import Array
from onert_train.losses import Loss
from onert_train.model.model import Model
from onert_train.ops.outputs import describe_output

_RARE = 2  # Classes are weighed once one has so many times the samples of another.
_HEAVIEST = 50  # Against the commonest class. A stray label must not outweigh a whole batch.


def balanced_weights(counts: Array) -> Array:
    """Weighs classes so that each counts the same. A sample's mean weight stays 1, as does an absent class's."""
    present = counts > 0
    return np.where(present, counts.sum() / present.sum() / np.maximum(counts, 1e-30), 1)


def rare_class_weights(counts: Array) -> Array | None:
    """Weighs the rare classes up, or returns None if there are none."""
    if counts.max() < _RARE * counts[counts > 0].min():
        return None
    weights = np.where(counts > 0, np.minimum(counts.max() / np.maximum(counts, 1e-30), _HEAVIEST), 1)
    return np.asarray(weights * counts.sum() / (weights @ counts))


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
