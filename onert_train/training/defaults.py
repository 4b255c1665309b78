"""Chooses a loss for a user who named none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onert_train.compiler import output_activation
from onert_train.data import SampleView
from onert_train.ir import Array
from onert_train.ir.model import Model


class Choice(NamedTuple):
    name: str
    reason: str


def infer_losses(model: Model, labels: Sequence[SampleView] | None = None) -> list[Choice]:
    """A loss for each output, from its activation and, where they are at hand, its labels."""
    activations = [output_activation(model.graph, output) for output in model.graph.outputs]
    return [
        _infer_loss(activation, labels[at] if labels else None) for at, activation in enumerate(activations)
    ]


def _infer_loss(activation: str | None, labels: SampleView | None) -> Choice:
    if labels is not None and labels.dtype.kind == "i":
        return Choice("sparse_categorical_crossentropy", "the labels are class numbers")
    if activation == "softmax":
        return Choice("categorical_crossentropy", "the output is a softmax")
    if activation == "sigmoid":
        return Choice("binary_crossentropy", "the output is a sigmoid")
    if labels is None:
        return Choice("mse", "the output is neither a softmax nor a sigmoid")
    if not all(((chunk == 0) | (chunk == 1)).all() for chunk in labels.chunks()):
        return Choice("mse", "the labels are real values")
    if all(map(_is_one_hot, labels.chunks())):
        return Choice("categorical_crossentropy", "the labels are one-hot, so the output is taken as logits")
    return Choice("binary_crossentropy", "the labels are all 0 or 1, so the output is taken as logits")


def _is_one_hot(flags: Array) -> bool:
    return flags.ndim > 1 and flags.shape[-1] > 1 and bool((flags.sum(axis=-1) == 1).all())
