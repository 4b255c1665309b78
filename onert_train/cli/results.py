"""Writes the tuned model and its adapter, unless they are worse than the original."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onert_train as ot
from onert_train.cli.display import field, say
from onert_train.cli.summary import show_comparison
from onert_train.data import Dataset
from onert_train.ir.text import count, size
from onert_train.training.evaluation.guard import Comparison, deciding_scores
from onert_train.training.evaluation.scores import Scores

_WIDE, _FEW = 0.05, 100  # An interval of accuracy that is worth stating, and a regression's samples.


class Result(NamedTuple):
    subject: str
    comparison: Comparison
    written: list[Path]
    refusal: str
    is_held_out: bool

    @property
    def doubts(self) -> list[str]:
        """Why the scores may not hold in the application."""
        if not self.is_held_out:
            return ["No data was held out, so these scores do not show how the model does on new samples."]
        interval, samples = self.comparison.interval, self.comparison.after.samples
        few = f"With only {count(samples, 'held-out sample')}"
        if interval is None:
            return [f"{few}, these scores are rough."] if samples < _FEW else []
        low, high = interval
        return (
            [f"{few}, the true accuracy may be anywhere from {low:.0%} to {high:.0%}."]
            if high - low > _WIDE
            else []
        )


def announce(arguments: argparse.Namespace) -> None:
    if not (arguments.export or arguments.save_adapter or arguments.checkpoint):
        suffix = arguments.model.suffix if arguments.model.is_file() else ""
        field("Not saved", "this run only measures", f"--export tuned{suffix} writes the tuned model")


def show(result: Result) -> None:
    comparison = result.comparison
    show_comparison(result.subject, comparison.before, comparison.after)
    if comparison.is_worse and not result.refusal:
        say(f"It has {comparison}.")
    for doubt in result.doubts:
        say(doubt)


def deliver(
    trainer: ot.Trainer,
    before: Scores,
    data: Dataset,
    is_held_out: bool,
    metrics: Sequence[str],
    arguments: argparse.Namespace,
) -> Result:
    written: list[Path] = []
    refused: list[tuple[Path, Comparison]] = []

    def note(label: str, path: Path, reason: str = "") -> None:
        written.append(path)
        field(label, f"{path}, {size(path.stat().st_size)}" if path.is_file() else str(path), reason)

    # A score on the training data can stop a run, but cannot judge it.
    monitor = arguments.monitor if is_held_out and (arguments.monitor or "").startswith("val_") else None

    def as_trained() -> Comparison:
        deciding = deciding_scores(trainer.engine.losses, metrics, monitor)
        return Comparison(
            before, trainer.evaluate(data, metrics=metrics), deciding, trainer.engine.model.classes
        )

    of_file = of_trainer = None
    if path := arguments.export:
        try:
            guard: dict[str, Any] = {"validation": data, "metrics": metrics, "monitor": monitor}
            of_file = trainer.export(
                path,
                force=arguments.force,
                overwrite_source=arguments.overwrite_source,
                **(guard if is_held_out else {}),
            )
            note("Exported", path, "opened again for the scores below" if of_file else "")
        except ot.WorseModelError as error:
            refused.append((path, of_file := error.comparison))
    if path := arguments.save_adapter:
        of_trainer = as_trained()
        if is_held_out and of_trainer.is_worse and not arguments.force:
            refused.append((path, of_trainer))
        else:
            trainer.save_adapter(path)
            note("Adapter", path)
    comparison = of_file or of_trainer or as_trained()
    subject = f"On {count(data.size, 'held-out sample' if is_held_out else 'training sample')}"
    return Result(subject, comparison, written, _refusal(refused) if refused else "", is_held_out)


def _refusal(refused: Sequence[tuple[Path, Comparison]]) -> str:
    causes = " ".join(
        f"{path} was not written: on the held-out data it has {scores}." for path, scores in refused
    )
    advice = "Try a lower --learning-rate, fewer layers with --trainable, or more data"
    if any(scores.faults for _, scores in refused):
        advice = "Check the labels and the inputs' scaling, or give more data"
    return f"{causes} {advice}; --force insists."
