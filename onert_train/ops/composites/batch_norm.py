"""Batch normalisation by the batch's own statistics (Ioffe and Szegedy, 2015), with the channels last."""

from __future__ import annotations

from dataclasses import dataclass

from onert_train.ops.composite import Composite
from onert_train.ops.movement import Concat
from onert_train.ops.value import Value


def moments(x: Value) -> tuple[Value, Value]:
    """Returns each channel's mean and biased variance."""
    mean = x.mean(range(x.rank - 1))
    centred = x - mean
    return mean, (centred * centred).mean(range(x.rank - 1))


def _stacked(first: Value, second: Value) -> Value:
    return first.reshape((1, -1)).apply(Concat(0), second.reshape((1, -1)))


def _rows(x: Value) -> int:
    return x.type.size // x.shape[-1]


@dataclass(frozen=True)
class Moments(Composite):
    """x to [2, channels]: the means, then the biased variances."""

    def decompose(self, x: Value) -> Value:
        return _stacked(*moments(x))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return ((dy[0] + 2 * dy[1] * (x - y[0])) / _rows(x),)


@dataclass(frozen=True)
class BatchNormalize(Composite):
    """(x, scale, offset, the `Moments` of x). The last only saves a kernel from measuring them again."""

    epsilon: float

    def decompose(self, x: Value, scale: Value, offset: Value, *measured: Value) -> Value:
        mean, variance = moments(x)
        return (x - mean) * (scale / (variance + self.epsilon).sqrt()) + offset

    def gradient(
        self, dy: Value, y: Value, x: Value, scale: Value, offset: Value, measured: Value
    ) -> tuple[Value, Value, Value, None]:
        sums = dy.apply(BatchNormSums(self.epsilon), x, measured)
        return dy.apply(BatchNormGradient(self.epsilon), x, measured, scale, sums), sums[1], sums[0], None


@dataclass(frozen=True)
class BatchNormSums(Composite):
    """(dy, x, moments) to [2, channels]: the gradient of the offset, then that of the scale."""

    epsilon: float

    def decompose(self, dy: Value, x: Value, measured: Value) -> Value:
        axes, deviation = range(x.rank - 1), (measured[1] + self.epsilon).sqrt()
        return _stacked(dy.sum(axes), (dy * (x - measured[0])).sum(axes) / deviation)


@dataclass(frozen=True)
class BatchNormGradient(Composite):
    """(dy, x, moments, scale, `BatchNormSums`) to dx."""

    epsilon: float

    def decompose(self, dy: Value, x: Value, measured: Value, scale: Value, sums: Value) -> Value:
        deviation, means = (measured[1] + self.epsilon).sqrt(), sums / _rows(x)
        return (dy - means[0] - (x - measured[0]) * (means[1] / deviation)) * (scale / deviation)
