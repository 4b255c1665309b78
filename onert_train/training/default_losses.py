"""Chooses a loss for a user who named none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onert_train.compiler.training.logits import output_info
from onert_train.data import SampleView
from onert_train.ir import Array
from onert_train.model.model import Model
from onert_train.ops.outputs import OutputInfo


class Choice(NamedTuple):
    name: str
    reason: str


def infer_losses(model: Model, labels: Sequence[SampleView] | None = None) -> list[Choice]:
    """Chooses a loss for each output, from what the output holds and, where they are at hand, its labels."""
    choices = []
    for at, output in enumerate(model.graph.outputs):
        info = output_info(model.graph, output)
        name, reason = _infer_loss(info, labels[at] if labels else None)
        if "categorical" in name and info.class_axis != -1:
            reason += (
                f", with the classes along axis {model.graph.operands[output].type.rank + info.class_axis}"
            )
        if name != "mse" and info.values == "unknown":
            reason += (
                "; logits or probabilities: unknown (`from_logits=True` or `from_logits=False` says which)"
            )
        choices.append(Choice(name, reason))
    return choices


def _infer_loss(info: OutputInfo, labels: SampleView | None) -> Choice:
    if labels is not None and labels.dtype.kind == "i":
        return Choice("sparse_categorical_crossentropy", "the labels are class numbers")
    if info.activation:
        name = "binary_crossentropy" if info.activation == "sigmoid" else "categorical_crossentropy"
        return Choice(name, f"the output is a {info.activation.replace('_', '-')}")
    if labels is None:
        return Choice("mse", "the output is neither a softmax nor a sigmoid")
    if not all(((chunk == 0) | (chunk == 1)).all() for chunk in labels.chunks()):
        return Choice("mse", "the labels are real values")
    holds = "" if info.values == "unknown" else f", and the output holds {info.values}"
    if all(_is_one_hot(chunk, info.class_axis) for chunk in labels.chunks()):
        return Choice("categorical_crossentropy", f"the labels are one-hot{holds}")
    return Choice("binary_crossentropy", f"the labels are all 0 or 1{holds}")


def _is_one_hot(flags: Array, axis: int) -> bool:
    return flags.ndim > -axis and flags.shape[axis] > 1 and bool((flags.sum(axis=axis) == 1).all())
