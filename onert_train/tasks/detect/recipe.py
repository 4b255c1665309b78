"""Which of a detector's layers train, and how new classes get their start."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onert_train.adapt.selectors import list_weights, select_weights
from onert_train.data import Dataset
from onert_train.formats.exporting.editor import BIAS, KERNEL
from onert_train.ir import Array
from onert_train.ir.types import ceil_div
from onert_train.losses import Loss
from onert_train.model.model import Model
from onert_train.ops.matmul import MatMul
from onert_train.ops.window import Sliding
from onert_train.optimizers import Adam, cosine_decay
from onert_train.tasks.job.job import Job
from onert_train.training.trainer import Trainer

_UPPER_SHARE = 0.5  # Of the arithmetic...
_CHEAP_WORK = 2e8  # ...or this many multiplications, so that a small model trains whole.
_FIT_RATE, _FIT_UPDATES, _FIT_SAMPLES = 3e-3, 300, 400


def upper_weights(model: Model) -> tuple[str, ...]:
    """Names the weights of the last layers, and of all in the later part of the model's arithmetic."""
    graph = model.graph.pruned()
    work = np.cumsum([graph.work(each) for each in graph.operations])
    frozen = work[-1] - max(_UPPER_SHARE * work[-1], _CHEAP_WORK)
    first = graph.operations[int(np.searchsorted(work, frozen))].origin.position
    last = _last_weights(model)
    return tuple(
        weight.name
        for weight in list_weights(model)
        if not weight.frozen_because
        and (weight.name in last or all(layer.position >= first for layer in weight.layers))
    )


def _last_weights(model: Model) -> set[str]:
    """Names the new weights, and those that no other layer's kernel follows."""
    graph, weights = model.graph.pruned(), [x for x in list_weights(model) if not x.frozen_because]
    layers = {layer.position for weight in weights if weight.kind == "kernel" for layer in weight.layers}
    feeding, inner = set[int](), set[int]()
    for operation in reversed(graph.operations):
        position = operation.origin.position
        if not feeding.isdisjoint(operation.outputs):
            feeding.update(operation.inputs)
            inner.add(position)
        elif position in layers and isinstance(operation.op, MatMul | Sliding):
            feeding.add(operation.inputs[0])
    last = (x for x in weights if not any(layer.position in inner for layer in x.layers))
    return {*(name for name in model.added if name.startswith((KERNEL, BIAS))), *(x.name for x in last)}


def fit_last_layers(job: Job, model: Model, train: Dataset, loss: Loss) -> Mapping[str, Array]:
    """Trains the class and box layers on frozen features, so that their first gradients do no harm below."""
    names = _last_weights(model) & {weight.name for weight in select_weights(model, job.trainable)}
    options = job.options
    if not names or options.resume:
        return {}
    rows = np.sort(np.random.default_rng(options.seed).permutation(train.size)[:_FIT_SAMPLES])
    plain = train.with_views(*([replace(view, augment=()) for view in side] for side in train)).subset(rows)
    batches = ceil_div(plain.size, options.batch_size)
    epochs = ceil_div(_FIT_UPDATES, batches)
    job.fact("First", f"fitting the last layers on the frozen features of {plain.size:,} image(s)")
    trainer = Trainer(
        model,
        loss=loss,
        optimizer=Adam(cosine_decay(_FIT_RATE, epochs * batches, warmup=10)),
        trainable=sorted(names),
        **options.pick("batch_size", "seed", "non_finite"),
        **job.resources,
    )
    trainer.fit(plain, epochs=epochs, progress=False, **options.pick("cache"))
    return trainer.engine.allowance.copies(trainer.engine.state.current_weights())
