"""Fine-tune a model on your data. The word `train` may be left out."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

import onert_train as ot
from onert_train.cli import (
    changes,
    data,
    optimizer,
    options,
    recipe,
    reporting,
    results,
    runtime,
    samples,
    saving,
    shapes,
    summary,
    watching,
    weighting,
)
from onert_train.cli.destinations import check_destination, other_files
from onert_train.cli.display import field, recorded_fields, say
from onert_train.data import Dataset
from onert_train.data.matching import sized_for
from onert_train.data.naming import listed
from onert_train.ir.errors import DataError, WorseModelError
from onert_train.losses import resolve_loss
from onert_train.metrics.streaming import TOTALS, Kind, applies
from onert_train.model.model import destination
from onert_train.tasks.recipe import keeps_within_noise
from onert_train.tasks.scaling import require_scaling
from onert_train.training.default_losses import infer_losses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "onert-train MODEL --data FILE [--epochs N] [--export OUT] [options]"
    options.add_model(parser)

    samples.add_arguments(data.add_arguments(parser))
    changes.add_arguments(parser)

    training = parser.add_argument_group("training")
    add_run_arguments(training, epochs=None)
    options.add_objective(training, default_loss="chosen from the model and the labels")
    weighting.add_arguments(training)
    options.add_batch_size(training)
    options.add_modes(training)
    options.add_seed(training)
    training.add_argument(
        "--patience",
        type=options.at_least(1),
        metavar="N",
        help="stop after so many epochs without progress, and end with the best epoch's weights",
    )
    training.add_argument("--monitor", metavar="SCORE", help="what --patience watches (default: val_loss)")
    training.add_argument(
        "--no-cache", dest="cache", action="store_false", help="run frozen layers again in every epoch"
    )

    outputs = parser.add_argument_group("results")
    options.add_metrics(outputs)
    outputs.add_argument(
        "--force",
        action="store_true",
        help="write the model even if it is worse than the original, or may be wrong",
    )
    outputs.add_argument("--report", type=Path, metavar="FILE", help="write the run as one HTML page")
    outputs.add_argument("--log", type=Path, metavar="FILE", help="add a line of JSON for each epoch")
    outputs.add_argument("--overwrite-source", action="store_true", help="let --export replace MODEL itself")
    saving.add_arguments(parser)

    optimizer.add_rate_arguments(optimizer.add_arguments(parser))
    runtime.add_arguments(parser)
    watching.add_arguments(parser)


def add_run_arguments(group: argparse._ActionsContainer, epochs: int | None) -> None:
    group.add_argument(
        "--epochs",
        type=options.at_least(1),
        default=epochs,
        metavar="N",
        help=f"passes over the data (default: {epochs or 'while the held-out scores improve; 1 with --learning-rate'})",
    )
    group.add_argument(
        "--export",
        type=Path,
        metavar="OUT",
        help="write the tuned model here: .tflite or .circle for either, .onnx for .onnx",
    )


def run(arguments: argparse.Namespace) -> int:
    model = shapes.load_model(arguments)
    _check_destinations(model, arguments)
    _check_monitor(arguments)
    saving.check(arguments)
    with watching.watchers(arguments) as watchers:
        return _train(model, arguments, watchers)


def _train(model: ot.Model, arguments: argparse.Namespace, watchers: watching.Watchers) -> int:
    with recorded_fields() as facts:
        summary.show_model(model)
        results.announce(arguments)
        model, train, validation = _model_and_data(model, arguments)
        trainer, start, keywords, counts = recipe.set_up(model, train, validation, arguments, watchers.all)
    measured = train if validation is None else validation
    metrics = [*arguments.metrics, *reporting.metrics(trainer, arguments), TOTALS]
    before = untuned = trainer.evaluate(measured, metrics=metrics)
    if start is not None:
        start()
        untuned = trainer.evaluate(measured, metrics=metrics)
    if counts is not None:
        monitor = keywords["monitor"]
        keywords["keep"] = keeps_within_noise(monitor, counts, before[monitor.removeprefix("val_")])
        arguments.monitor = None if monitor == "val_loss" else monitor  # The guard judges by the same score.
    summary.show_scores("Start" if start else "Before", untuned)
    say()
    curve = reporting.Curve(train.size, untuned if validation is not None else {})
    keywords["callbacks"] += [curve] if arguments.report else []
    with saving.rescuing(trainer, arguments):
        history = trainer.fit(
            train,
            validation=validation,
            metrics=() if validation is None else arguments.metrics,
            log=arguments.log,
            cache=arguments.cache,
            **keywords,
            **saving.keywords(arguments),
        )
        say()
        if arguments.checkpoint:
            hint = "--resume with more --epochs goes on from it" if arguments.epochs else ""
            field("Checkpoint", str(arguments.checkpoint), hint)
        result = results.deliver(trainer, before, measured, validation is not None, metrics, arguments)
        if arguments.report:
            reporting.write(arguments, trainer, facts, history, curve, result)
        say()
        results.show(result)
        if result.refusal:
            say()
            raise WorseModelError(result.refusal)
    return 0


def _model_and_data(
    model: ot.Model, arguments: argparse.Namespace
) -> tuple[ot.Model, Dataset, Dataset | None]:
    model = changes.named(model, arguments)
    source = samples.open_source(arguments, model)
    model = changes.with_head(model, source.classes, arguments)
    train, validation = source.for_training(model)
    model = sized_for(model, [x.shape for x in train.x])
    named = replace(model, classes=train.classes or model.classes, preprocessing=train.preprocessing)
    if not arguments.force:
        _require_every_class(named, train, arguments)
        require_scaling(model, train, options.resources(arguments))
    return changes.with_adapters(named, arguments), train, validation


def _require_every_class(model: ot.Model, train: Dataset, arguments: argparse.Namespace) -> None:
    """Refuse to export a model that has forgotten classes, which held-out data without them cannot show."""
    loss = resolve_loss((options.given_losses(arguments) or infer_losses(model, train.y))[0].name)
    if not (arguments.export or arguments.save_adapter) or not weighting.has_one_class_each(
        model, train, loss
    ):
        return
    counts = weighting.class_counts(model, train, loss)
    if absent := [model.classes[at] if model.classes else str(at) for at in np.flatnonzero(counts == 0)]:
        raise DataError(
            f"the data has no samples of {len(absent):,} of the model's {len(counts):,} classes ({listed(absent, 5)}), "
            "so training would make it forget them, and no score would show that. Add samples of every class, or use "
            "--new-head for the data's classes alone; --force goes on as it is."
        )


def _check_monitor(arguments: argparse.Namespace) -> None:
    metric = (arguments.monitor or "").removeprefix("val_")
    if metric not in arguments.metrics and any(applies(metric, kind) for kind in get_args(Kind)):
        arguments.metrics = [*arguments.metrics, metric]


def _check_destinations(model: ot.Model, arguments: argparse.Namespace) -> None:
    if arguments.export:
        if not arguments.overwrite_source:
            destination(arguments.export, model, ", or add --overwrite-source.")
        others = other_files(arguments, "export", "model")
        check_destination("--export", arguments.export, model.write, others)
    if arguments.checkpoint:
        others = other_files(arguments, "checkpoint", "resume")
        check_destination("--checkpoint", arguments.checkpoint, Path.touch, others)
    for name in ("save_adapter", "report", "log"):
        if path := getattr(arguments, name):
            check_destination(f"--{name.replace('_', '-')}", path, Path.touch, other_files(arguments, name))
