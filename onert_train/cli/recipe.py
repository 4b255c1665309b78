"""Sets up a run as the flags say, and by the default recipe wherever they are silent."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import onert_train as ot
from onert_train.adapt.selectors import select_weights
from onert_train.cli import optimizer, options, runtime, summary, weighting
from onert_train.cli.display import field
from onert_train.data import Dataset
from onert_train.ir import Array
from onert_train.ir.errors import BudgetError, OptionError, UnsupportedError
from onert_train.losses import Loss
from onert_train.observers import Observer
from onert_train.tasks import recipe
from onert_train.tasks.probe import FittedHead, fit_head
from onert_train.training.default_losses import infer_losses
from onert_train.training.evaluation.scores import Scorer


class Setup(NamedTuple):
    trainer: ot.Trainer
    start: Callable[[], object] | None  # Gives the trainer its fitted head.
    keywords: dict[str, Any]  # For `fit`.
    counts: (
        Array | None
    )  # If the recipe chooses the epoch to keep: the held-out samples that its score averages.


def set_up(
    model: ot.Model,
    train: Dataset,
    validation: Dataset | None,
    arguments: argparse.Namespace,
    observers: Sequence[Observer],
) -> Setup:
    is_manual = optimizer.is_given(arguments)
    choices = options.given_losses(arguments) or infer_losses(model, train.y)
    summary.show_losses(choices)
    names = [choice.name for choice in choices]
    losses = weighting.losses(names, model, train, arguments, weighs_rare=not is_manual)
    Scorer(losses, arguments.metrics)  # A wrong name must cost no trials.
    placed = runtime.keywords(model, arguments, names)
    head = _head(model, train, losses[0], arguments)
    keywords = _duration(arguments, validation is not None, is_manual)
    watched, counts = keywords["monitor"], None

    def trainer_with(rule: Any, observers: Sequence[Observer] = ()) -> ot.Trainer:
        return ot.Trainer(
            model,
            loss=options.one_or_each(losses),
            optimizer=rule,
            batch_size=arguments.batch_size,
            trainable=options.trainable(arguments),
            rate_factors=dict(arguments.lr_factor),
            seed=arguments.seed,
            non_finite=arguments.non_finite,
            observers=observers,
            **options.modes(arguments),
            **placed,
        )

    def started(trainer: ot.Trainer) -> ot.Trainer:
        if head:
            trainer.set_weights(head.weights)
            trainer.engine.calibrate(train)
        return trainer

    optimizer.check(arguments, train.size, keywords["epochs"])
    if is_manual:
        rule, description = optimizer.for_training(arguments, train.size, keywords["epochs"])
        field("Optimizer", description)
        trainer = trainer_with(rule, observers)
    else:
        rate = recipe.choose_rate(
            lambda schedule: started(trainer_with(optimizer.make(arguments, schedule))),
            train,
            arguments.batch_size * arguments.accumulate,
            arguments.seed,
        )
        updates = -(-train.size // (arguments.batch_size * arguments.accumulate))
        ends_run = not (arguments.epochs or arguments.patience)
        if validation is not None and not (arguments.monitor or arguments.patience):
            keywords["monitor"], counts = _deciding_score(model, validation, losses[0], arguments)
        plateaus = recipe.Plateaus(rate, [watched, keywords["monitor"]], updates, ends_run)
        description = optimizer.description(arguments, f"learning rate {rate:g}, lower when progress stalls")
        field("Optimizer", description, "chosen in short trials; --learning-rate sets it")
        trainer = trainer_with(optimizer.make(arguments, plateaus), observers)
        plateaus.history, keywords["callbacks"] = lambda: trainer.history, [plateaus]
    for group, factor in dict(arguments.lr_factor).items():
        field("", f"times {factor:g} for {group}")
    if not (arguments.epochs or is_manual):
        kind = "held-out" if watched.startswith("val_") else "training"
        field("Epochs", f"until the {kind} scores stop improving, keeping the best", "--epochs sets them")
    summary.show_plan(trainer, ot.list_weights(model), arguments.memory_budget)
    return Setup(trainer, head and (lambda: started(trainer)), keywords, counts)


def _duration(arguments: argparse.Namespace, is_validated: bool, is_manual: bool) -> dict[str, Any]:
    """Choose how long `fit` runs, and which epoch it keeps."""
    monitor = arguments.monitor or ("val_loss" if is_validated or arguments.patience else "loss")
    if monitor.startswith("val_") and not is_validated:
        raise OptionError("--patience needs validation data. Hold some out, or add --monitor loss.")
    most = recipe.MOST_EPOCHS if is_validated else recipe.MOST_EPOCHS_UNVALIDATED
    epochs = arguments.epochs or (1 if is_manual else most)
    patience = arguments.patience or (None if is_manual else epochs + 1)
    if arguments.monitor and not patience:
        raise OptionError("--monitor names the score for early stopping. Add --patience N.")
    return {
        "epochs": epochs,
        "patience": patience,
        "monitor": patience and monitor,
        "baseline": not is_manual and monitor.startswith("val_"),
        "callbacks": [],
    }


def _deciding_score(
    model: ot.Model, validation: Dataset, loss: Loss, arguments: argparse.Namespace
) -> tuple[str, Array]:
    """Choose the score that picks the epoch to keep. One confident mistake can swamp a classifier's loss."""
    everyone = np.array([validation.size])
    if not weighting.has_one_class_each(model, validation, loss) or isinstance(arguments.class_weights, list):
        return "val_loss", everyone
    if getattr(loss, "class_weights", None) is None:
        return "val_accuracy", everyone
    if "balanced_accuracy" not in arguments.metrics:
        arguments.metrics = [*arguments.metrics, "balanced_accuracy"]
    return "val_balanced_accuracy", weighting.class_counts(model, validation, loss)


def _head(model: ot.Model, train: Dataset, loss: Loss, arguments: argparse.Namespace) -> FittedHead | None:
    trained = {weight.name for weight in select_weights(model, options.trainable(arguments))}
    head = None
    if model.changes.head_calls and loss.kind == "categorical" and trained.issuperset(model.added):
        with suppress(UnsupportedError, BudgetError):  # The trainer explains them more fully.
            head = fit_head(model, train, getattr(loss, "class_weights", None), options.resources(arguments))
    if head:
        score = f": {head.hits.mean():.0%} right in cross-validation" if head.hits.size else ""
        field("Head", f"fitted on the frozen layers' features{score}")
    return head
