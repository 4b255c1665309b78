"""The lines that say what a run will do, and how it went."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod

import onert_train as ot
from onert_train.cli.display import field, table
from onert_train.compiler.artifact import Plan
from onert_train.formats.exporting.weights import stored_type
from onert_train.ir.text import count, size
from onert_train.training.default_losses import Choice
from onert_train.training.evaluation.evaluator import shown_score


def show_model(model: ot.Model) -> None:
    graph = model.graph
    inputs, outputs = (
        ", ".join(str(stored_type(graph, x)) for x in side) for side in (graph.inputs, graph.outputs)
    )
    field("Model", f"{model.name}: {count(len(model.layers), 'operator')}, {inputs} -> {outputs}")


def show_losses(losses: Sequence[Choice]) -> None:
    for loss in losses:
        field("Loss", loss.name, loss.reason and f"{loss.reason}; --loss changes it")


def show_step(plan: Plan, optimizer: str, batch_size: int) -> None:
    field(
        "Step", f"{optimizer}, batches of {batch_size} in slices of {plan.slice_size}, {plan.lanes} at a time"
    )


def show_plan(trainer: ot.Trainer, weights: Sequence[ot.Weight], budget: int | None) -> None:
    show_trained(trainer, weights)
    show_memory(trainer.plan, budget)


def show_trained(trainer: ot.Trainer, weights: Sequence[ot.Weight]) -> None:
    chosen = set(trainer.weights)
    trained = {w.name: prod(w.shape) for w in weights if w.name in chosen and w.role != "unreached"}
    following = {w.name for w in weights if w.tie and w.tie.original in trained and w.name not in trained}
    field(
        "Trains",
        f"{len(trained)} of {count(len(weights), 'weight')}, {count(sum(trained.values()), 'value')}",
        f"and {count(len(following), 'tied weight')} with them" if following else "",
    )
    frozen = [w for w in weights if w.frozen_because and w.name not in trained and not w.tie]
    # The largest first, so that scalars come last.
    reasons = Counter(w.frozen_because for w in sorted(frozen, key=lambda w: -prod(w.shape)))
    if reasons:
        listed = "; ".join(f"{reason} ({number})" for reason, number in reasons.items())
        field("Frozen", listed, "`inspect` names them")


def show_memory(plan: Plan, budget: int | None) -> None:
    backends = sorted({name for names in plan.backends_by_layer.values() for name in names})
    field("Memory", f"{size(plan.peak_bytes)} planned, on {' and '.join(backends)}")
    if budget is not None:
        field("Budget", size(budget), "" if plan.choices else "the fastest plan fits")
    show_choices(plan.choices)


def show_choices(choices: Sequence[str]) -> None:
    for number, choice in enumerate(choices):
        field("" if number else "To fit", choice)


def show_kinds(plan: Plan) -> None:
    rows = [
        (kind, size(nbytes), f"{nbytes / plan.peak_bytes:.0%}")
        for kind, nbytes in plan.bytes_by_kind.items()
        if nbytes
    ]
    table(("Memory for", "Size", "Share"), rows, right=(1, 2))


def show_scores(label: str, scores: Mapping[str, float]) -> None:
    field(label, ", ".join(f"{name} {shown_score(name, value)}" for name, value in scores.items()))


def show_comparison(subject: str, before: Mapping[str, float], after: Mapping[str, float]) -> None:
    rows = [(name, shown_score(name, before[name]), shown_score(name, after[name])) for name in after]
    table((subject, "before", "after"), rows, right=(1, 2))
