"""The flags that several subcommands share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from onert_train.adapt.selectors import Trainable, with_frozen
from onert_train.training.default_losses import Choice

Chosen = TypeVar("Chosen")

BATCH_SIZE = 32


def number(text: str) -> float:
    """A decimal, or a ratio such as 1/255."""
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0.5, 1e-3 or 1/255")
    return value


def positive(text: str) -> float:
    if (value := number(text)) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return value


def fraction(text: str) -> float:
    if not 0 <= (value := number(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a fraction from 0 to below 1, such as 0.2")
    return value


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {lowest} or more")
        return int(text)

    return whole_number


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def selectors(text: str) -> list[str | int]:
    return [int(name) if name.isdecimal() else name for name in names(text)]


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="a .tflite, .circle or .onnx file, or an nnpackage"
    )
    parser.add_argument("--signature", metavar="NAME", help="the file's entry point (default: its first)")


def add_scaling(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--scale", type=positive, metavar="X", help="multiply the inputs by this, such as 1/255 (default: 1)"
    )
    group.add_argument("--offset", type=number, default=0.0, metavar="X", help="then add this (default: 0)")


def add_modes(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--batch-norm",
        choices=("stored", "update"),
        default="stored",
        help="normalise by the stored statistics, or by each batch's and update the stored ones (default: stored)",
    )
    group.add_argument("--no-dropout", dest="dropout", action="store_false", help="skip the model's dropout")
    group.add_argument(
        "--saved-activations",
        choices=("float32", "bfloat16"),
        help="how activations are kept for the backward pass; bfloat16 rounds them (default: float32)",
    )


def modes(arguments: argparse.Namespace) -> dict[str, Any]:
    """The trainer's keywords for the flags of `add_modes`."""
    given = {name: getattr(arguments, name) for name in ("batch_norm", "dropout", "saved_activations")}
    return {name: value for name, value in given.items() if value is not None}


def add_loss(group: argparse._ActionsContainer, default_loss: str) -> None:
    group.add_argument(
        "--loss",
        type=names,
        metavar="NAME",
        help="mse, mae, huber, categorical_crossentropy, sparse_categorical_crossentropy or "
        f"binary_crossentropy; or one for each output, with commas (default: {default_loss})",
    )
    group.add_argument(
        "--from-logits",
        action=argparse.BooleanOptionalAction,
        help="whether a cross-entropy gets logits or probabilities (default: as the model's graph shows)",
    )
    group.add_argument(
        "--outputs",
        type=selectors,
        metavar="WHICH",
        help="attach the loss to these instead: an output's number, a tensor's name or op:N, with commas",
    )


def add_objective(group: argparse._ActionsContainer, default_loss: str) -> None:
    add_loss(group, default_loss)
    group.add_argument(
        "--trainable",
        type=selectors,
        default=["auto"],
        metavar="WHICH",
        help="all, new, biases, first:N or last:N operators, an operator's number, a range such as 3-7, kind:KIND "
        "or a pattern of names; or several, with commas (default: all, or new with adapters)",
    )
    group.add_argument(
        "--freeze", type=selectors, default=[], metavar="WHICH", help="leave these out of --trainable"
    )


def trainable(arguments: argparse.Namespace) -> Trainable:
    return with_frozen(arguments.trainable, arguments.freeze)


def resources(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("backends", "threads", "memory_budget")}


def given_losses(arguments: argparse.Namespace) -> list[Choice]:
    return [Choice(name, "") for name in arguments.loss or ()]


def add_batch_size(group: argparse._ActionsContainer, default: str = str(BATCH_SIZE)) -> None:
    group.add_argument(
        "--batch-size",
        type=at_least(1),
        default=BATCH_SIZE,
        metavar="N",
        help=f"samples in a step (default: {default})",
    )


def add_seed(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--seed", type=at_least(0), default=0, metavar="N", help="seeds every random choice (default: 0)"
    )


def add_metrics(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--metrics",
        type=names,
        default=[],
        metavar="NAMES",
        help="also measure precision, recall, f1, balanced_accuracy, top_5_accuracy, auc, mae, mse, rmse or r2",
    )


def one_or_each(losses: Sequence[Chosen]) -> Chosen | list[Chosen]:
    """A single loss serves every output."""
    return losses[0] if len(losses) == 1 else list(losses)
