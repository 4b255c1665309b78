"""Asks a model, as it is, about a few samples of each class."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from math import sqrt
from typing import Any, TypeAlias

import numpy as np

from onert_train.compiler import output_activation
from onert_train.compiler.memory.limit import values_at_a_time, within_limit
from onert_train.compiler.target import Target
from onert_train.data import Dataset
from onert_train.data.batching import Samples
from onert_train.data.buckets import batch_of
from onert_train.data.classes import class_count
from onert_train.data.matching import tensor_specs
from onert_train.ir import Array, Graph
from onert_train.ir.errors import BudgetError, DataError, UnsupportedError
from onert_train.ir.progress import tracked
from onert_train.model.model import Model
from onert_train.ops.batching import model_batch_size
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.session import Predictor
from onert_train.runtime.specializations import Specializations

# A session's keywords, or predictors that are made already: a trainer's share its weights, arena and budget.
Runtime: TypeAlias = Mapping[str, Any] | Specializations[Predictor]

_BATCH = 16
_SAMPLES, _LEAST_PER_CLASS = 256, 8
_SURE = 0.75  # The mean recall from which a model's answers show its order.


def class_order(model: Model, data: Dataset, runtime: Runtime) -> tuple[str, ...] | None:
    """Orders the data's classes as an unnamed model's answers show. Returns None if it does not know them."""
    sample, labels = class_sample(data)
    try:
        answers = predictions(model, sample, runtime)
    except (UnsupportedError, BudgetError):
        return None  # Training explains it more fully.
    count = len(data.classes)
    outputs, recalls = matched_outputs(labels, answers, count)
    matched, found = recalls[np.arange(count), outputs], tuple(data.classes[at] for at in np.argsort(outputs))
    if matched.mean() >= _SURE and matched.min() > 0.5 and len(labels) >= 3 * count:
        return found
    knows_some = matched.mean() > (1 + 2 / count) / 3
    if knows_some and is_clearly_better(answers == outputs[labels], answers == labels):
        raise DataError(
            f"the model does not name its classes, and its answers do not show their order for sure: it is right "
            f"{matched.mean():.0%} of the time with {','.join(found):.200}, and "
            f"{recalls.trace() / count:.0%} in alphabetical order. Name them in the order of its output with "
            "`class_names` (Model.with_classes), or start afresh with `new_head=True`."
        )
    return None


def matched_outputs(labels: Array, answers: Array, count: int) -> tuple[Array, Array]:
    """Pairs each class with the output that answers for it. Returns those, and the recalls by [class, output]."""
    recalls = np.zeros((count, count))
    np.add.at(recalls, (labels, answers), 1 / np.bincount(labels)[labels])
    outputs, free = np.full(count, -1), np.ones(count, bool)
    # Greedily, and in the assumed order where nothing speaks against it.
    for at in np.argsort(-(recalls + 1e-9 * np.eye(count)), axis=None, kind="stable").tolist():
        label, output = divmod(at, count)
        if outputs[label] < 0 and free[output]:
            outputs[label], free[output] = output, False
    return outputs, recalls


def require_class_order(model: Model, data: Dataset, runtime: Runtime) -> None:
    """Refuses data whose assumed order of classes would swap a working model's outputs."""
    if model.classes or model.changes.head_calls or data.class_numbers() is None:
        return
    if not data.classes:
        _require_numeric_order(model, data, runtime)
    elif (order := class_order(model, data, runtime)) not in (None, data.classes):
        raise DataError(
            "the model does not name its classes, and its answers show that they are not in alphabetical order. "
            f"Load the data for model.with_classes({list(order or ())!r:.200})"
        )


def _require_numeric_order(model: Model, data: Dataset, runtime: Runtime) -> None:
    """Refuses numbered images if the model has 10 before 2, as Keras and torchvision sort their folders."""
    names = sorted(map(str, range(class_count(tensor_specs(model, "y")[0]))))
    if len(names) <= 10 or "resize" not in data.preprocessing:
        return
    sample, labels = class_sample(data)
    try:
        answers = predictions(model, sample, runtime)
    except (UnsupportedError, BudgetError):
        return
    if is_clearly_better(np.array(names, int)[answers] == labels, answers == labels):
        listed = f"{','.join(names[:30])}{',...' * (len(names) > 30)}"
        raise DataError(
            "the model's answers show that its classes are sorted as text, with 10 before 2, so training on their "
            f"numbers would swap its outputs. Name them in that order: `class_names={listed}` (Model.with_classes)."
        )


def predictions(model: Model, data: Dataset, runtime: Runtime) -> Array:
    """Returns the class that the model, as it is, gives each sample."""
    batches = (y.reshape(len(y), -1) for y in outputs(model, data, runtime))
    graph = model.graph
    threshold = 0.5 if output_activation(graph, graph.outputs[0]) == "sigmoid" else 0
    return np.concatenate([y.argmax(1) if y.shape[1] > 1 else (y[:, 0] > threshold) * 1 for y in batches])


def outputs(
    model: Model,
    data: Dataset,
    runtime: Runtime,
    cut: Callable[[Graph], Graph] = lambda graph: graph,
) -> Iterator[Array]:
    """Yields batches of the first output of the model, or of the part of it that `cut` leaves."""
    if isinstance(predictors := runtime, Mapping):
        factory = ExecutorFactory(within_limit(Target.parse(**predictors), model.graph))
        predictors = Specializations(
            model, lambda each: Predictor(each._replace(graph=cut(each.graph)), factory), factory
        )
    graph = cut(model.graph)
    values = max(abs(sum(y.size for y in graph.types(graph.outputs))) // model_batch_size(graph), 1)
    step = max(values_at_a_time(_BATCH * values) // values, 1)
    starts = range(0, data.size, step)
    for start in tracked(starts, "running the model", data.size, lambda at: min(step, data.size - at)):
        x = batch_of(data.x, slice(start, start + step))
        chosen = predictors.for_inputs(x)
        y = chosen.run(Samples((chosen.inputs, x)), step)[0]
        yield y.reshape(len(x[0]), -1, y.shape[-1])


def few_of_each(labels: Array, most: int) -> Array:
    """Returns up to `most` rows of each class, evenly spread."""
    classes = (np.flatnonzero(labels == label) for label in np.unique(labels))
    spread = [rows[np.linspace(0, len(rows) - 1, min(most, len(rows)), dtype=np.int64)] for rows in classes]
    return np.sort(np.concatenate(spread))


def class_sample(data: Dataset) -> tuple[Dataset, Array]:
    """Returns a few samples of each class, and their classes."""
    labels = data.class_numbers()
    assert labels is not None
    rows = few_of_each(labels, max(_SAMPLES // len(np.unique(labels)), _LEAST_PER_CLASS))
    return data.subset(rows), labels[rows]


def is_clearly_better(correct: Array, others: Array) -> bool:
    """Applies McNemar's test, at 2.5 standard deviations."""
    wins, losses = np.count_nonzero(correct & ~others), np.count_nonzero(others & ~correct)
    return bool(wins - losses > 2.5 * sqrt(wins + losses))
