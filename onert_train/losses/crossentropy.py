"""Cross-entropies. On an output made by softmax or sigmoid, they are computed from the logits behind it."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import ClassVar

import numpy as np

from onert_train.ir import INT32, Array
from onert_train.ir.errors import OptionError
from onert_train.losses.base import Output, OutputLoss, OutputSpec, Target, Term
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.cross_entropy import CrossEntropy, at_labels, is_class
from onert_train.ops.value import Value

# Bare probabilities are clipped this far from 0 and 1, as in Keras.
_EPSILON = 1e-7
# A row of probabilities misses a sum of one by less than this, even in half precision.
_SUM_SLACK = 1e-3


def cross_entropy(logits: Value, labels: Value) -> Value:
    """Emits the softmax cross-entropy of each row of `logits`. A label that is no class, such as -1, gives 0."""
    return logits.apply(CrossEntropy(), labels.astype(INT32)).reshape(labels.shape)


class _Crossentropy(OutputLoss):
    activation: ClassVar[str]

    def __init__(
        self,
        *,
        from_logits: bool | None = None,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        reduction: str = "mean",
    ) -> None:
        """Takes in `from_logits` whether the output holds logits; by default the graph's structure tells."""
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

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        return [Target(outputs[0].name, outputs[0].shape, bounds=(0, 1), like_output=0)]

    def logits(self, output: Output) -> Value | None:
        """Returns None if there are only probabilities to go by."""
        if self.from_logits:
            return output.value
        if output.spec.activation == f"{self.activation} along another axis":
            raise OptionError(
                f"{self.name} needs an axis of classes in the output, but the model's softmax runs along "
                "another; attach the loss to the softmax with `outputs`, or use binary_crossentropy or mse"
            )
        if output.logits is not None and output.spec.activation == self.activation:
            return output.logits
        return output.value if self.from_logits is None and output.spec.holds != "probabilities" else None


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

    def logits(self, output: Output) -> Value | None:
        """Returns them with the classes last."""
        if (scores := super().logits(output)) is None:
            return None
        scores = output.classes_last(scores)
        if self.from_logits is not None or output.spec.holds != "unknown":
            return scores
        # The structure does not tell, so each row does: logits next to never sum to one with none below zero.
        misfit = abs(scores.sum([-1], keepdims=True) - 1) + (-scores).clip(0).sum([-1], keepdims=True)
        fits = (_SUM_SLACK - misfit).sign().clip(0)
        return fits * scores.clip(_EPSILON).log() + (1 - fits) * scores

    def ranked(self, output: Output) -> Value:
        """Returns scores with the classes last, of which the highest is the answer."""
        return output.classes_last(output.value if output.logits is None else output.logits)

    def log_probabilities(self, output: Output, logits: Value | None) -> Value:
        if output.spec.classes == 1:
            raise OptionError(f"{self.name} of a single class is always zero; use binary_crossentropy")
        if logits is not None:
            return logits.log_softmax()
        p = output.classes_last(output.value)
        return (p / p.sum([-1], keepdims=True).clip(_EPSILON)).clip(_EPSILON, 1 - _EPSILON).log()

    def rows(self, output: Output, target: Value) -> Value:
        classes, target = output.spec.classes, output.classes_last(target)
        rows = -(self.smoothed(target, classes) * self.log_probabilities(output, self.logits(output))).sum(-1)
        weights = self.weights_for(classes)
        return rows if weights is None else rows * (target * weights).sum(-1)

    def predictions(self, outputs: Sequence[Output], inputs: Sequence[Value]) -> Sequence[Value]:
        logits = self.logits(outputs[0])
        return [outputs[0].classes_last(outputs[0].value) if logits is None else logits.softmax()]


class SparseCategoricalCrossentropy(CategoricalCrossentropy):
    """The targets are class numbers. Those equal to `ignore_label` count in neither the loss nor the metrics."""

    name = "sparse_categorical_crossentropy"

    def __init__(
        self,
        *,
        from_logits: bool | None = None,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        ignore_label: int | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(
            from_logits=from_logits,
            label_smoothing=label_smoothing,
            class_weights=class_weights,
            reduction=reduction,
        )
        if ignore_label is not None:
            if not isinstance(ignore_label, int | Integral) or not -(2**31) <= int(ignore_label) < 2**31:
                raise OptionError(f"ignore_label must be a whole number such as 255, but is {ignore_label!r}")
            self.ignore_label = int(ignore_label)
            if reduction == "mean":
                self.terms = (Term("loss", self.count_labels),)

    def count_labels(self, labels: Array) -> int:
        return int(np.count_nonzero(labels != self.ignore_label))

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        (spec,) = outputs
        return [
            Target(
                spec.name, spec.label_shape, INT32, (0, spec.classes - 1), self.ignore_label, like_output=0
            )
        ]

    def labels(self, target: Value, classes: int) -> Value:
        """Makes sure that no ignored label is a class."""
        if self.ignore_label is None or not 0 <= self.ignore_label < classes:
            return target
        return select(target.equal(self.ignore_label), target.lift(-1), target)

    def rows(self, output: Output, target: Value) -> Value:
        classes, logits = output.spec.classes, self.logits(output)
        # Whichever of these the loss does not use is pruned.
        labels, log_p = self.labels(target, classes), self.log_probabilities(output, logits)
        rows = -at_labels(log_p, labels) if logits is None else logits.apply(CrossEntropy(), labels)
        counts = is_class(labels, classes)
        if share := self.label_smoothing:
            rows = rows * (1 - share) - select(counts, log_p.mean(-1, keepdims=True), 0) * share
        weights = self.weights_for(classes)
        return rows if weights is None else rows * rows.lift(weights)[select(counts, labels[..., None], 0)]


class BinaryCrossentropy(_Crossentropy):
    """Each element of the output answers its own question."""

    name = "binary_crossentropy"
    kind = "binary"
    activation = "sigmoid"

    def rows(self, output: Output, target: Value) -> Value:
        logits, soft = self.logits(output), self.smoothed(target, 2)
        if logits is None:
            p = output.value.clip(_EPSILON, 1 - _EPSILON)
            losses = -(soft * p.log() + (1 - soft) * (1 - p).log())
        else:
            losses = logits.softplus() - soft * logits
        if (weights := self.weights_for(2)) is not None:
            losses *= target * (weights[1] - weights[0]) + weights[0]
        return losses.mean(-1)

    def predictions(self, outputs: Sequence[Output], inputs: Sequence[Value]) -> Sequence[Value]:
        logits = self.logits(outputs[0])
        return [outputs[0].classes_last(outputs[0].value if logits is None else logits.sigmoid())]
