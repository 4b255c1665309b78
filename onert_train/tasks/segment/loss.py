"""The cross-entropy of each pixel, for any of the ways in which segmenters end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onert_train.losses import SparseCategoricalCrossentropy
from onert_train.losses.base import Output, OutputSpec, Target
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.cross_entropy import at_labels, is_class
from onert_train.ops.value import Value

_EPSILON = 1e-6


class PixelCrossentropy(SparseCategoricalCrossentropy):
    """Takes one channel as two classes, and keeps a sigmoid for each class a probability of its own."""

    def targets(self, outputs: Sequence[OutputSpec]) -> Sequence[Target]:
        return [
            each._replace(name="mask", bounds=(0, max(outputs[0].classes, 2) - 1))
            for each in super().targets(outputs)
        ]

    def rows(self, output: Output, target: Value) -> Value:
        rows = super().rows(scores := _as_softmax(output), target)
        if output.spec.activation != "sigmoid" or output.spec.classes == 1:
            return rows
        apart = scores.value.softplus().sum([-1], keepdims=True) - at_labels(scores.value, target)
        return rows + select(is_class(target, output.spec.classes), apart, 0)

    def ranked(self, output: Output) -> Value:
        return super().ranked(_as_softmax(output))

    def predictions(self, outputs: Sequence[Output], inputs: Sequence[Value]) -> Sequence[Value]:
        return super().predictions([_as_softmax(outputs[0])], inputs)


def _as_softmax(output: Output) -> Output:
    spec, logits = output.spec, output.logits
    if spec.classes > 1 and spec.activation != "sigmoid":
        return output
    if logits is None:  # As behind a resize of probabilities.
        p = output.value.clip(_EPSILON, 1 - _EPSILON)
        logits = (p / (1 - p)).log()
    logits = output.classes_last(logits)
    if spec.classes == 1:  # sigmoid(z) is softmax([0, z])[1].
        logits = logits * np.array([0, 1], logits.type.dtype)
    return replace(
        output, spec=OutputSpec(spec.name, logits.shape[1:], "logits"), value=logits, logits=logits, _moved={}
    )
