"""Losses, with the arithmetic of Keras and PyTorch.

A loss sees an output as rows along its last axis, and gives one number for each row. The reduction "mean"
averages those over the batch, and "sum" adds them. A categorical loss gets the classes moved to that axis.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Real
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from onert_train.ir import INT32, Array, Shape, Storage, TensorType
from onert_train.ir.errors import OptionError
from onert_train.metrics import accuracy as metrics
from onert_train.ops.batching import model_batch_size
from onert_train.ops.elementwise import Softplus
from onert_train.ops.labels import OneHot
from onert_train.ops.value import Tracer, Value

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "Custom",
    "Huber",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "SparseCategoricalCrossentropy",
]

# Bare probabilities are clipped this far from 0 and 1, as in Keras.
_EPSILON = 1e-7
# A row of probabilities misses a sum of one by less than this, even in half precision.
_SUM_SLACK = 1e-3


class Prediction(NamedTuple):
    """An output of the model, as [samples, rows, last axis]."""

    value: Value
    sample_shape: Shape  # As the model has it, but for where the classes lie.
    values: str = "logits"  # Or "probabilities", or "unknown".
    activation: str | None = None  # As in `OutputInfo`, or "softmax along another axis".
    logits: Value | None = None  # What that was applied to, if that is one tensor.


class Loss(ABC):
    name: str
    kind: Literal["regression", "categorical", "binary"] = "regression"  # It decides which metrics apply.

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

    def readout(self, prediction: Prediction) -> Value:
        """What metrics are given: for a classifier, probabilities."""
        return prediction.value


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

    def __init__(
        self,
        *,
        from_logits: bool | None = None,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        reduction: str = "mean",
    ) -> None:
        """`from_logits` says whether the output holds logits; by default the graph's structure tells."""
        super().__init__(reduction=reduction)
        if from_logits not in (None, True, False):
            raise OptionError(f"from_logits must be True, False or None, but is {from_logits!r}")
        if not isinstance(label_smoothing, float | Real) or not 0 <= float(label_smoothing) < 1:
            raise OptionError(f"label_smoothing must be from 0 to below 1, but is {label_smoothing!r}")
        self.from_logits, self.label_smoothing = from_logits, float(label_smoothing)
        self.class_weights = None if class_weights is None else _class_weights(class_weights)

    def smoothed(self, target: Value, classes: int) -> Value:
        share = self.label_smoothing
        return target * (1 - share) + share / classes if share else target

    def weights_for(self, classes: int) -> Array | None:
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise OptionError(
                f"there are {len(self.class_weights)} class weights for {classes} classes. Give one for each"
            )
        return self.class_weights

    def target_range(self, classes: int) -> tuple[int, int]:
        return 0, 1

    def logits(self, prediction: Prediction) -> Value | None:
        """None if there are only probabilities to go by."""
        if self.from_logits:
            return prediction.value
        if prediction.activation == f"{self.activation} along another axis":
            raise OptionError(
                f"{self.name} needs an axis of classes in the output, but the model's softmax runs along "
                "another; attach the loss to the softmax with --outputs, or use binary_crossentropy or mse"
            )
        if prediction.logits is not None and prediction.activation == self.activation:
            return prediction.logits
        return prediction.value if self.from_logits is None and prediction.values != "probabilities" else None


def _class_weights(given: Sequence[float]) -> Array:
    try:
        weights = np.array(given, np.float32)
        if weights.ndim == 1 and np.isfinite(weights).all() and weights.min() >= 0 and weights.any():
            return weights
    except (TypeError, ValueError):
        pass
    raise OptionError(f"class_weights must list a number of 0 or more for each class, but is {given!r}")


class CategoricalCrossentropy(_Crossentropy):
    """The targets are one-hot rows, or any probabilities."""

    name = "categorical_crossentropy"
    kind = "categorical"
    activation = "softmax"

    def logits(self, prediction: Prediction) -> Value | None:
        scores = super().logits(prediction)
        if scores is None or self.from_logits is not None or prediction.values != "unknown":
            return scores
        # The structure does not tell, so each row does: logits next to never sum to one with none below zero.
        misfit = abs(scores.sum([-1], keepdims=True) - 1) + (-scores).clip(0).sum([-1], keepdims=True)
        fits = (_SUM_SLACK - misfit).sign().clip(0)
        return fits * scores.clip(_EPSILON).log() + (1 - fits) * scores

    def emit(self, prediction: Prediction, target: Value) -> tuple[Value, Value]:
        if (classes := prediction.value.shape[-1]) == 1:
            raise OptionError(f"{self.name} of a single class is always zero; use binary_crossentropy")
        scores = self.logits(prediction)
        if scores is None:
            scores = prediction.value
            log_p = (
                (scores / scores.sum([-1], keepdims=True).clip(_EPSILON)).clip(_EPSILON, 1 - _EPSILON).log()
            )
        else:
            log_p = scores.log_softmax()
        rows = -(self.smoothed(target, classes) * log_p).sum([-1], keepdims=True)
        if (weights := self.weights_for(classes)) is not None:
            rows *= (target * weights).sum([-1], keepdims=True)
        return rows, metrics.categorical_accuracy(scores, target)

    def readout(self, prediction: Prediction) -> Value:
        logits = self.logits(prediction)
        return prediction.value if logits is None else logits.softmax()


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
    kind = "binary"
    activation = "sigmoid"

    def emit(self, prediction: Prediction, target: Value) -> tuple[Value, Value]:
        logits, soft = self.logits(prediction), self.smoothed(target, 2)
        if logits is None:
            p = prediction.value.clip(_EPSILON, 1 - _EPSILON)
            losses = -(soft * p.log() + (1 - soft) * (1 - p).log())
            right = metrics.binary_accuracy(p, 0.5, target)
        else:
            losses = logits.apply(Softplus()) - soft * logits
            right = metrics.binary_accuracy(logits, 0, target)
        if (weights := self.weights_for(2)) is not None:
            losses *= target * (weights[1] - weights[0]) + weights[0]
        return losses.mean([-1], keepdims=True), right

    def readout(self, prediction: Prediction) -> Value:
        logits = self.logits(prediction)
        return prediction.value if logits is None else logits.sigmoid()


class Custom(Loss):
    """`function(output, target)` builds each sample's loss from two values of the shape [samples, ...].

    With `targets="classes"` the labels are class numbers, and the function gets them one-hot. A number is the
    size of the targets' last axis. With `logits`, it gets what the output's softmax or sigmoid was applied to.
    """

    def __init__(
        self,
        function: Callable[[Value, Value], Value],
        *,
        targets: str | int | None = None,
        logits: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        if not callable(function):
            raise OptionError(
                f"a custom loss needs a function of the output and the target, not {function!r}"
            )
        if not (targets in (None, "classes") or (isinstance(targets, int) and targets > 0)):
            raise OptionError(
                f"targets must be None, 'classes' or the size of their last axis, not {targets!r}"
            )
        self.name = getattr(function, "__name__", type(function).__name__)
        self._function, self._wants_logits = function, logits
        self._target_size = targets if isinstance(targets, int) else None
        self._classifier = SparseCategoricalCrossentropy() if targets == "classes" else None
        self.kind = "categorical" if self._classifier else "regression"

    def target_type(self, output: TensorType) -> TensorType:
        if self._classifier:
            return self._classifier.target_type(output)
        return output.with_shape((*output.shape[:-1], self._target_size or output.shape[-1]))

    def target_range(self, classes: int) -> tuple[int, int] | None:
        return self._classifier.target_range(classes) if self._classifier else None

    def emit(self, prediction: Prediction, target: Value) -> tuple[Value, Value | None]:
        value, shape, right = prediction.value, prediction.sample_shape or (1,), None
        if self._wants_logits and prediction.values == "probabilities":
            if prediction.logits is None:
                raise OptionError("no one tensor of logits lies behind this output. Leave out logits=True")
            value = prediction.logits
        if self._classifier:
            target = target.apply(OneHot(shape[-1], value.dtype))
            right = metrics.categorical_accuracy(value, target)
        samples = value.shape[0]
        value, target = (each.reshape((samples, *shape[:-1], -1)) for each in (value, target))
        self._require_independence(value.type, target.type)
        result = self._function(value, target)
        # As with the other losses, a last axis that the function left is averaged.
        last = result.shape[-1] if result.rank >= value.rank else 1
        return result.reshape((samples, -1, last)).mean([-1], keepdims=True), right

    def readout(self, prediction: Prediction) -> Value:
        return self._classifier.readout(prediction) if self._classifier else prediction.value

    def _require_independence(self, *types: TensorType) -> None:
        """A batch runs in slices, so a loss that compares samples would silently see only a few of them."""
        tracer, samples = Tracer(), 7
        given = [tracer.declare(Storage.INPUT, x.with_shape((samples, *x.shape[1:]))) for x in types]
        try:
            result = self._function(*given)
        except (TypeError, AttributeError) as error:
            raise OptionError(
                f"the loss {self.name} failed on two values ({error}). Use their own methods, not NumPy's functions"
            ) from error
        if not isinstance(result, Value) or result.tracer is not tracer:
            raise OptionError(
                f"the loss {self.name} must return a value made from its arguments, not {result!r}"
            )
        if result.shape[:1] != (samples,) or model_batch_size(tracer.finish([result.index])) != samples:
            raise OptionError(
                f"the loss {self.name} must give each sample's loss from that sample alone. Leave axis 0 as it is, "
                "as in (output - target).mean(-1); the trainer averages over the batch"
            )


LossLike: TypeAlias = str | Loss | Callable[[Value, Value], Value]
Losses: TypeAlias = LossLike | Sequence[LossLike]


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


def resolve_loss(loss: LossLike) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if callable(loss) and not isinstance(loss, type):
        return Custom(loss)
    if not isinstance(loss, str) or loss not in _BY_NAME:
        raise OptionError(f"there is no loss {loss!r}; choose from {', '.join(_BY_NAME)}")
    return _BY_NAME[loss]()
