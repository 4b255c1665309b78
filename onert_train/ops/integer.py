"""Frozen quantized layers in integer arithmetic. None has a gradient.

Every activation is uint8: a file's int8 is the same with 128 added to the numbers and to the zero point.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from onert_train.ir import FLOAT32, INT32, BatchAxes, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_float, require_type
from onert_train.ops.convolution import Conv2D, DepthwiseConv2D
from onert_train.ops.pooling import MaxPool2D
from onert_train.ops.window import Sliding

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


class Levels(NamedTuple):
    """How a rounded result is stored: the zero point is added, and the sum is clamped."""

    zero_point: int = 0
    low: int = 0
    high: int = 255


def _real(x: TensorType) -> TensorType:
    """Returns the type that an activation would have in the float layer."""
    require_type(x, TensorType(UINT8, x.shape), "activation")
    return TensorType(FLOAT32, x.shape)


@dataclass(frozen=True)
class IntegerLayer(Sliding):
    """(x, w, bias, scales): sums (x - input_zero) * (w - weight_zero) and the bias in int32, which must hold that.

    Each sum is converted to float32, multiplied by its channel's scale and rounded with ties to even, as
    XNNPACK on x86 and ONNX Runtime do. The filter is int8 or uint8. Padding stands for zero.
    """

    input_zero: int
    weight_zero: int
    output: Levels

    @property
    def in_floats(self) -> Sliding:
        raise NotImplementedError

    def infer(self, x: TensorType, w: TensorType, bias: TensorType, scales: TensorType) -> TensorType:
        if w.dtype not in (INT8, UINT8):
            raise ShapeError(f"the filter must be int8 or uint8, but is {w}")
        (y,) = self.in_floats.output_types(_real(x), TensorType(FLOAT32, w.shape))
        require_type(bias, TensorType(INT32, y.shape[3:]), "bias")
        require_float(scales)
        require_type(scales, scales.with_shape(y.shape[3:]), "scales")
        return x.with_shape(y.shape)

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return prod(output.shape[:3]) * inputs[1].size


@dataclass(frozen=True)
class IntegerConv2D(IntegerLayer):
    """A dense layer is one on images of a single pixel."""

    groups: int = 1

    @property
    def in_floats(self) -> Sliding:
        return Conv2D(self.window, self.groups)


class IntegerDepthwiseConv2D(IntegerLayer):
    @property
    def in_floats(self) -> Sliding:
        return DepthwiseConv2D(self.window)


@dataclass(frozen=True)
class IntegerPool2D(Sliding):
    output: Levels

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(MaxPool2D(self.window).infer(_real(x)).shape)


class IntegerMaxPool2D(IntegerPool2D):
    """The input has the output's scale and zero point."""


@dataclass(frozen=True)
class IntegerAveragePool2D(IntegerPool2D):
    """Rounds the sum of (x - input_zero), times scale / count in float32. Ties go to even, or away from zero."""

    input_zero: int
    scale: float
    ties_away: bool = False


@dataclass(frozen=True)
class IntegerAdd(Op):
    """(a, b) of one shape: rounds the sum of (x - zero) * multiplier over 2^shift. Ties go to even, or up."""

    zeros: tuple[int, int]
    multipliers: tuple[int, int]  # At most 2^21 in magnitude.
    shift: int  # From 1 to 30.
    output: Levels
    ties_up: bool = False

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require_type(b, a, "second summand")
        return a.with_shape(_real(a).shape)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        return (self, axes[0]) if axes[0] is not None and axes[0] == axes[1] else None
