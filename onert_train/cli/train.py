"""Fine-tune a model on your data. The word `train` may be left out."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import get_args

import onert_train as ot
from onert_train.cli import (
    changes,
    data,
    optimizer,
    options,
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
from onert_train.ir.errors import OptionError, WorseModelError
from onert_train.training.defaults import infer_losses
from onert_train.training.destinations import destination
from onert_train.training.metrics import Kind, applies


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "onert-train MODEL --data FILE [--epochs N] [--export OUT] [options]"
    options.add_model(parser)

    samples.add_arguments(data.add_arguments(parser))
    changes.add_arguments(parser)

    training = parser.add_argument_group("training")
    add_run_arguments(training, epochs=1)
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
        "--force", action="store_true", help="write the model even if it scores worse than the original"
    )
    outputs.add_argument("--report", type=Path, metavar="FILE", help="write the run as one HTML page")
    outputs.add_argument("--log", type=Path, metavar="FILE", help="add a line of JSON for each epoch")
    outputs.add_argument("--overwrite-source", action="store_true", help="let --export replace MODEL itself")
    saving.add_arguments(parser)

    optimizer.add_rate_arguments(optimizer.add_arguments(parser))
    runtime.add_arguments(parser)
    watching.add_arguments(parser)


def add_run_arguments(group: argparse._ActionsContainer, epochs: int) -> None:
    group.add_argument(
        "--epochs",
        type=options.at_least(1),
        default=epochs,
        metavar="N",
        help=f"passes over the data (default: {epochs})",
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
        model, train, validation = _model_and_data(model, arguments)
        trainer = _trainer(model, train, arguments, watchers)
    measured = train if validation is None else validation
    metrics = [*arguments.metrics, *reporting.metrics(trainer, arguments)]
    before = trainer.evaluate(measured, metrics=metrics)
    summary.show_scores("Before", before)
    say()
    curve = reporting.Curve(train.size)
    with saving.rescuing(trainer, arguments):
        history = trainer.fit(
            train,
            epochs=arguments.epochs,
            validation=validation,
            metrics=() if validation is None else arguments.metrics,
            patience=arguments.patience,
            monitor=arguments.monitor,
            callbacks=[curve] if arguments.report else [],
            log=arguments.log,
            cache=arguments.cache,
            **saving.keywords(arguments),
        )
        say()
        if arguments.checkpoint:
            field("Checkpoint", str(arguments.checkpoint), "--resume with more --epochs goes on from it")
        result = results.deliver(trainer, before, measured, validation is not None, metrics, arguments)
        if arguments.report:
            reporting.write(arguments, trainer, facts, history, curve, result)
        say()
        summary.show_comparison(result.subject, result.comparison.before, result.comparison.after)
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
    if validation is None and arguments.patience and (arguments.monitor or "val_").startswith("val_"):
        raise OptionError("--patience needs validation data. Hold some out, or add --monitor loss.")
    model = sized_for(model, [x.shape for x in train.x])
    return changes.with_adapters(model, arguments), train, validation


def _trainer(
    model: ot.Model, train: Dataset, arguments: argparse.Namespace, watchers: watching.Watchers
) -> ot.Trainer:
    choices = options.given_losses(arguments) or infer_losses(model, train.y)
    summary.show_losses(choices)
    names = [choice.name for choice in choices]
    losses = weighting.losses(names, model, train, arguments)
    rule, description = optimizer.for_training(arguments, train.size)
    field("Optimizer", description)
    factors = dict(arguments.lr_factor)
    for group, factor in factors.items():
        field("", f"times {factor:g} for {group}")
    trainer = ot.Trainer(
        model,
        loss=options.one_or_each(losses),
        optimizer=rule,
        batch_size=arguments.batch_size,
        trainable=options.trainable(arguments),
        rate_factors=factors,
        seed=arguments.seed,
        non_finite=arguments.non_finite,
        observers=watchers.all,
        **options.modes(arguments),
        **runtime.keywords(model, arguments, names),
    )
    summary.show_plan(trainer, ot.list_weights(model), arguments.memory_budget)
    return trainer


def _check_monitor(arguments: argparse.Namespace) -> None:
    if arguments.monitor and not arguments.patience:
        raise OptionError("--monitor names the score for early stopping. Add --patience N.")
    metric = (arguments.monitor or "").removeprefix("val_")
    if metric not in arguments.metrics and any(applies(metric, kind) for kind in get_args(Kind)):
        arguments.metrics = [*arguments.metrics, metric]


def _check_destinations(model: ot.Model, arguments: argparse.Namespace) -> None:
    if arguments.export:
        if not arguments.overwrite_source:
            destination(arguments.export, model, ", or add --overwrite-source.")
        others = other_files(arguments, "export", "model")
        check_destination("--export", arguments.export, lambda path: model._export({}, path), others)
    if arguments.checkpoint:
        others = other_files(arguments, "checkpoint", "resume")
        check_destination("--checkpoint", arguments.checkpoint, Path.touch, others)
    for name in ("save_adapter", "report", "log"):
        if path := getattr(arguments, name):
            check_destination(f"--{name.replace('_', '-')}", path, Path.touch, other_files(arguments, name))
