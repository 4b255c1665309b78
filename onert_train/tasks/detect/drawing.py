"""The report's samples for a detector: the true boxes, and those found before and after training."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from onert_train.data import Dataset
from onert_train.ir import Array
from onert_train.model.model import Model
from onert_train.ops.boxes import iou
from onert_train.report import samples
from onert_train.report.markup import section
from onert_train.tasks.mistakes import outputs, pixels
from onert_train.training.trainer import Trainer

_LOOKED_AT, _SHOWN = 200, 6
_LEAST_SCORE, _LEAST_IOU = 0.3, 0.5


def drawn_boxes(
    original: Model | None,
    trainer: Trainer,
    data: Dataset,
    decode: Callable[[Sequence[Array]], Iterable[Array]],
) -> str:
    """Makes the section, with images from the one with the most mistakes to the one with the fewest."""
    data, names = data.subset(np.arange(min(data.size, _LOOKED_AT))), trainer.engine.model.classes
    truth = [boxes[boxes[:, 0] >= 0] for boxes in data.y[0][:]]

    def found(model: Model | None) -> list[Array]:
        return [x[x[:, 5] >= _LEAST_SCORE] for batch in outputs(trainer, data, model) for x in decode(batch)]

    def panel(row: int, boxes: Array, caption: str) -> str:
        drawn = [
            samples.Box(left, top, right, bottom, f"{score[0]:.0%}" if score else "", int(number))
            for number, top, left, bottom, right, *score in boxes.tolist()
        ]
        return samples.panel(samples.image(pixels(data, row), drawn), caption)

    def views(row: int) -> Iterable[str]:
        yield panel(row, truth[row], "Truth")
        for stage, each in stages.items():
            missed, false = _mistakes(each[row], truth[row])
            yield panel(row, each[row], f"{stage}: {missed} missed, {false} wrong")

    stages = {**({"Before": found(original)} if original else {}), "After": found(None)}
    order = np.argsort([-sum(_mistakes(*pair)) for pair in zip(stages["After"], truth, strict=True)])
    rows = order[np.linspace(0, len(order) - 1, min(_SHOWN, len(order))).astype(int)]
    seen = sorted({int(x) for each in (truth, *stages.values()) for row in rows for x in each[row][:, 0]})
    return section(
        "Samples",
        f"Boxes that score at least {_LEAST_SCORE:.0%}, from the image with the most mistakes to that with the fewest.",
        samples.key(names or list(map(str, range(max(seen, default=0) + 1))), seen),
        samples.gallery(samples.row(*views(row)) for row in rows),
    )


def _mistakes(found: Array, truth: Array) -> tuple[int, int]:
    """Counts the true boxes that nothing found, and the found boxes that cover no true one."""
    hits = (iou(found[:, 1:5], truth[:, 1:]) >= _LEAST_IOU) & (found[:, :1] == truth[:, 0])
    return int((~hits.any(0)).sum()), int((~hits.any(1)).sum())
