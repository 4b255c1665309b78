"""The metric contract."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Self, TypeAlias


class Metric(ABC):
    """Turns batches of predictions and targets into named scores. A subclass sets `names` and `higher_is_better`."""

    names: Sequence[str]
    higher_is_better: bool

    def start(self) -> Self:
        """Returns the object that measures one pass over the data, so that this one stays as it is."""
        return deepcopy(self)

    @abstractmethod
    def add(self, predictions: Any, targets: Any) -> None:
        """Takes in a batch. Each argument is an array with the samples along axis 0, or a list if there are several.

        The predictions are the loss's: the outputs or, for a cross-entropy, probabilities with the classes last.
        """

    @abstractmethod
    def result(self) -> Mapping[str, float]:
        """Returns the score of each of `names`."""


MetricList: TypeAlias = Sequence[str | Metric]
