"""States what a run will do: its model, inputs, classes, losses, weights and memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import prod

import numpy as np

from onert_train.compiler.artifact import Plan
from onert_train.compiler.training.weights import Weight
from onert_train.data import Dataset, SampleView
from onert_train.data.images.source import ImagePreprocessing
from onert_train.data.kinds import Inputs
from onert_train.data.rows import value_range
from onert_train.formats.exporting.weights import stored_type
from onert_train.ir.errors import FileError
from onert_train.ir.text import count, shortened, size
from onert_train.model.metadata import is_same, normalization
from onert_train.model.model import Model
from onert_train.tasks.job.job import Job
from onert_train.training.default_losses import Choice
from onert_train.training.evaluation.evaluator import shown_score
from onert_train.training.trainer import Trainer

_RESIZED = {"stretch": "stretched", "crop": "cropped", "pad": "padded", "letterbox": "padded with grey"}
_CLASSES_SHOWN = 20


def state_model(job: Job, model: Model) -> None:
    graph = model.graph
    inputs, outputs = (
        ", ".join(str(stored_type(graph, x)) for x in side) for side in (graph.inputs, graph.outputs)
    )
    job.fact("Model", f"{model.name}: {count(len(model.layers), 'operator')}, {inputs} -> {outputs}")


def state_losses(job: Job, losses: Sequence[Choice]) -> None:
    for loss in losses:
        job.fact("Loss", loss.name, loss.reason and f"{loss.reason}; `loss` changes it")


def state_scores(job: Job, label: str, scores: Mapping[str, float]) -> None:
    job.fact(label, ", ".join(f"{name} {shown_score(name, value)}" for name, value in scores.items()))


def state_trained(job: Job, trainer: Trainer, weights: Sequence[Weight]) -> None:
    chosen = set(trainer.engine.state.weights)
    trained = {w.name: prod(w.shape) for w in weights if w.name in chosen and w.role != "unreached"}
    following = {w.name for w in weights if w.tie and w.tie.original in trained and w.name not in trained}
    job.fact(
        "Trains",
        f"{len(trained)} of {count(len(weights), 'weight')}, {count(sum(trained.values()), 'value')}",
        f"and {count(len(following), 'tied weight')} with them" if following else "",
    )
    frozen = [w for w in weights if w.frozen_because and w.name not in trained and not w.tie]
    # The largest first, so that scalars come last.
    reasons = Counter(w.frozen_because for w in sorted(frozen, key=lambda w: -prod(w.shape)))
    if reasons:
        listed = "; ".join(f"{reason} ({number})" for reason, number in reasons.items())
        job.fact("Frozen", listed, "`onert-train inspect` names them")


def state_memory(job: Job, plan: Plan) -> None:
    backends = sorted({name for names in plan.backends_by_layer.values() for name in names})
    job.fact("Memory", f"{size(plan.peak_bytes)} planned, on {' and '.join(backends)}")
    if (limit := job.options.memory_limit) is not None:
        source = "by the device's free memory" if job.attempts.has_devices_limit else ""
        job.fact("Limit", f"{size(limit)} for the whole process", source)
    if (budget := job.options.memory_budget) is not None:
        job.fact("Budget", size(budget), "" if plan.choices else "the fastest plan fits")
    state_choices(job, plan.choices)


def state_choices(job: Job, choices: Sequence[str]) -> None:
    for number, choice in enumerate(choices):
        job.fact("" if number else "To fit", choice)


def state_classes(job: Job, data: Dataset, order_source: str = "") -> None:
    """Counts each class's samples. `order_source` says how they got their numbers, if the model names none."""
    if (numbers := data.class_numbers()) is None:
        return
    counts = np.bincount(numbers, minlength=len(data.classes))
    names = data.classes or list(map(str, range(len(counts))))
    shown = [
        f"{f'{number} = ' if order_source else ''}{shortened(names[number])} ({counts[number]:,})"
        for number in np.flatnonzero(counts).tolist()
    ]
    job.fact("Classes", _first(shown))
    if order_source:
        job.caution(
            f"The model does not name its classes, so this order {order_source}. `class_names` changes it."
        )
    if absent := [shortened(name) for name, found in zip(data.classes, counts, strict=False) if not found]:
        job.caution(f"The data has no samples of {_first(absent)}.")


def _first(items: Sequence[str]) -> str:
    rest = len(items) - _CLASSES_SHOWN
    return ", ".join(items[:_CLASSES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def state_inputs(job: Job, inputs: Inputs, model: Model) -> None:
    used = ImagePreprocessing.of(inputs.preprocessing)
    for x in inputs.x[: 1 if inputs.description else None]:  # A description covers all the inputs.
        stored = inputs.description or shown_type(x.stored.dtype, x.stored.shape)
        job.fact("Inputs", f"{x.origin}: {stored}{_reshaping(x)}")
    state_cautions(job, inputs)
    is_given = bool(job.options.pick("scale", "offset", "mean", "std"))
    if steps := [*inputs.steps, *_steps(used, has_images=bool(inputs.description and used.resize))]:
        source = _scaling_source(model) if used.changes_values and not is_given else ""
        job.fact("Preprocess", ", ".join(steps), source)
    for x in inputs.x if not is_given else ():
        # An export that records no scaling has chosen none: only a scale of 1 does that.
        if not used.has_scaling and x.dtype.kind == "f" and (x.stored.dtype.kind in "iu" or used.resize):
            _state_unscaled(job, x)
        elif x.scale < 1 and x.stored.dtype.kind == "f" and not used.resize and value_range(x.stored)[1] <= 1:
            job.caution(f"The values of {x.origin} are at most 1. If they are scaled already, add `scale=1`.")


def _scaling_source(model: Model) -> str:
    if (own := normalization(model.preprocessing)) is None:
        return "the scaling fills the quantized input's range"
    with suppress(FileError):
        stated = normalization(model.file.convention.read().preprocessing) if model.file.convention else None
        if stated is not None and is_same(own, stated):
            return "from the model's metadata"
    return "saved with the model"


def state_cautions(job: Job, inputs: Inputs) -> None:
    for text in inputs.cautions:
        job.caution(text)
    for text in inputs.skipped:  # Not recorded, since a report is passed on.
        job.listener.on_caution(text)


def _state_unscaled(job: Job, x: SampleView) -> None:
    low, high = value_range(x.stored)
    if high > 1:
        job.caution(f"The model gets these values as they are, {low:.10g} to {high:.10g}.")
        job.caution(
            f"If it expects 0 to 1, add `scale=1/{max(round(high), 255)}`. If this is right, `scale=1` says so."
        )


def _steps(used: ImagePreprocessing, has_images: bool) -> list[str]:
    steps = []
    if has_images and used.size and used.resize:
        colours = (used.channel_order or "rgb").upper() if used.channels == 3 else "grey"
        steps.append(f"{colours}, {_RESIZED[used.resize]} to {used.size[0]}x{used.size[1]}")
        if used.bit_depth:
            steps.append(f"16-bit values from 0 to {(1 << used.bit_depth) - 1:,} as 0 to 255")
    if used.scale and used.scale != 1:
        steps.append(f"divided by {1 / used.scale:g}" if used.scale < 1 else f"times {used.scale:g}")
    if used.offset:
        steps.append(f"{'plus' if used.offset > 0 else 'minus'} {abs(used.offset):g}")
    for action, values in (("minus the mean", used.mean), ("divided by the std", used.std)):
        if values:
            steps.append(f"{action} {shortened(','.join(f'{value:g}' for value in values))}")
    return steps


def _reshaping(x: SampleView) -> str:
    ours, theirs = (sum(size > 1 for size in shape) for shape in (x.stored.shape[1:], x.sample_shape))
    if ours == theirs or x.transform:
        return ""
    return (
        ", flattened row by row" if ours > theirs else f"; each row fills {list(x.sample_shape)} in row order"
    )


def shown_type(dtype: np.dtype[np.generic], shape: Sequence[int]) -> str:
    return f"{dtype.name}{list(shape)}"
