"""Losses, with the arithmetic of Keras and PyTorch.

A loss sees an output as rows along its last axis, and gives one number for each row. The reduction "mean"
averages those over the batch, and "sum" adds them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from onert_train import metrics
from onert_train.ir import INT32, TensorType
from onert_train.ir.errors import OptionError
from onert_train.ops.elementwise import Softplus
from onert_train.ops.labels import OneHot
from onert_train.ops.reduction import LogSoftmax
from onert_train.ops.value import Value

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "Huber",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "SparseCategoricalCrossentropy",
]

# Bare probabilities are clipped this far from 0 and 1, as in Keras.
_EPSILON = 1e-7


class Prediction(NamedTuple):
    """An output of the model, as [samples, rows, last axis]."""

    value: Value
    activation: str | None = None  # "softmax", "softmax along another axis" or "sigmoid", if one made it.
    logits: Value | None = None  # What that was applied to, if that is one tensor.


class Loss(ABC):
    name: ClassVar[str]

    def __init__(self, *, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum"):
            raise OptionError(f"the reduction must be 'mean' or 'sum', but is {reduction!r}")
        self.reduction = reduction

    def target_type(self, output: TensorType) -> TensorType:
        return output

    def target_range(self, classes: int) -> tuple[int, int] | None:
        """The lowest and highest target, for an output whose last axis has this size."""
        return None

    @abstractmethod
    def emit(self, prediction: Prediction, target: Value) -> tuple[Value, Value | None]:
        """The loss of each row and, for a classifier, its accuracy; the last axis stays, with size 1."""


class _Regression(Loss):
    @abstractmethod
    def penalty(self, error: Value) -> Value: ...

    def emit(self, prediction: Prediction, target: Value) -> tuple[Value, None]:
        return self.penalty(prediction.value - target).mean([-1], keepdims=True), None


class MeanSquaredError(_Regression):
    name = "mse"

    def penalty(self, error: Value) -> Value:
        return error * error


class MeanAbsoluteError(_Regression):
    name = "mae"

    def penalty(self, error: Value) -> Value:
        return abs(error)


class Huber(_Regression):
    """Half the squared error up to `delta`, and linear beyond."""

    name = "huber"

    def __init__(self, delta: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        if not isinstance(delta, int | float) or not delta > 0:
            raise OptionError(f"delta must be above 0, but is {delta!r}")
        self.delta = delta

    def penalty(self, error: Value) -> Value:
        inner = error.clip(-self.delta, self.delta)
        return inner * (error - 0.5 * inner)


class _Crossentropy(Loss):
    activation: ClassVar[str]

    def __init__(self, *, from_logits: bool | None = None, reduction: str = "mean") -> None:
        """`from_logits` says whether the output holds logits; by default it does unless an activation made it."""
        super().__init__(reduction=reduction)
        if from_logits not in (None, True, False):
            raise OptionError(f"from_logits must be True, False or None, but is {from_logits!r}")
        self.from_logits = from_logits

    def target_range(self, classes: int) -> tuple[int, int]:
        return 0, 1

    def logits(self, prediction: Prediction) -> Value | None:
        """None if there are only probabilities to go by."""
        if self.from_logits or (self.from_logits is None and prediction.activation is None):
            return prediction.value
        if prediction.activation == f"{self.activation} along another axis":
            raise OptionError(
                f"{self.name} takes classes along the output's last axis, but the model's softmax runs along "
                "another; transpose the output, or use binary_crossentropy or mse"
            )
        return prediction.logits if prediction.activation == self.activation else None


class CategoricalCrossentropy(_Crossentropy):
    """The targets are one-hot rows, or any probabilities."""

    name = "categorical_crossentropy"
    activation = "softmax"

    def emit(self, prediction: Prediction, target: Value) -> tuple[Value, Value]:
        if prediction.value.shape[-1] == 1:
            raise OptionError(f"{self.name} of a single class is always zero; use binary_crossentropy")
        scores = self.logits(prediction)
        if scores is None:
            scores = prediction.value
            log_p = (scores / scores.sum([-1], keepdims=True)).clip(_EPSILON, 1 - _EPSILON).log()
        else:
            log_p = scores.apply(LogSoftmax(scores.rank - 1))
        return -(target * log_p).sum([-1], keepdims=True), metrics.categorical_accuracy(scores, target)


class SparseCategoricalCrossentropy(CategoricalCrossentropy):
    """The targets are class numbers."""

    name = "sparse_categorical_crossentropy"

    def target_type(self, output: TensorType) -> TensorType:
        return TensorType(INT32, output.shape[:-1])

    def target_range(self, classes: int) -> tuple[int, int]:
        return 0, classes - 1

    def emit(self, prediction: Prediction, target: Value) -> tuple[Value, Value]:
        value = prediction.value
        return super().emit(prediction, target.apply(OneHot(value.shape[-1], value.dtype)))


class BinaryCrossentropy(_Crossentropy):
    """Each element of the output answers its own question."""

    name = "binary_crossentropy"
    activation = "sigmoid"

    def emit(self, prediction: Prediction, target: Value) -> tuple[Value, Value]:
        logits = self.logits(prediction)
        if logits is None:
            p = prediction.value.clip(_EPSILON, 1 - _EPSILON)
            losses = -(target * p.log() + (1 - target) * (1 - p).log())
            right = metrics.binary_accuracy(p, 0.5, target)
        else:
            losses = logits.apply(Softplus()) - target * logits
            right = metrics.binary_accuracy(logits, 0, target)
        return losses.mean([-1], keepdims=True), right


_BY_NAME: dict[str, type[Loss]] = {
    "mse": MeanSquaredError,
    "mean_squared_error": MeanSquaredError,
    "mae": MeanAbsoluteError,
    "mean_absolute_error": MeanAbsoluteError,
    "huber": Huber,
    "categorical_crossentropy": CategoricalCrossentropy,
    "sparse_categorical_crossentropy": SparseCategoricalCrossentropy,
    "binary_crossentropy": BinaryCrossentropy,
}


def resolve_loss(loss: str | Loss) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if not isinstance(loss, str) or loss not in _BY_NAME:
        raise OptionError(f"there is no loss {loss!r}; choose from {', '.join(_BY_NAME)}")
    return _BY_NAME[loss]()
