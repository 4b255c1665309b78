"""The report's samples for a segmenter: true and predicted masks, laid over their images."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onert_train.data import Dataset
from onert_train.data.masks.decoding import IGNORED
from onert_train.ir import Array
from onert_train.model.model import Model
from onert_train.report import samples
from onert_train.report.markup import section
from onert_train.tasks.mistakes import outputs, pixels
from onert_train.training.trainer import Trainer

_MOST_SHOWN = 8


def overlays(
    original: Model | None,
    trainer: Trainer,
    data: Dataset,
    names: Sequence[str],
    masks: Callable[[Array], Array],
) -> str:
    """Makes the section. `masks` turns a batch of outputs into class numbers."""

    def answers(part: Dataset, model: Model | None) -> Iterator[Array]:
        return (mask for [y] in outputs(trainer, part, model) for mask in masks(y))

    shares = [_right(mask, data.y[0][at : at + 1][0]) for at, mask in enumerate(answers(data, None))]
    spread = np.linspace(0, data.size - 1, min(data.size, _MOST_SHOWN), dtype=int)
    shown = data.subset(np.argsort(shares, kind="stable")[spread])
    truth = shown.y[0][:]
    stages = {"Before": list(answers(shown, original))} if original else {}
    stages["After"] = list(answers(shown, None))
    rows = []
    for at in range(shown.size):
        image = np.broadcast_to(own := samples.as_bytes(pixels(shown, at)), (*own.shape[:2], 3))
        predicted = (
            samples.panel(_overlay(image, each[at]), f"{stage}: {_right(each[at], truth[at]):.0%} right")
            for stage, each in stages.items()
        )
        given = (
            samples.panel(samples.image(image), "Image"),
            samples.panel(_overlay(image, truth[at]), "Truth"),
        )
        rows.append(samples.row(*given, *predicted))
    present = np.setdiff1d([truth, *stages.values()], [IGNORED]).tolist()
    remark = "From the worst result to the best. Pixels without a colour are ignored."
    return section("Samples", remark, samples.key(names, present), samples.gallery(rows))


def _right(mask: Array, truth: Array) -> float:
    return float(np.sum(mask == truth) / (np.sum(truth != IGNORED) or 1))


def _overlay(image: Array, mask: Array) -> str:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int)
        for new, old in zip(image.shape, mask.shape, strict=False)
    )
    mask = mask[np.ix_(rows, columns)]
    colours = np.array([samples.colour(number) for number in range(mask.max() + 1)])[mask]
    blended = np.where(mask[..., None] == IGNORED, image, 0.4 * image.mean(2, keepdims=True) + 0.6 * colours)
    return samples.image(blended.astype(np.uint8))
