"""The lines that say what a run will do, and how it went."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

import onert_train as ot
from onert_train.cli.display import caution, field, table
from onert_train.compiler.summary import Plan
from onert_train.data import Dataset, SampleView
from onert_train.ir import TensorType
from onert_train.observers.text import count, size
from onert_train.training.defaults import Choice


def show_model(model: ot.Model) -> None:
    graph = model.graph
    inputs, outputs = (", ".join(map(str, graph.types(side))) for side in (graph.inputs, graph.outputs))
    field("Model", f"{model.name}: {count(len(model.layers), 'operator')}, {inputs} -> {outputs}")


def show_data(data: Dataset, scale_is_chosen: bool) -> None:
    for x in data.x:
        field("Inputs", f"{x.origin}: {_stored_type(x)}{_conversion(x)}")
        if not scale_is_chosen and x.stored.dtype.kind in "iu" and x.dtype.kind == "f":
            low, high = x.stored.min(), x.stored.max()
            if high > 1:
                caution(f"The model gets these values as they are, {low} to {high}.")
                divisor = 255 if high <= 255 else high
                caution(
                    f"If it expects 0 to 1, add --scale 1/{divisor}. If this is right, --scale 1 says so."
                )
    for y in data.y:
        field("Labels", f"{y.origin}: {_stored_type(y)}")


def show_mixed_types(train: Dataset, validation: Dataset) -> None:
    """Floats beside integers have often been scaled already."""
    for ours, theirs in zip(train.x, validation.x, strict=True):
        if (ours.stored.dtype.kind == "f") != (theirs.stored.dtype.kind == "f"):
            types = (f"{x.origin} is {x.stored.dtype.name}" for x in (theirs, ours))
            caution(f"{' and '.join(types)}. Check that their values have the same range.")


def show_losses(losses: Sequence[Choice]) -> None:
    for loss in losses:
        field("Loss", loss.name, loss.reason and f"{loss.reason}; --loss changes it")


def show_step(plan: Plan, optimizer: str, batch_size: int) -> None:
    field(
        "Step", f"{optimizer}, batches of {batch_size} in slices of {plan.slice_size}, {plan.lanes} at a time"
    )


def show_plan(trainer: ot.Trainer, weights: Sequence[ot.Weight], budget: int | None) -> None:
    trained = trainer.weights
    values = sum(prod(weight.shape) for weight in weights if weight.name in trained)
    field("Trains", f"{len(trained)} of {count(len(weights), 'weight')}, {count(values, 'value')}")
    show_memory(trainer.plan, budget)


def show_memory(plan: Plan, budget: int | None) -> None:
    backends = sorted({name for names in plan.backends_by_layer.values() for name in names})
    field("Memory", f"{size(plan.peak_bytes)} planned, on {' and '.join(backends)}")
    if budget is not None:
        field("Budget", size(budget), "" if plan.choices else "the fastest plan fits")
    for number, choice in enumerate(plan.choices):
        field("" if number else "To fit", choice)


def show_kinds(plan: Plan) -> None:
    rows = [
        (kind, size(nbytes), f"{nbytes / plan.peak_bytes:.0%}")
        for kind, nbytes in plan.bytes_by_kind.items()
        if nbytes
    ]
    table(("Memory for", "Size", "Share"), rows, right=(1, 2))


def show_scores(label: str, scores: Mapping[str, float]) -> None:
    field(label, ", ".join(f"{name} {_score(name, value)}" for name, value in scores.items()))


def show_comparison(subject: str, before: Mapping[str, float], after: Mapping[str, float]) -> None:
    rows = [(name, _score(name, before[name]), _score(name, after[name])) for name in after]
    table((subject, "before", "after"), rows, right=(1, 2))


def _score(name: str, value: float) -> str:
    return f"{value:.2%}" if "accuracy" in name else f"{value:#.4g}"


def _stored_type(samples: SampleView) -> str:
    return str(TensorType.of(samples.stored))


def _conversion(x: SampleView) -> str:
    steps = []
    if x.scale != 1:
        steps.append(f"divided by {1 / x.scale:g}" if x.scale < 1 else f"times {x.scale:g}")
    if x.offset:
        steps.append(f"{'plus' if x.offset > 0 else 'minus'} {abs(x.offset):g}")
    if max(x.sample_shape, default=1) > max(x.stored.shape[1:], default=1):
        steps.append("flattened row by row")
    return "".join(f", {step}" for step in steps)
