"""Fine-tune a model on your data. The word `train` may be left out."""

from __future__ import annotations

import argparse
from pathlib import Path

import onert_train as ot
from onert_train.cli import optimizer, options, runtime, shapes, summary, watching
from onert_train.cli.destinations import check_destination
from onert_train.cli.display import field, say
from onert_train.data import Dataset, load_data, load_validation
from onert_train.data.matching import sized_for
from onert_train.observers.text import count, size
from onert_train.training.defaults import infer_losses

_DEFAULT_SPLIT = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "onert-train MODEL --data FILE [--epochs N] [--export OUT] [options]"
    options.add_model(parser)

    data = parser.add_argument_group("data")
    data.add_argument(
        "--data",
        type=Path,
        required=True,
        metavar="FILE",
        help="an .npz, .npy or IDX file, or a folder of .npy or IDX files",
    )
    data.add_argument(
        "--labels", type=Path, metavar="FILE", help="(default: found in the data, or beside it)"
    )
    held_out = data.add_mutually_exclusive_group()
    held_out.add_argument(
        "--validation",
        type=Path,
        metavar="FILE",
        help="data to measure on (default: the data's own validation or test set, or else a tenth of it)",
    )
    held_out.add_argument(
        "--validation-split",
        type=options.fraction,
        metavar="F",
        help="hold out this fraction of the training data instead; 0 for none",
    )
    options.add_scaling(data)

    training = parser.add_argument_group("training")
    add_run_arguments(training, epochs=1)
    options.add_objective(training, default_loss="chosen from the model and the labels")
    options.add_batch_size(training)
    options.add_modes(training)
    options.add_seed(training)
    training.add_argument(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="save the weights and the optimizer's state here, at the end or on Ctrl-C",
    )
    training.add_argument("--resume", type=Path, metavar="FILE", help="start from this checkpoint")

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
    with watching.watchers(arguments) as watchers:
        _train(model, arguments, watchers)
    return 0


def _train(model: ot.Model, arguments: argparse.Namespace, watchers: watching.Watchers) -> None:
    summary.show_model(model)
    train, validation = _load_data(model, arguments)
    model = sized_for(model, [x.shape for x in train.x])

    losses = options.given_losses(arguments) or infer_losses(model, train.y)
    summary.show_losses(losses)
    rule, description = optimizer.for_training(arguments, train.size)
    field("Optimizer", description)
    names = [loss.name for loss in losses]
    trainer = ot.Trainer(
        model,
        loss=options.one_or_each(names),
        optimizer=rule,
        batch_size=arguments.batch_size,
        trainable=arguments.trainable,
        seed=arguments.seed,
        observers=watchers.all,
        **options.modes(arguments),
        **runtime.keywords(model, arguments, names),
    )
    summary.show_plan(trainer, ot.list_weights(model), arguments.memory_budget)
    if arguments.resume:
        trainer.load_checkpoint(arguments.resume)
        field("Resumed", str(arguments.resume))

    measured = train if validation is None else validation
    before = trainer.evaluate(*measured)
    summary.show_scores("Before", before)
    say()
    try:
        trainer.fit(*train, epochs=arguments.epochs, validation=validation)
    except KeyboardInterrupt:
        say()
        _save_checkpoint(trainer, arguments.checkpoint)
        raise
    say()
    # Saved before anything else can fail or be interrupted.
    _save_checkpoint(trainer, arguments.checkpoint)
    if arguments.export:
        trainer.export(arguments.export)
        field("Exported", f"{arguments.export}, {size(arguments.export.stat().st_size)}")
    elif not arguments.checkpoint:
        suffix = arguments.model.suffix if arguments.model.is_file() else ".tflite"
        field("Not saved", f"--export tuned{suffix} writes the tuned model")
    say()
    subject = "On training data" if validation is None else "On held-out data"
    summary.show_comparison(subject, before, trainer.evaluate(*measured))


def _check_destinations(model: ot.Model, arguments: argparse.Namespace) -> None:
    keep = [arguments.data, arguments.labels, arguments.validation, arguments.schedule]
    if arguments.export:
        check_destination(
            "--export",
            arguments.export,
            lambda path: model._export({}, path),
            [*keep, arguments.resume],
        )
    if arguments.checkpoint:
        check_destination(
            "--checkpoint", arguments.checkpoint, Path.touch, [*keep, arguments.model, arguments.export]
        )


def _load_data(model: ot.Model, arguments: argparse.Namespace) -> tuple[Dataset, Dataset | None]:
    scale, offset = arguments.scale or 1.0, arguments.offset
    train, validation = load_data(arguments.data, model, labels=arguments.labels, scale=scale, offset=offset)
    summary.show_data(train, scale_is_chosen=arguments.scale is not None)

    split, reason = arguments.validation_split, ""
    if arguments.validation:
        validation = load_validation(arguments.validation, model, scale=scale, offset=offset)
    elif split is None and validation is None:
        split, reason = _DEFAULT_SPLIT, "the data has no test set; --validation-split changes it"
    elif split is None:
        reason = "found with the data; --validation changes it"

    if split:
        train, validation = train.split(split, arguments.seed)
        held_out = f"{count(validation.size, 'sample')} chosen at random, leaving {train.size:,} to train on"
    elif split == 0 or validation is None:
        validation, held_out = None, "none"
    else:
        held_out = f"{validation.x[0].origin}: {count(validation.size, 'sample')}"
    field("Validation", held_out, reason)
    if validation is not None:
        summary.show_mixed_types(train, validation)
    return train, validation


def _save_checkpoint(trainer: ot.Trainer, path: Path | None) -> None:
    if path is not None:
        trainer.save_checkpoint(path)
        field("Checkpoint", str(path), "--resume continues from it")
