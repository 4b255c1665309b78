"""The flags that weight classes and smooth labels."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

import onert_train as ot
from onert_train.cli import options
from onert_train.cli.display import field
from onert_train.data import Dataset
from onert_train.ir import Array
from onert_train.ir.errors import OptionError
from onert_train.ir.text import shortened
from onert_train.losses import Loss, resolve_loss
from onert_train.ops.outputs import describe_output
from onert_train.tasks.recipe import balanced_weights, rare_class_weights


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--class-weights",
        type=lambda text: (
            text if text in ("balanced", "none") else list(map(options.number, options.names(text)))
        ),
        metavar="X,...",
        help="one for each class, `balanced` so that all count the same, or `none` (default: rare ones count more)",
    )
    group.add_argument(
        "--label-smoothing",
        type=options.fraction,
        default=0.0,
        metavar="F",
        help="spread this share of each label over all classes",
    )


def losses(
    names: Sequence[str], model: ot.Model, train: Dataset, arguments: argparse.Namespace, weighs_rare: bool
) -> list[Loss]:
    plain, given, smoothing = (
        list(map(resolve_loss, names)),
        arguments.class_weights,
        arguments.label_smoothing,
    )
    weights, reason = None if given == "none" else given, ""
    if (weights is not None or smoothing) and all(loss.kind == "regression" for loss in plain):
        raise OptionError(f"--class-weights and --label-smoothing need a cross-entropy, not {names[0]}.")
    if weights is not None and len(train.y) > 1:
        raise OptionError("--class-weights needs a model with one output. Choose one with --outputs.")
    if weights == "balanced":
        weights = balanced_weights(class_counts(model, train, plain[0]))
    elif given is None and weighs_rare and has_one_class_each(model, train, plain[0]):
        weights, reason = (
            rare_class_weights(class_counts(model, train, plain[0])),
            "--class-weights changes them",
        )
    if weights is not None:
        field("", f"class weights {shortened(', '.join(f'{weight:.3g}' for weight in weights))}", reason)
    if smoothing:
        field("", f"labels smoothed by {smoothing:g}")
    return crossentropies(names, arguments, class_weights=weights, label_smoothing=smoothing)


def crossentropies(names: Sequence[str], arguments: argparse.Namespace, **settings: Any) -> list[Loss]:
    """Make the named losses, the cross-entropies among them with these settings."""
    settings["from_logits"] = arguments.from_logits
    return [
        loss if loss.kind == "regression" else type(loss)(**settings) for loss in map(resolve_loss, names)
    ]


def has_one_class_each(model: ot.Model, data: Dataset, loss: Loss) -> bool:
    shape = model.graph.operands[model.graph.outputs[0]].type.shape
    width = prod(shape[1:] or shape)
    is_row = width == 1 if loss.kind == "binary" else loss.kind == "categorical" and width in shape
    return len(data.y) == 1 and is_row


def class_counts(model: ot.Model, data: Dataset, loss: Loss) -> Array:
    graph = model.graph
    axis = describe_output(graph, graph.outputs[0]).class_axis
    width = 2 if loss.kind == "binary" else graph.operands[graph.outputs[0]].type.shape[axis]
    counts = np.zeros(width)
    for chunk in data.y[0].chunks():
        if loss.kind == "binary":
            counts += (1 - chunk).sum(), chunk.sum()
        elif chunk.dtype.kind == "f" and chunk.ndim > 1 and chunk.shape[axis] == width:
            counts += np.moveaxis(chunk, axis, -1).reshape(-1, width).sum(0)
        else:
            counts += np.bincount(chunk.ravel().astype(np.int64).clip(0, width - 1), minlength=width)
    return counts
