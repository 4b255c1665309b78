"""The task: new classes, a head fitted on frozen features, and then the whole model on augmented images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from onert_train.adapt.heads import replace_head
from onert_train.adapt.selectors import select_weights
from onert_train.data import Dataset
from onert_train.data.images.file import Frame, read_frame
from onert_train.data.kinds import Inputs, NoLabelError
from onert_train.data.masks.decoding import IGNORED
from onert_train.data.masks.encoding import as_png
from onert_train.data.masks.maps import ScoreMap
from onert_train.data.masks.source import MaskLabels, MaskPreprocessing
from onert_train.data.matching import sized_for
from onert_train.data.preprocessing import Preprocessing
from onert_train.ir import Array
from onert_train.ir.errors import BudgetError, DataError, OptionError
from onert_train.ir.text import shortened
from onert_train.losses import Loss
from onert_train.metrics.base import MetricList
from onert_train.model.model import Model
from onert_train.ops.outputs import describe_output
from onert_train.tasks.classify import with_more_classes
from onert_train.tasks.detect.task import Detect
from onert_train.tasks.job import reading
from onert_train.tasks.job.facts import state_inputs
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.optimizer import follows_recipe
from onert_train.tasks.recipe.class_weights import choose_weights, refuse_absent, softened_weights
from onert_train.tasks.segment.loss import PixelCrossentropy
from onert_train.tasks.segment.probe import Probe
from onert_train.tasks.task import DecidingScore, Recipe, Task
from onert_train.training.trainer import Trainer

_ALWAYS = ("crop", "brightness", "colour")
_RATES, _UPDATES, _MOST_EPOCHS = (1e-4, 3e-4, 1e-3, 3e-3), 400, 100
_REGIONS = 4  # An image's score is about as steady as that of so many independent samples.


class Segment(Task):
    name = "segment"
    data = "images/ and masks/, with a PNG of the same name for each image"

    def allows(self, model: Model) -> bool:
        # A detector's branches end in maps too.
        return ScoreMap.of(model) is not None and not Detect().allows(model)

    def fits(self, job: Job, model: Model) -> str:
        if job.purpose == "predict":
            is_known = len(model.classes) == _scores(model).classes or "mask_values" in model.preprocessing
            is_on_files = isinstance(job.options.data, Path)
            return "the output scores the classes of each pixel" * (is_known and is_on_files)
        try:
            return "the images have masks" * _has_masks(job.once(reading.Files, model))
        except NoLabelError:
            return ""  # An autoencoder needs none.

    def recipe(self, job: Job, model: Model) -> Recipe:
        return Recipe({"batch_size": 4}, _RATES, _MOST_EPOCHS, _MOST_EPOCHS, _UPDATES)

    def change_head(self, job: Job, model: Model) -> Model:
        _files(job, model)
        classes = reading.head_classes(job, model)
        if job.options.add_classes:
            return with_more_classes(job, model, classes, _scores(model).classes)
        return replace_head(model, classes, output=_scores(model).output, seed=job.options.seed)

    def attach(self, job: Job, model: Model) -> Model:
        tensor = _scores(model).tensor
        return model if tensor == 0 and len(model.graph.outputs) == 1 else model.with_outputs([tensor])

    def read(self, job: Job, model: Model) -> Dataset:
        files = _files(job, model)
        data, inputs = files.assembled(model)
        state_inputs(job, inputs, model)
        values = data.preprocessing["mask_values"]
        if not model.classes and len(files.source.classes) == len(values):
            data.classes = files.source.classes
        counts, names = _counts(data), _names(replace(model, classes=data.classes))
        shares = counts / max(total := data.size * int(np.prod(data.y[0].sample_shape)), 1)
        shown = (
            f"{values[at]} = {shortened(names[at])} ({shares[at]:.1%})"
            for at in np.flatnonzero(counts).tolist()
        )
        ignored = f"{1 - shares.sum():.1%} of the pixels are ignored" * bool(counts.sum() < total)
        job.fact("Classes", shortened(", ".join(shown), 500), ignored)
        if follows_recipe(job) and "augment" not in job.options.given:
            found = []
            with suppress(BudgetError):  # The trainer needs more, and names the figure for the whole job.
                found = _probe(job, model, data).symmetries(data)
            job.options = replace(job.options, augment=(*found, *_ALWAYS))
            how = ("neither mirrored nor turned", "mirrored, but not turned", "mirrored and turned")[
                len(found)
            ]
            job.fact("Symmetry", f"the images may be {how}", "measured on the data; `augment` overrides it")
        return data

    def check(self, job: Job, model: Model, train: Dataset) -> None:
        names = _names(model)
        absent = [names[at] for at in np.flatnonzero(_counts(train) == 0).tolist()]
        if job.options.pick("export", "save_adapter") and not job.options.new_head:
            refuse_absent(absent, len(names), "pixels")

    def losses(self, job: Job, model: Model, data: Dataset) -> Sequence[Loss]:
        options = job.options
        if options.loss:
            return super().losses(job, model, data)
        job.fact("Loss", "cross-entropy of each pixel")
        default = softened_weights if follows_recipe(job) else None
        weights: Any = choose_weights(job, partial(_counts, data), default)
        settings = options.pick("from_logits", "label_smoothing")
        return [PixelCrossentropy(class_weights=weights, ignore_label=IGNORED, **settings)]

    def metrics(self, job: Job, model: Model) -> MetricList:
        return ["mean_iou"]

    def initial_weights(self, job: Job, model: Model, train: Dataset, loss: Loss) -> Mapping[str, Array]:
        trained = {weight.name for weight in select_weights(model, job.trainable)}
        if not (job.options.new_head and trained.issuperset(model.added)):
            return {}
        job.fact("Head", f"new, for {len(model.classes)} classes, fitted on the frozen layers' features")
        return _probe(job, model, train).head(train, getattr(loss, "class_weights", None))

    def deciding_score(self, job: Job, model: Model, held_out: Dataset, loss: Loss) -> DecidingScore:
        return DecidingScore("mean_iou", [held_out.size * _REGIONS])

    def illustrate(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> str:
        from onert_train.tasks.segment.overlays import overlays

        # A new head has no answers of its own before training.
        before = None if job.options.new_head else original
        return overlays(before, trainer, data, _names(original), partial(_masks, original))

    def rows(self, job: Job, model: Model, batches: Iterable[list[Array]]) -> Iterator[list[object]]:
        """Yields the share of each image that each class covers."""
        scores, names, samples = _scores(model), _names(model), count()
        yield ["sample", *names]
        for outputs in batches:
            for mask in _masks(model, outputs[scores.output]):
                covered = np.bincount(mask.ravel(), minlength=len(names))
                yield [next(samples), *(covered / mask.size).astype(np.float32)]

    def masks(
        self, job: Job, model: Model, inputs: Inputs, batches: Iterable[list[Array]]
    ) -> Iterator[bytes]:
        from onert_train.report.samples import colour

        scores, layout = _scores(model), inputs.x[0].layout
        assert layout
        values = MaskPreprocessing.of(Preprocessing.parse(model.preprocessing)).mask_values or ()
        values = values if len(values) == scores.classes else tuple(range(scores.classes))
        resize = MaskPreprocessing.of(inputs.preprocessing).resize or "stretch"
        palette = np.array(
            [colour(values.index(x)) if x in values else (0, 0, 0) for x in range(IGNORED + 1)]
        )
        found = (mask for outputs in batches for mask in _masks(model, outputs[scores.output]))
        for sample, mask in enumerate(found):
            frame = read_frame(inputs.path_of(sample)) if inputs.path_of else Frame(*layout[:2], 1)
            yield as_png(mask, values, frame, resize, palette)


def _scores(model: Model) -> ScoreMap:
    if not (scores := ScoreMap.of(model)):
        raise OptionError(
            f"`task='segment'` needs a model that takes an image and scores each pixel, and {model.name} does not. "
            "If such scores lie within it, name them with `outputs`."
        )
    return scores


def _has_masks(files: reading.Files) -> bool:
    return any(isinstance(each, MaskLabels) for each in files.source.main.labels())


def _files(job: Job, model: Model) -> reading.Files:
    _scores(model)
    if not _has_masks(files := job.once(reading.Files, model)):
        raise DataError(
            "the data has no images with masks. Put them in images/ and masks/ under the same names, as in "
            "images/1.jpg and masks/1.png, or give the masks' folder as `labels`."
        )
    return files


def _probe(job: Job, model: Model, data: Dataset) -> Probe:
    return Probe(sized_for(model, [data.x[0].shape]), _scores(model).classes, job.resources, job.options.seed)


def _names(model: Model) -> Sequence[str]:
    classes = _scores(model).classes
    if classes == 2 and len(model.classes) == 1:
        return ["background", *model.classes]
    return model.classes if len(model.classes) == classes else list(map(str, range(classes)))


def _counts(data: Dataset) -> Array:
    """Counts each class's pixels."""
    counts = np.zeros(IGNORED + 1)
    for chunk in data.y[0].chunks():
        counts += np.bincount(chunk.ravel(), minlength=len(counts))
    return counts[: len(data.preprocessing["mask_values"])]


def _masks(model: Model, outputs: Array) -> Array:
    """Turns a batch of outputs into the class of each pixel."""
    found = _scores(model)
    if found.is_decided:
        return outputs.astype(int).clip(0, found.classes - 1)
    scores = found.layout.images(outputs)
    if found.layout.channels > 1:
        return np.asarray(scores.argmax(-1))
    are_shares = describe_output(model.graph, model.graph.outputs[found.output]).values == "probabilities"
    return (scores[..., 0] > (0.5 if are_shares else 0)).astype(int)
