"""Pooling. Padding is never a candidate for the maximum, and does not count in the average."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from onert_train.ir import Op, Shape, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_float, require_rank, require_type
from onert_train.ops.window import Sliding, Window

if TYPE_CHECKING:
    from onert_train.ops.value import Value


class Pool2D(Sliding):
    def infer(self, x: TensorType) -> TensorType:
        require_rank(x, 4, "image")
        require_float(x)
        y = self.window.output(x, x.shape[3])
        for axis in (0, 1):
            steps_over_image = self.window.size[axis] > 1 and self.window.dilation[axis] > x.shape[1 + axis]
            if steps_over_image or max(self.window.padding[axis]) >= self.window.span(axis):
                raise ShapeError(f"a window could hold nothing but padding: {self.window}")
        return y


class MaxPool2D(Pool2D):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.apply(MaxPool2DGradient(self.window), x),)


@dataclass(frozen=True)
class MaxPool2DGradient(Op):
    """(dy, x) to dx. In a tie, the first element of the window takes the gradient."""

    window: Window

    def infer(self, dy: TensorType, x: TensorType) -> TensorType:
        require_type(dy, MaxPool2D(self.window).infer(x), "gradient")
        return x


class AveragePool2D(Pool2D):
    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (dy.apply(AveragePool2DGradient(self.window, x.shape)),)


@dataclass(frozen=True)
class AveragePool2DGradient(Op):
    """dy to dx, of `shape`."""

    window: Window
    shape: Shape

    def infer(self, dy: TensorType) -> TensorType:
        dx = dy.with_shape(self.shape)
        require_type(dy, AveragePool2D(self.window).infer(dx), "gradient")
        return dx
