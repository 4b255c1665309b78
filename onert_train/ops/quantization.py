"""Operations that stand between a file's 8-bit and 16-bit numbers and the float32 that everything computes in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onert_train.ir import FLOAT32, DType, Stage, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ir.quantization import Quantization
from onert_train.ops.base import broadcast_shape, require_float, require_type
from onert_train.ops.elementwise import Elementwise, FloatFunction
from onert_train.ops.value import Value

FLOAT16 = np.dtype(np.float16)
FLOAT16_MAX = 65504.0


class Scaled(Elementwise):
    """The last two inputs are a scale and a zero point, which broadcast against the others."""

    arity = 3

    def infer(self, *inputs: TensorType) -> TensorType:
        result = super().infer(*inputs)
        *tensors, scale, zero_point = inputs
        require_type(zero_point, scale, "zero point")
        if any(x.shape != broadcast_shape(x.shape, result.shape) for x in tensors):
            raise ShapeError(f"the scale {scale} does not fit {' and '.join(map(str, tensors))}")
        return result


@dataclass(frozen=True)
class Quantize(Scaled):
    """(x, scale, zero point): the integers that stand for x."""

    dtype: DType
    # Raises `NonFiniteError`. No integer stands for NaN, so a step would not notice it.
    refuses_nan: bool = False

    def result_dtype(self, *inputs: TensorType) -> DType:
        require_float(*inputs)
        return self.dtype


class Dequantize(Scaled):
    """(stored, scale, zero point): the real values."""

    preserves_values = True
    # Any earlier, and a weight would stay in memory as floats.
    earliest_stage = Stage.BODY

    def result_dtype(self, *inputs: TensorType) -> DType:
        require_float(*inputs[1:])
        return inputs[1].dtype


@dataclass(frozen=True)
class FakeQuantize(Scaled):
    """(x, scale, zero point): x as it is after being stored in the integers from `low` to `high`."""

    low: int
    high: int
    is_elastic: bool = False  # The scale follows x, which must therefore be free to leave the range.
    floats_only = True
    preserves_values = True

    def gradient(self, dy: Value, y: Value, x: Value, *parameters: Value) -> tuple[Value, None, None]:
        if self.is_elastic:
            return dy, None, None
        # Straight through the rounding, but not through the clamp, which often stands in for a ReLU.
        return dy.apply(FakeQuantizeGradient(self.low, self.high), x, *parameters), None, None


@dataclass(frozen=True)
class FakeQuantizeGradient(Scaled):
    """(dy, x, scale, zero point): dy where x rounds to one of the integers, and zero where it is clamped."""

    low: int
    high: int
    arity = 4
    floats_only = True


class FakeHalf(FloatFunction):
    """x as it is after being stored in float16. What is too large becomes the largest finite number."""

    preserves_values = True

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy,)


def mark(value: Value, quantization: Quantization) -> Value:
    operands = value.tracer.operands
    operands[value.index] = operands[value.index]._replace(quantization=quantization)
    return value


def dequantize(stored: Value, quantization: Quantization | None = None) -> Value:
    """Emits the real values. Without a quantization, `stored` is float16."""
    one, zero = np.ones((), FLOAT32), np.zeros((), FLOAT32)
    parameters = (quantization.scale, quantization.zero_point) if quantization else (one, zero)
    marked = mark(stored, quantization) if quantization else stored
    return marked.apply(Dequantize(), *map(stored.tracer.constant, parameters))


def fake_quantize(x: Value, quantization: Quantization) -> Value:
    rounded = x.apply(FakeQuantize(*quantization.levels), quantization.scale, quantization.zero_point)
    return mark(rounded, quantization)
