"""Losses, with the arithmetic of Keras and PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onert_train.ir.errors import OptionError
from onert_train.losses.base import Loss, Output, OutputLoss, OutputSpec, Target, Term
from onert_train.losses.crossentropy import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    SparseCategoricalCrossentropy,
    cross_entropy,
)
from onert_train.losses.custom import Custom
from onert_train.losses.regression import Huber, MeanAbsoluteError, MeanSquaredError
from onert_train.ops.value import Value

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "Custom",
    "Huber",
    "Loss",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Output",
    "OutputSpec",
    "SparseCategoricalCrossentropy",
    "Target",
    "Term",
    "cross_entropy",
]

LossLike: TypeAlias = str | Loss | Callable[[Value, Value], Value]
Losses: TypeAlias = LossLike | Sequence[LossLike]


_BY_NAME: dict[str, Callable[[], Loss]] = {
    "mse": MeanSquaredError,
    "mean_squared_error": MeanSquaredError,
    "mae": MeanAbsoluteError,
    "mean_absolute_error": MeanAbsoluteError,
    "huber": Huber,
    "categorical_crossentropy": CategoricalCrossentropy,
    "sparse_categorical_crossentropy": SparseCategoricalCrossentropy,
    "binary_crossentropy": BinaryCrossentropy,
}


def resolve_loss(loss: object) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if callable(loss) and not isinstance(loss, type):
        return Custom(loss)
    if not isinstance(loss, str) or loss not in _BY_NAME:
        raise OptionError(f"there is no loss {loss!r}; choose from {', '.join(_BY_NAME)}")
    return _BY_NAME[loss]()


def resolve_losses(given: Losses, outputs: int) -> list[Loss]:
    """Returns one loss over all of a model's outputs, or one for each."""
    losses = [resolve_loss(each) for each in (given if isinstance(given, list | tuple) else [given])]
    if len(losses) == 1 and not isinstance(losses[0], OutputLoss):
        return losses
    if not isinstance(given, list | tuple):
        return losses * outputs
    if len(losses) != outputs:
        raise OptionError(f"the model has {outputs} output(s), but {len(losses)} losses were given")
    return losses
