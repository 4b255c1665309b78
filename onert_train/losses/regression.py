"""Losses on the difference between an output and its target."""

from __future__ import annotations

from abc import abstractmethod

from onert_train.ir.errors import OptionError
from onert_train.losses.base import Output, OutputLoss
from onert_train.ops.value import Value


class _Regression(OutputLoss):
    reads_logits = False

    @abstractmethod
    def penalty(self, error: Value) -> Value: ...

    def rows(self, output: Output, target: Value) -> Value:
        return self.penalty(output.value - target).mean(-1)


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
