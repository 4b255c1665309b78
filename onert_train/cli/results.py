"""Writes the tuned model and its adapter, unless they are worse than the original."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onert_train as ot
from onert_train.cli.display import caution, field
from onert_train.data import Dataset
from onert_train.observers.text import count, size
from onert_train.training.guard import Comparison, deciding_scores
from onert_train.training.scores import Scores


class Result(NamedTuple):
    subject: str
    comparison: Comparison
    written: list[Path]
    refusal: str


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

    def note(label: str, path: Path, scores: Comparison | None, reason: str = "") -> None:
        written.append(path)
        field(label, f"{path}, {size(path.stat().st_size)}", reason)
        if scores is not None and scores.is_worse:
            caution(f"It has {scores}.")

    # A score on the training data can stop a run, but cannot judge it.
    monitor = arguments.monitor if is_held_out and (arguments.monitor or "").startswith("val_") else None

    def as_trained() -> Comparison:
        deciding = deciding_scores(trainer._losses, metrics, monitor)
        return Comparison(before, trainer.evaluate(data, metrics=metrics), deciding)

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
            note("Exported", path, of_file, "opened again for the scores below" if of_file else "")
        except ot.WorseModelError as error:
            refused.append((path, of_file := error.comparison))
    if path := arguments.save_adapter:
        of_trainer = as_trained()
        if is_held_out and of_trainer.is_worse and not arguments.force:
            refused.append((path, of_trainer))
        else:
            trainer.save_adapter(path)
            note("Adapter", path, of_trainer)
    if not (arguments.export or arguments.save_adapter or arguments.checkpoint):
        suffix = arguments.model.suffix if arguments.model.is_file() else ".tflite"
        field("Not saved", f"--export tuned{suffix} writes the tuned model")
    comparison = of_file or of_trainer or as_trained()
    subject = f"On {count(data.size, 'held-out sample' if is_held_out else 'training sample')}"
    return Result(subject, comparison, written, _refusal(refused) if refused else "")


def _refusal(refused: Sequence[tuple[Path, Comparison]]) -> str:
    causes = " ".join(
        f"{path} was not written: on the held-out data it has {scores}." for path, scores in refused
    )
    return f"{causes} Try a lower --learning-rate, fewer layers with --trainable, or --patience; --force insists."
