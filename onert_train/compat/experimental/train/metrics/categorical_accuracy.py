from collections.abc import Sequence

import numpy as np

from onert_train.compat.errors import OnertValueError
from onert_train.compat.experimental.train.metrics.metric import Metric
from onert_train.ir import Array


class CategoricalAccuracy(Metric):
    """The share of samples whose first largest element is where the expected one's is."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self.correct = self.total = 0

    def update_state(self, outputs: Sequence[Array], expecteds: Sequence[Array]) -> None:
        ours, theirs = ([(len(x), np.size(x)) for x in side] for side in (outputs, expecteds))
        if ours != theirs:
            shapes = " and ".join(str([np.shape(x) for x in side]) for side in (outputs, expecteds))
            raise OnertValueError(
                f"the outputs and the expected values differ in shape: {shapes}. Give one-hot labels"
            )
        for pair in zip(outputs, expecteds, strict=True):
            predicted, true = (np.reshape(x, (len(x), -1)).argmax(1) for x in pair)
            self.correct += int((predicted == true).sum())
            self.total += len(true)

    def result(self) -> float:
        return self.correct / self.total if self.total else 0.0
