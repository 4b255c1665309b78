"""A loss on one output, written as a function."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onert_train.ir.errors import OptionError
from onert_train.losses.base import Output, OutputLoss, OutputSpec, Target
from onert_train.losses.crossentropy import SparseCategoricalCrossentropy
from onert_train.ops.labels import OneHot
from onert_train.ops.value import Value


class Custom(OutputLoss):
    """`function(output, target)` builds each sample's loss from two values of the shape [samples, ...].

    With `targets="classes"` the labels are class numbers, and the function gets them one-hot. A number is the
    size of the targets' last axis. With `logits`, it gets what the output's softmax or sigmoid was applied to.
    """

    relates_samples = None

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

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        if self._classifier:
            return self._classifier.targets(outputs)
        *rows, size = outputs[0].shape
        return [Target(outputs[0].name, (*rows, self._target_size or size), like_output=0)]

    def rows(self, output: Output, target: Value) -> Value:
        value = output.value
        if self._wants_logits and output.spec.holds == "probabilities":
            if output.logits is None:
                raise OptionError("no one tensor of logits lies behind this output. Leave out logits=True")
            value = output.logits
        if self._classifier:
            value, target = output.classes_last(value), target.apply(OneHot(output.spec.classes, value.dtype))
        result = self.checked(self._function(value, target), value.shape[0])
        # As with the other losses, a last axis that the function left is averaged.
        return result.mean(-1) if result.rank >= value.rank else result

    def predictions(self, outputs: Sequence[Output], inputs: Sequence[Value]) -> Sequence[Value]:
        return self._classifier.predictions(outputs, inputs) if self._classifier else [outputs[0].value]
