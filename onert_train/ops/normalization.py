"""Normalisations, and the layers that behave differently in training."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from onert_train.ir import INT32, BatchAxes, DType, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import Differentiable, require_axis, require_float, require_type
from onert_train.ops.elementwise import FloatFunction

if TYPE_CHECKING:
    from onert_train.ops.value import Value


class AlongChannels(Differentiable):
    """Works on each vector along the last axis of its first input by itself."""

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        axis, *others = axes
        is_free = axis is not None and axis < inputs[0].rank - 1 and all(other is None for other in others)
        return (self, axis) if is_free and axis is not None else None


@dataclass(frozen=True)
class Normalize(AlongChannels):
    """Along the last axis: c / sqrt(mean(c c) + epsilon), where c is x less its mean if `centers`, else x.

    With a scale and an offset after it, this is layer normalisation, or RMS normalisation.
    """

    epsilon: float
    centers: bool = True

    def infer(self, x: TensorType) -> TensorType:
        require_axis(x, 0)
        require_float(x)
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.apply(NormalizeGradient(self.epsilon, self.centers), x),)


@dataclass(frozen=True)
class NormalizeGradient(Op):
    """(dy, x) to dx."""

    epsilon: float
    centers: bool = True

    def infer(self, dy: TensorType, x: TensorType) -> TensorType:
        require_type(dy, Normalize(self.epsilon).infer(x), "gradient")
        return x


@dataclass(frozen=True)
class BatchNorm(AlongChannels):
    """(x, scale, offset, mean, variance), with the channels last. The compiler expands it before it runs."""

    epsilon: float
    momentum: float  # The share of a stored statistic that survives one step.
    always_measures: bool = (
        False  # The file was exported in training mode, and never uses the stored statistics.
    )
    weight_kinds: ClassVar[Mapping[int, str]] = {1: "scale", 2: "offset"}

    def infer(self, x: TensorType, *per_channel: TensorType) -> TensorType:
        require_axis(x, 0)
        require_float(x)
        for role, each in zip(("scale", "offset", "mean", "variance"), per_channel, strict=True):
            require_type(each, x.with_shape(x.shape[-1:]), role)
        return x

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        return None if self.always_measures else super().rebatch(copies, axes, inputs)

    def expand(self, x: Value, scale: Value, offset: Value, mean: Value, variance: Value) -> Value:
        """Normalises by the stored statistics."""
        factor = scale / (variance + self.epsilon).sqrt()
        return x * factor + (offset - mean * factor)


@dataclass(frozen=True)
class Dropout(FloatFunction):
    """Changes nothing, except that a training step replaces it by a product with a `DropoutMask`."""

    rate: float
    always_drops: bool = False  # So it does in the file's own runtime, as it was exported in training mode.
    # The operands inside the composites before it. Its mask is the same whether those are whole or in parts.
    salt_offset: int = 0
    preserves_values = True

    def infer(self, *inputs: TensorType) -> TensorType:
        if not 0 <= self.rate < 1:
            raise ShapeError(f"the rate must be at least 0 and below 1, but is {self.rate}")
        return super().infer(*inputs)


@dataclass(frozen=True)
class DropoutMask(Op):
    """From one int32 key per sample, `size` numbers each: 0 with probability `rate`, else 1 / (1 - rate).

    Element i is dropped if `mix(mix(key + salt) ^ i) >> 8` is below `floor(rate 2^24)`, in uint32 arithmetic, where
    `mix` is MurmurHash3's finalizer. A mask thus depends on its key alone, and not on micro-batches or threads.
    """

    rate: float
    salt: int  # Tells the graph's masks apart.
    size: int
    dtype: DType

    def infer(self, keys: TensorType) -> TensorType:
        require_type(keys, TensorType(INT32, (keys.size,)), "keys")
        return TensorType(self.dtype, (keys.size, self.size))

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        return self, 0
