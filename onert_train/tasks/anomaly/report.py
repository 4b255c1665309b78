"""The report's samples for an autoencoder: inputs beside their reconstructions, before and after."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onert_train.data import Dataset
from onert_train.data.rows import Windows
from onert_train.ir import Array
from onert_train.model.model import Model
from onert_train.report import samples
from onert_train.report.markup import figure, section
from onert_train.tasks.anomaly.scores import errors
from onert_train.tasks.mistakes import outputs
from onert_train.training.trainer import Trainer

_SHOWN = 4


def reconstructions(
    original: Model, trainer: Trainer, parts: Mapping[str, tuple[Dataset, Array]], threshold: float
) -> str:
    """Shows some of each kind of sample, which comes with its scores."""
    figures = []
    for kind, (data, scores) in parts.items():
        ranks = np.unique(np.linspace(0, data.size - 1, _SHOWN).round().astype(int))
        chosen = data.subset(np.argsort(scores)[ranks])
        before, after = (
            np.concatenate([y for [y] in outputs(trainer, chosen, each)]).reshape(chosen.x[0].shape)
            for each in (original, None)
        )
        rows = []
        for views in np.stack([chosen.x[0][:], before, after], axis=1):
            _, old, new = errors(views, np.broadcast_to(views[0], views.shape))
            verdict = "Normal" if new <= threshold else "Abnormal"
            captions = "Input", f"Before: {old:.3g}", samples.judged(f"After: {new:.3g}", verdict == kind)
            rows.append(samples.row(*map(samples.panel, _drawn(data, views), captions)))
        above = np.count_nonzero(scores > threshold)
        figures.append(
            figure(f"{kind} ({above:,} of {data.size:,} above the threshold)", samples.gallery(rows))
        )
    remark = f"From the lowest score to the highest. One above {threshold:.3g} counts as abnormal."
    return section("Reconstructions", remark, *figures)


def _drawn(data: Dataset, views: Array) -> list[str]:
    """Draws a sample's views on one scale."""
    x = data.x[0]
    if isinstance(x.stored, Windows):
        lines = [x.stored.steps_first(each) for each in views]
    elif x.layout and len(x.stored.shape) > 2 and min(x.layout[:2]) > 8:
        images = samples.as_bytes(x.layout.images(views.clip(views[0].min(), views[0].max())))
        return list(
            map(
                samples.image,
                images[..., ::-1] if data.preprocessing.get("channel_order") == "bgr" else images,
            )
        )
    else:
        lines = [each.reshape(len(each), -1) for each in map(np.squeeze, views)]
        lines = [each.T if each.shape[0] < each.shape[1] else each for each in lines]
    return list(map(samples.signal, samples.as_bytes(np.stack(lines))))
