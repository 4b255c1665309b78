"""The flags that weight classes and smooth labels."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np

import onert_train as ot
from onert_train.cli import options
from onert_train.cli.display import field
from onert_train.data import Dataset
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.losses import Loss, resolve_loss
from onert_train.observers.text import shortened


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--class-weights",
        type=lambda text: text if text == "balanced" else list(map(options.number, options.names(text))),
        metavar="X,...",
        help="one for each class, or `balanced` to let every class count the same in all",
    )
    group.add_argument(
        "--label-smoothing",
        type=options.fraction,
        default=0.0,
        metavar="F",
        help="spread this share of each label over all classes",
    )


def losses(
    names: Sequence[str], model: ot.Model, train: Dataset, arguments: argparse.Namespace
) -> list[Loss]:
    plain, weights, smoothing = (
        list(map(resolve_loss, names)),
        arguments.class_weights,
        arguments.label_smoothing,
    )
    if weights is None and not smoothing:
        return plain
    if all(loss.kind == "regression" for loss in plain):
        raise OptionError(f"--class-weights and --label-smoothing need a cross-entropy, not {names[0]}.")
    if weights is not None and len(train.y) > 1:
        raise OptionError("--class-weights needs a model with one output. Choose one with --outputs.")
    if weights == "balanced":
        width = model.graph.operands[model.graph.outputs[0]].type.shape[-1]
        weights = _balanced(_counts(train, plain[0], width)).tolist()
    if weights is not None:
        field("", f"class weights {shortened(', '.join(f'{weight:.3g}' for weight in weights))}")
    if smoothing:
        field("", f"labels smoothed by {smoothing:g}")
    settings = {"class_weights": weights, "label_smoothing": smoothing}
    return [loss if loss.kind == "regression" else type(loss)(**settings) for loss in plain]


def _counts(train: Dataset, loss: Loss, width: int) -> Array:
    counts = np.zeros(2 if loss.kind == "binary" else width)
    for chunk in train.y[0].chunks():
        if loss.kind == "binary":
            counts += (1 - chunk).sum(), chunk.sum()
        elif chunk.dtype.kind == "f":
            counts += chunk.reshape(-1, width).sum(0)
        else:
            counts += np.bincount(chunk.ravel(), minlength=width)
    return counts


def _balanced(counts: Array) -> Array:
    """The mean weight of a sample stays 1. So is that of a class without samples, which validation may hold."""
    present = counts > 0
    return np.where(present, counts.sum() / present.sum() / np.maximum(counts, 1e-30), 1)
