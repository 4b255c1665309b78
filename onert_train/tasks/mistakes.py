"""The report's samples for a classifier: its worst mistakes, and those that training mended."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onert_train.data import Dataset
from onert_train.data.audio.front_ends import FrontEnd, spectrogram
from onert_train.data.buckets import batch_of
from onert_train.data.rows import Windows, stretches
from onert_train.data.text.source import text_of
from onert_train.ir import Array
from onert_train.ir.text import shortened
from onert_train.model.model import Model
from onert_train.report import samples
from onert_train.report.markup import figure, section
from onert_train.tasks.job.job import Job
from onert_train.training.evaluation.evaluator import Evaluator
from onert_train.training.trainer import Trainer

_MOST_SHOWN = 12


def pixels(data: Dataset, row: int) -> Array:
    """Returns a sample's image as it was decoded: [height, width, channels], in RGB."""
    x = data.x[0]
    assert x.layout
    image: Array = x.layout.images(x.stored[np.array([row if x.rows is None else x.rows[row]])])[0]
    return image[..., ::-1] if data.preprocessing.get("channel_order") == "bgr" else image


def _image(job: Job, data: Dataset, row: int) -> str:
    layout = data.x[0].layout
    # An array of two axes may as well be a signal, so it counts only as bytes.
    is_image = "resize" in data.preprocessing or data.x[0].stored.dtype == np.uint8
    return samples.image(pixels(data, row)) if layout and (is_image or layout.channels == 3) else ""


def _text(job: Job, data: Dataset, row: int) -> str:
    return (text := text_of(data.x[0], row)) and samples.text(text)


def _spectrogram(job: Job, data: Dataset, row: int) -> str:
    x = data.x[0]
    if not isinstance(x.transform, FrontEnd):
        return ""
    [waveform] = x.stored[np.array([row if x.rows is None else x.rows[row]])]
    return samples.image(spectrogram(waveform, x.transform.rate))


def _window(job: Job, data: Dataset, row: int) -> str:
    x = data.x[0]
    return samples.signal(x.stored.steps_first(x[row : row + 1])) if isinstance(x.stored, Windows) else ""


# Each draws one sample with `report.samples`, or returns "" for data of another kind. The first drawing counts.
DRAWINGS: Sequence[Callable[[Job, Dataset, int], str]] = (_text, _window, _spectrogram, _image)


def outputs(trainer: Trainer, data: Dataset, original: Model | None = None) -> Iterator[list[Array]]:
    """Yields the outputs of the tuned model, or else of the `original`, for a few samples at a time."""
    engine = trainer.engine
    runner = engine.evaluator
    if original:
        runner = Evaluator.of(original, engine.losses, engine.factory, engine.batch_size)
    step = min(next(stretches(data.x[0].shape)).stop, engine.batch_size)
    return (runner.predict(batch_of(data.x, slice(at, at + step))) for at in range(0, data.size, step))


def mistakes(
    job: Job, original: Model, trainer: Trainer, data: Dataset, probabilities: Callable[[Array], Array]
) -> str:
    """Makes the section, if the samples can be drawn and each has one class."""
    truth = data.class_numbers()
    if truth is None or not (draw := next((each for each in DRAWINGS if each(job, data, 0)), None)):
        return ""

    def answers(model: Model | None) -> tuple[Array, Array]:
        rows = (probabilities(y.reshape(len(y), -1)) for [y] in outputs(trainer, data, model))
        chosen, sureness = zip(*((each.argmax(1), each.max(1)) for each in rows), strict=True)
        return np.concatenate(chosen), np.concatenate(sureness)

    def name(number: int) -> str:
        return shortened(original.classes[number], 40) if original.classes else f"class {number}"

    # A new head has no answers of its own before training.
    stages = {**({} if job.options.new_head else {"Before": answers(original)}), "After": answers(None)}

    def shown(heading: str, is_chosen: Array, sureness: Array) -> str:
        rows = np.flatnonzero(is_chosen)
        panels = [
            samples.panel(
                draw(job, data, row),
                f"Truth: {name(truth[row])}",
                *(
                    samples.judged(f"{stage}: {name(said[row])}, {sure[row]:.0%}", said[row] == truth[row])
                    for stage, (said, sure) in stages.items()
                ),
            )
            for row in rows[np.argsort(-sureness[rows], kind="stable")][:_MOST_SHOWN]
        ]
        return (
            figure(f"{heading} ({len(panels)} of {len(rows):,})", samples.gallery(panels)) if panels else ""
        )

    (before, sure_before), (after, sure_after) = stages.get("Before", stages["After"]), stages["After"]
    figures = [
        shown("Wrong after training", after != truth, sure_after),
        shown("Wrong before, and now right", (before != truth) & (after == truth), sure_before),
    ]
    remark = "The most confident mistakes come first. They often reveal wrong labels."
    return section("Samples", remark, *figures) if any(figures) else ""
