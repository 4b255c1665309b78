"""The `embed` task."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onert_train.compiler import output_activation
from onert_train.data import Dataset, SampleView
from onert_train.data.buckets import batch_of
from onert_train.data.dataset import assemble, scaled_inputs
from onert_train.data.kinds import Inputs, Split
from onert_train.data.matching import tensor_specs
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.text.inputs import input_roles, mask_name, takes_tokens
from onert_train.ir import FLOAT32, INT32, Array
from onert_train.ir.errors import DataError, OptionError
from onert_train.losses import Loss
from onert_train.metrics.base import MetricList
from onert_train.model.model import Model
from onert_train.tasks.embed.objective import ACCURACY, Contrastive, NeighbourAccuracy, has_mate
from onert_train.tasks.job import reading
from onert_train.tasks.job.facts import state_inputs
from onert_train.tasks.job.job import Job
from onert_train.tasks.task import DecidingScore, Recipe, Task
from onert_train.tasks.text import gives_sequence, reads_text, text_recipe
from onert_train.training.trainer import Trainer

_RECORD = "embedding"
_HELD_OUT = 0.2  # A held-out sample needs another of its class to be found.


class Embed(Task):
    name = "embed"
    data = "texts or images with a class each, or a table of pairs of texts"

    def allows(self, model: Model) -> bool:
        is_scores = model.classes or output_activation(model.graph, model.graph.outputs[0])
        return not is_scores and _gives_vectors(model)

    def fits(self, job: Job, model: Model) -> str:
        if job.options.new_head or job.options.add_classes or job.options.loss:
            return ""
        if _RECORD in model.preprocessing:
            return "the model was tuned for it"
        if not (reads_text(job, model) and _is_sequence(model)):
            return ""
        if job.purpose == "train" and not job.once(_inputs, model).targets:
            raise OptionError(
                "the model is an encoder, which has no classes. Add `new_head=True` for a classifier, "
                "or `task='embed'` to bring the vectors of each class together."
            )
        return "the model is an encoder of texts"

    def recipe(self, job: Job, model: Model) -> Recipe:
        recipe = text_recipe(job, model, 1e-4, 120) if reads_text(job, model) else Recipe()
        if job.purpose != "train" or job.options.validation is not None:
            return recipe
        split = {} if job.once(reading.Files, model).source.held_out else {"validation_split": _HELD_OUT}
        return replace(recipe, options={**recipe.options, **split})

    def attach(self, job: Job, model: Model) -> Model:
        if not self.allows(model):
            raise OptionError(
                f"`task='embed'` needs an output that is a vector of features, and no class scores, unlike {model!r}. "
                "Use a feature extractor, or choose the tensor that your application compares with `outputs`."
            )
        name = model.graph.operands[model.graph.outputs[0]].name
        how = "the mean over the tokens of " if _is_sequence(model) else ""
        job.fact("Embedding", f"{how}{name!r}, compared by cosine", "`outputs` changes it")
        return model.with_outputs([0]) if len(model.graph.outputs) > 1 else model

    def read(self, job: Job, model: Model) -> Dataset:
        source = job.once(reading.Files, model).source
        data, inputs = assemble(_with_classes(source.main), model, source.preprocessing)
        state_inputs(job, inputs, model)
        return data

    def read_held_out(self, job: Job, model: Model, train: Dataset) -> Dataset | None:
        return reading.read_held_out(job, model, train, _with_classes)

    def losses(self, job: Job, model: Model, data: Dataset) -> Sequence[Loss]:
        _asked(data, "the data", "Give several samples of each of several classes, or pairs")
        if job.options.batch_size < 4:
            raise OptionError(
                "`task='embed'` compares the samples of a batch, so `batch_size` must be 4 or more."
            )
        for name in sorted(job.options.given.keys() & {"loss", "class_weights", "label_smoothing"}):
            raise OptionError(f"`task='embed'` has a loss of its own. Leave out `{name}`.")
        job.fact("Loss", f"contrastive, over {len(np.unique(data.y[0][:])):,} classes or pairs")
        return [Contrastive(True, mask_name(model)) if _is_sequence(model) else Contrastive()]

    def metrics(self, job: Job, model: Model) -> MetricList:
        return [NeighbourAccuracy()]

    def deciding_score(self, job: Job, model: Model, held_out: Dataset, loss: Loss) -> DecidingScore:
        advice = "Give more samples, a larger `validation_split`, or 0 to train unchecked"
        return DecidingScore(ACCURACY, [_asked(held_out, "the held-out data", advice)])

    def record(self, job: Job, trainer: Trainer, data: Dataset) -> Mapping[str, Any]:
        return {_RECORD: "mean of tokens" if _is_sequence(trainer.engine.model) else "output"}

    def illustrate(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> str:
        from onert_train.tasks.embed.neighbours import neighbours

        return neighbours(job, original, trainer, data, lambda x, y: _vectors(original, x, y))

    def rows(self, job: Job, model: Model, batches: Iterable[list[Array]]) -> Iterator[list[object]]:
        def pooled() -> Iterator[list[Array]]:
            x, start = job.once(_inputs, model).x, 0
            for y, *_ in batches:
                yield [_vectors(model, batch_of(x, slice(start, start := start + len(y))), y)]

        return super().rows(job, model, pooled())


def _is_sequence(model: Model) -> bool:
    return gives_sequence(model) and takes_tokens(model)


def _gives_vectors(model: Model) -> bool:
    y = tensor_specs(model, "y")[0]
    return y.dtype.kind == "f" and (sum(size > 1 for size in y.sample_shape) == 1 or _is_sequence(model))


def _inputs(job: Job, model: Model) -> Inputs:
    source = job.once(reading.Files, model).source
    return scaled_inputs(source.main, model, source.preprocessing)


def _vectors(model: Model, x: Sequence[SampleView], y: Array) -> Array:
    """Returns a batch's unit vectors, as the loss makes them."""
    if _is_sequence(model):
        roles = input_roles(model)
        mask = x[roles.index("mask")][:] if "mask" in roles else np.ones(y.shape[:2])
        y = np.einsum("std,st->sd", y[:, : mask.shape[1]], mask.astype(FLOAT32))
    y = y.reshape(len(y), -1)
    return np.asarray(y / np.sqrt((y * y).sum(1, keepdims=True) + 1e-12))


def _with_classes(split: Split) -> Split:
    """Makes the labels a target of their own, since they are no positions in the model's output."""

    def inputs(model: Model, asked: Preprocessing) -> Inputs:
        found = split.inputs(model, asked)
        if found.targets:
            return found
        labels, *others = split.labels()
        if others or not labels.classes or np.prod(labels.stored.shape[1:]) != 1:
            raise DataError(f"{labels.origin}: `task='embed'` needs one class for each sample, or pairs.")
        classes = SampleView(labels.codes(), labels.origin, INT32, ())
        return found._replace(targets={"class": classes}, cautions=[*found.cautions, *labels.cautions])

    return split._replace(inputs=inputs, labels=list)


def _asked(data: Dataset, what: str, advice: str) -> int:
    """Counts the samples that have another of their class to find."""
    classes = data.y[0][:]
    if not (count := int(has_mate(classes).sum())) or len(np.unique(classes)) < 2:
        raise DataError(
            f"{what} has {'only one class' if count else 'no two samples of one class'}. {advice}."
        )
    return count
