"""The detection task: each image has any number of boxes, and each box a class."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onert_train.data import Dataset
from onert_train.data.annotations.boxes import padded, placement
from onert_train.data.images.file import Frame, read_frame
from onert_train.data.images.source import ImagePreprocessing
from onert_train.data.kinds import Inputs
from onert_train.data.naming import ClassIndex
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import stretches
from onert_train.ir import Array
from onert_train.ir.errors import DataError, OptionError, UnsupportedError
from onert_train.ir.text import shortened
from onert_train.losses import Loss
from onert_train.metrics.base import MetricList
from onert_train.metrics.detection import AveragePrecision
from onert_train.model.metadata import is_background
from onert_train.model.model import Model
from onert_train.tasks.detect.family import Detector
from onert_train.tasks.detect.recipe import fit_last_layers, upper_weights
from onert_train.tasks.detect.ssd import Ssd
from onert_train.tasks.detect.yolo import Yolo
from onert_train.tasks.job import reading
from onert_train.tasks.job.job import Job
from onert_train.tasks.recipe.class_weights import choose_weights, refuse_absent, softened_weights
from onert_train.tasks.task import DecidingScore, Recipe, Task
from onert_train.training.trainer import Trainer

FAMILIES: Sequence[type[Detector]] = (Ssd, Yolo)

_LEAST_LISTED = 0.25  # The score from which `predict` lists a box.


class Detect(Task):
    name = "detect"
    data = "images with boxes, as Pascal VOC XML, COCO JSON or YOLO text"

    def allows(self, model: Model) -> bool:
        return any(family.of(model) for family in FAMILIES)

    def fits(self, job: Job, model: Model) -> str:
        is_on_files = isinstance(job.options.data, Path) and not job.options.pick("loss", "outputs")
        return f"the model is a detector of the {_recognised(job, model).name} family" * is_on_files

    def recipe(self, job: Job, model: Model) -> Recipe:
        detector = job.once(_recognised, model)
        options = {"annotations": "auto", "batch_size": 8, **detector.options}
        if job.purpose == "train":
            options["augment"] = ("flip", "shift", "crop", "brightness")
        return Recipe(options, rates=detector.rates, most_epochs=40, updates=300)

    def change_head(self, job: Job, model: Model) -> Model:
        detector, names = job.once(_recognised, model), reading.head_classes(job, model)
        new = job.once(_new_classes, model)
        if job.options.add_classes:
            if not model.classes:
                raise OptionError("the model does not name its classes. Name them with `class_names`.")
            if not new:
                raise OptionError("`add_classes=True` finds no class that the model lacks. Leave it out.")
            names = (*model.classes, *new)
        kept = f", of which the model knows {len(names) - len(new):,}" * (len(new) < len(names))
        job.fact("Head", f"new, for {len(names):,} class(es){kept}")
        model = detector.with_classes(model, names, job.options.seed)
        job.memo[_recognised] = _recognised(job, model)
        return model

    def attach(self, job: Job, model: Model) -> Model:
        model = model.with_outputs(job.once(_recognised, model).outputs)
        if job.purpose == "train" and not (job.options.lora or model.is_adapted):
            job.options = job.options.with_defaults({"trainable": upper_weights(model)})
        return model

    def read(self, job: Job, model: Model) -> Dataset:
        data = super().read(job, model)
        counts = _box_counts(job, model, data)
        shown = (f"{_name(model, at)} ({counts[at]:,})" for at in np.flatnonzero(counts).tolist())
        job.fact("Classes", shortened(", ".join(shown), 200))
        return data

    def read_held_out(self, job: Job, model: Model, train: Dataset) -> Dataset | None:
        if (held_out := super().read_held_out(job, model, train)) is not None:
            most = max(data.y[0].sample_shape[0] for data in (train, held_out))
            for data in (train, held_out):  # One loss serves both.
                data.y[0] = padded(data.y[0], most)
        return held_out

    def check(self, job: Job, model: Model, train: Dataset) -> None:
        if not Preprocessing.parse(train.preprocessing).has_scaling and train.x[0].dtype.kind == "f":
            raise DataError(
                "the model does not say how its pixels are scaled. Give the scaling that your application uses: "
                "`scale=2/255` `offset=-1` for most SSD models, `scale=1/255` for 0 to 1, or `scale=1` for none."
            )
        counts = _box_counts(job, model, train)
        absent = [_name(model, at) for at in np.flatnonzero(counts == 0).tolist()]
        absent = [name for name in absent if not is_background(name)]
        if job.options.pick("export", "save_adapter") and not job.options.new_head:
            refuse_absent(absent, len(counts), "boxes")

    def losses(self, job: Job, model: Model, data: Dataset) -> Sequence[Loss]:
        if unused := job.options.pick("loss", "label_smoothing", "from_logits").keys() & job.options.given:
            raise OptionError(f"a detector has a loss of its own. Leave out `{min(unused)}`.")
        detector, default = job.once(_recognised, model), softened_weights if job.purpose == "train" else None
        job.fact("Loss", f"{detector.name}'s, on boxes and classes")
        weights = choose_weights(job, partial(_box_counts, job, model, data), default)
        weights = np.ones(detector.classes) if weights is None else weights
        if len(weights) != detector.classes:
            raise OptionError(f"`class_weights` needs {detector.classes} numbers, one for each class.")
        return [detector.loss(weights, data.y[0].sample_shape[0])]

    def metrics(self, job: Job, model: Model) -> MetricList:
        return [AveragePrecision(partial(_detections, job.once(_recognised, model)))]

    def initial_weights(self, job: Job, model: Model, train: Dataset, loss: Loss) -> Mapping[str, Array]:
        return fit_last_layers(job, model, train, loss) if job.memo.get(_new_classes) else {}

    def deciding_score(self, job: Job, model: Model, held_out: Dataset, loss: Loss) -> DecidingScore:
        return DecidingScore("AP", _box_counts(job, model, held_out).tolist())

    def illustrate(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> str:
        from onert_train.tasks.detect.drawing import drawn_boxes

        decode = partial(_detections, job.once(_recognised, original))
        return drawn_boxes(None if job.options.new_head else original, trainer, data, decode)

    def read_inputs(self, job: Job, model: Model) -> tuple[str, Inputs]:
        return job.once(super().read_inputs, model)

    def rows(self, job: Job, model: Model, batches: Iterable[list[Array]]) -> Iterator[list[object]]:
        yield ["sample", "class", "score", "left", "top", "right", "bottom"]
        # Recognised anew, since a dynamic size is settled by now.
        detector, (_, inputs) = _recognised(job, model), self.read_inputs(job, model)
        settings, layout = ImagePreprocessing.of(inputs.preprocessing), inputs.x[0].layout
        assert layout
        images = (outputs for batch in batches for outputs in zip(*batch, strict=True))
        for sample, found in enumerate(map(detector.listed, images)):
            frame = read_frame(inputs.path_of(sample)) if inputs.path_of else Frame(*layout[:2], 1)
            scale, offset = placement(frame, layout[:2], settings.resize or "stretch")
            kept = found[: job.options.top] if job.options.top else found[found[:, 5] >= _LEAST_LISTED]
            corners = ((kept[:, 1:5] - offset) / scale).clip(0, 1) * np.tile(frame[:2], 2)
            for box, (top, left, bottom, right) in zip(
                kept, np.rint(corners).astype(int).tolist(), strict=True
            ):
                yield [sample, _name(model, int(box[0])), np.float32(box[5]), left, top, right, bottom]
            if not len(kept):
                yield [sample, *[""] * 6]


def _recognised(job: Job, model: Model) -> Detector:
    if detector := next(filter(None, (family.of(model) for family in FAMILIES)), None):
        return detector
    raise UnsupportedError(
        f"{model.name} is no detector of a known family: {' or '.join(each.name for each in FAMILIES)}. "
        "An SSD model must end in TFLite_Detection_PostProcess, or have its anchors in MediaPipe's metadata. "
        "A YOLO model must give [1, 4 + classes, cells], without NMS. "
        "`onert-train inspect` lists the tasks that it allows."
    )


def _new_classes(job: Job, model: Model) -> list[str]:
    index, names = ClassIndex(model.classes), reading.head_classes(job, model)
    return [name for name in names if index.find(name, "the data") < 0]


def _detections(detector: Detector, outputs: Array | Sequence[Array]) -> Iterator[Array]:
    return map(
        detector.detect, zip(*([outputs] if isinstance(outputs, np.ndarray) else outputs), strict=True)
    )


def _name(model: Model, number: int) -> str:
    return model.classes[number] if model.classes else str(number)


def _box_counts(job: Job, model: Model, data: Dataset) -> Array:
    classes, boxes = job.once(_recognised, model).classes, data.y[0]
    counts = np.zeros(classes, int)
    for rows in stretches(boxes.shape):
        numbers = boxes[rows][..., 0].astype(int)
        if numbers.max() >= classes:
            raise DataError(
                f"{boxes.origin} has a box of class {numbers.max()}, but the model's are 0 to {classes - 1}. "
                "Train for the data's classes with `new_head=True`."
            )
        counts += np.bincount(numbers[numbers >= 0], minlength=classes)
    return counts
