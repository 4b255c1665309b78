"""Fits a new head on the frozen model's features, so that its first gradients do not wreck the layers below.

Kumar et al., "Fine-Tuning can Distort Pretrained Features and Underperform Out-of-Distribution" (2022).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from onert_train.adapt.head_search import kernel_axis
from onert_train.adapt.selectors import list_weights
from onert_train.compiler import output_activation
from onert_train.data import Dataset
from onert_train.files.resident import present_limit
from onert_train.formats.exporting.editor import BIAS, KERNEL
from onert_train.ir import FLOAT32, Array, Graph, Operation
from onert_train.model.model import Model
from onert_train.ops.matmul import MatMul
from onert_train.ops.window import Sliding
from onert_train.tasks.job.limit import new_kernel_values
from onert_train.tasks.recipe.logistic import fit_logistic
from onert_train.tasks.recipe.one_vs_rest import sigmoid_offset
from onert_train.tasks.recipe.pieces import Pieces
from onert_train.training.answers import few_of_each, outputs

_MOST_VALUES = 1 << 21  # Of features and logits. Later epochs see any samples that this leaves out.
_LEAST_PER_CLASS = 20
MOST_PIXELS = 1 << 13
_VECTORS, _VECTORS_IN_USE = 30, 10


class FittedHead(NamedTuple):
    weights: dict[str, Array]
    correct: Array  # For each sample that cross-validation tested: whether it was classed rightly.


def fit_head(
    model: Model, data: Dataset, class_weights: Array | None, runtime: Mapping[str, Any]
) -> FittedHead | None:
    """Fits the layer that `replace_head` or `add_classes` made. None unless each sample has one class."""
    labels, operands = data.class_numbers(), model.graph.operands
    added = [x for x in list_weights(model) if x.name in model.added and x.name.startswith((KERNEL, BIAS))]
    kernel = next((weight for weight in added if weight.kind == "kernel"), None)
    if labels is None or kernel is None:
        return None
    layer = _layer(model.graph, kernel.name)
    if isinstance(layer.op, Sliding) and layer.op.window.size != (1, 1):
        return None
    axis = kernel_axis(model.graph, layer)
    start = {weight.name: np.asarray(operands[weight.operand].real, FLOAT32) for weight in added}
    transposed = np.moveaxis(start.pop(kernel.name), axis, 0)
    rows, biases = transposed.reshape(len(transposed), -1), list(start)
    if model.changes.head_calls[-1]["function"] != "add_classes":
        rows = np.zeros_like(rows)
    elif not np.bincount(labels, minlength=len(rows)).all():
        return None  # The fit would silence the classes that have no samples.
    if len(rows) < 2:
        return None

    chosen = few_of_each(labels, max(_MOST_VALUES // sum(rows.shape) // len(rows), _LEAST_PER_CLASS))
    features = Pieces(_features(model, kernel.name, data.subset(chosen), runtime), beside=len(rows))
    if not all(np.isfinite(x).all() for _, x in features):
        return None  # Training names the sample.
    # Each class counts as much as it does in the whole data.
    counts, taken = (np.bincount(each, minlength=len(rows)) for each in (labels, labels[chosen]))
    shares = counts / np.maximum(taken, 1) * (1 if class_weights is None else class_weights)
    bias = np.sum([start[name].ravel() for name in biases], axis=0) if biases else None
    fit = fit_logistic(features, labels[chosen], shares, rows, bias)
    if biases and not rows.any() and output_activation(model.graph, model.graph.outputs[0]) == "sigmoid":
        logits = Pieces(x @ fit.kernel.T + fit.bias for _, x in features)
        fit = fit._replace(bias=fit.bias + sigmoid_offset(logits))
    weights = {kernel.name: np.moveaxis(fit.kernel.reshape(transposed.shape), 0, axis)}
    weights |= {name: (fit.bias / len(biases)).reshape(start[name].shape) for name in biases}
    return FittedHead(weights, fit.correct)


def fit_bytes(model: Model, data: Dataset) -> int:
    """Estimates the memory that fitting a new head holds: its features twice over, and the solver's vectors."""
    if not (values := new_kernel_values(model)):
        return 0
    if present_limit() < inf:  # Most of both waits on disk.
        return FLOAT32.itemsize * _VECTORS_IN_USE * values
    classes, rows = len(model.classes) or 2, data.size
    if data.class_numbers() is None:  # A segmenter's rows are some of its pixels.
        rows = min(rows * prod(data.y[0].sample_shape), MOST_PIXELS)
    features = min(rows * (values // classes + classes), _MOST_VALUES)
    return FLOAT32.itemsize * (2 * features + _VECTORS * values)


def _features(model: Model, kernel: str, data: Dataset, runtime: Mapping[str, Any]) -> Iterator[Array]:
    def below_head(graph: Graph) -> Graph:
        return replace(graph, outputs=_layer(graph, kernel).inputs[:1], state=()).pruned()

    # A head that is pooled afterwards is linear, so it may as well be pooled before.
    return (batch.mean(1, dtype=FLOAT32) for batch in outputs(model, data, runtime, below_head))


def _layer(graph: Graph, kernel: str) -> Operation:
    reached = graph.downstream(at for at, operand in enumerate(graph.operands) if operand.name == kernel)
    return next(
        x
        for x in graph.operations
        if isinstance(x.op, MatMul | Sliding) and reached.intersection(x.inputs[1:2])
    )
