"""Scores a model, or runs it, on data that is read as for training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple, cast
from warnings import warn

import numpy as np

from onert_train.compiler.memory.limit import values_at_a_time, with_outputs, within_limit
from onert_train.compiler.target import Target
from onert_train.data import SampleView
from onert_train.data.buckets import batch_of
from onert_train.data.matching import lost_levels, sized_for, tensor_specs
from onert_train.ir import Array, Shape
from onert_train.ir.errors import DataError
from onert_train.ir.progress import showing, tracked
from onert_train.metrics.streaming import applies
from onert_train.model.model import Model
from onert_train.ops.batching import model_batch_size
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.runtime.session import Session
from onert_train.tasks.job import limit
from onert_train.tasks.job.facts import state_model
from onert_train.tasks.job.job import Job, Listener, listener_for
from onert_train.tasks.job.options import EVALUATE, PREDICT, Options
from onert_train.tasks.job.result import Predictions
from onert_train.tasks.job.setup import one_or_each, open_model
from onert_train.tasks.table import choose_task
from onert_train.training.evaluation.evaluator import Evaluator
from onert_train.training.evaluation.scores import Scores

_BATCH_SAMPLES = 128
_BATCH_ELEMENTS = 1 << 20


class Evaluation(NamedTuple):
    scores: Scores
    classes: Sequence[str]  # In the order of `scores.confusion`. Empty if they have only numbers.


def evaluate(
    model: Any, data: Any, *, progress: bool = True, listener: Listener | None = None, **options: Any
) -> Evaluation:
    """Scores a model on labelled data. The keywords are the flags of `onert-train evaluate`."""
    given = Options.parse({"model": model, "data": data, **options}, EVALUATE)
    job = Job(given, listener_for(listener, progress), "evaluate")
    return limit.keep(job, lambda job: _evaluate(job, progress))


def _evaluate(job: Job, progress: bool) -> Evaluation:
    state_model(job, model := open_model(job))
    task = choose_task(job, model)
    model = task.attach(job, model)
    with showing(progress):
        samples = task.read(job, model)
    model = sized_for(model, [x.shape for x in samples.x])
    losses = task.losses(job, model, samples)
    metrics = [*job.options.metrics, *task.metrics(job, model)]
    metrics += ["confusion"] * applies("confusion", losses[0].kind)
    limit.settle(job)
    factory = ExecutorFactory(within_limit(Target.parse(**job.resources), model.graph))
    evaluator = Evaluator.of(model, one_or_each(losses), factory, job.options.batch_size)
    with showing(progress):
        scores = evaluator.evaluate(samples, metrics=metrics)
    scores.unit = task.unit
    return Evaluation(scores, samples.classes)


def predict(
    model: Any, data: Any, *, progress: bool = True, listener: Listener | None = None, **options: Any
) -> Predictions:
    """Runs a model on data that needs no labels. The keywords are the flags of `onert-train predict`."""
    given = Options.parse({"model": model, "data": data, **options}, PREDICT)
    job = Job(given, listener_for(listener, progress), "predict")
    return limit.keep(job, lambda job: _predict(job, progress))


def _predict(job: Job, progress: bool) -> Predictions:
    given = job.options
    task = choose_task(job, model := open_model(job))
    if own := task.predictions(job, model):
        limit.settle(job)
        return own
    with showing(progress):
        kind, inputs = task.read_inputs(job, model)
    if fault := lost_levels(inputs.x, inputs.preprocessing, model):
        warn(fault, stacklevel=2)
    if model.graph.state and not given.stream:
        job.fact("State", "reset for each sample", "`stream=True` carries it from one to the next")
    sized, total = sized_for(model, [x.shape for x in inputs.x]), len(inputs.x[0])
    limit.settle(job)
    if job.limit:
        values = sum(abs(prod(y.sample_shape)) for y in tensor_specs(sized, "y"))
        job.limit = with_outputs(job.limit, values, are_spelt=task.is_general)

    def batches() -> Iterator[list[Array]]:
        return _outputs(Session(model, keep_state=given.stream, **job.resources), sized, inputs.x)

    def rows() -> Iterator[list[object]]:
        found = task.rows(job, sized, batches())
        header = [kind, *next(found)[1:]]
        return chain([header], ([inputs.name_of(cast(int, row[0])), *row[1:]] for row in found))

    def masks() -> Iterator[bytes]:
        return task.masks(job, sized, inputs, batches())

    return Predictions(total, inputs.name_of, model.classes, batches, rows, masks)


def _padded(y: Array, shape: Shape) -> Array:
    return np.pad(y, [(0, 0), *((0, full - size) for full, size in zip(shape, y.shape[1:], strict=True))])


def _outputs(session: Session, model: Model, x: Sequence[SampleView]) -> Iterator[list[Array]]:
    """Yields the outputs for a few samples at a time, each with samples along axis 0."""
    total, graph = len(x[0]), model.graph
    if other := next((each for each in x if len(each) != total), None):
        raise DataError(
            f"{x[0].origin} has {total:,} samples, but {other.origin} has {len(other):,}. They must pair up."
        )
    model_batch, outputs = model_batch_size(graph), tensor_specs(model, "y")
    elements = sum(prod(each.sample_shape) for each in x) + sum(abs(prod(y.sample_shape)) for y in outputs)
    is_dynamic = any(type.is_dynamic for type in graph.types(graph.outputs))
    invocations = (
        1
        if is_dynamic
        else max(1, min(_BATCH_SAMPLES, values_at_a_time(_BATCH_ELEMENTS) // max(elements, 1)) // model_batch)
    )
    shapes_of_first = None
    step = invocations * model_batch
    for start in tracked(range(0, total, step), "predicting", total, lambda at: min(step, total - at)):
        batch = [each[:] for each in batch_of(x, slice(start, start + step))]
        size = len(batch[0])
        results = [y if y.shape[:1] == (size,) else y.reshape(size, -1) for y in session.run(batch)]
        if batch[0].shape[1:] != x[0].sample_shape:  # An output for each token gets its padding back.
            results = [_padded(y, spec.sample_shape) for y, spec in zip(results, outputs, strict=True)]
        found = [y.shape[1:] for y in results]
        if found != (shapes_of_first := shapes_of_first or found):
            raise DataError(
                f"the shapes of the model's outputs change at sample {start}, so they make no table. "
                "Choose outputs of a fixed shape with `outputs`, or call ot.Session for each sample."
            )
        yield results
