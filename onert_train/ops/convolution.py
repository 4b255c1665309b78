"""Convolutions, and their gradients with respect to the image and the filter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, ClassVar

from onert_train.ir import Op, Shape, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_float, require_rank, require_type
from onert_train.ops.window import Pair, Sliding, Window, image_size

if TYPE_CHECKING:
    from onert_train.ops.value import Value


def _check_operands(window: Window, x: TensorType, w: TensorType) -> None:
    require_rank(x, 4, "image")
    require_rank(w, 4, "filter")
    require_float(x, w)
    if w.shape[1:3] != window.size or w.size == 0:
        raise ShapeError(f"the filter {w} does not match a window of {list(window.size)}")


@dataclass(frozen=True)
class Conv2D(Sliding):
    """(x, w). The filter is [outputs, height, width, inputs / groups]."""

    groups: int = 1
    weight_kinds: ClassVar[Mapping[int, str]] = {1: "kernel"}

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        _check_operands(self.window, x, w)
        if self.groups < 1 or x.shape[3] != w.shape[3] * self.groups or w.shape[0] % self.groups:
            raise ShapeError(f"the filter {w} does not fit the channels of {x} in {self.groups} group(s)")
        return self.window.output(x, w.shape[0])

    def gradient(self, dy: Value, y: Value, x: Value, w: Value) -> tuple[Value, Value]:
        dw = x.apply(Conv2DFilterGradient(self.window, self.groups), dy)
        return dy.apply(Conv2DInputGradient(self.window, image_size(x.type), self.groups), w), dw

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return output.size * prod(inputs[1].shape[1:])


@dataclass(frozen=True)
class Conv2DInputGradient(Sliding):
    """(dy, w) to dx, whose height and width are `image`. Also known as transposed convolution."""

    image: Pair
    groups: int = 1
    weight_kinds: ClassVar[Mapping[int, str]] = {1: "kernel"}

    def infer(self, dy: TensorType, w: TensorType) -> TensorType:
        _check_operands(self.window, dy, w)
        dx = dy.with_shape((dy.shape[0], *self.image, w.shape[3] * self.groups))
        require_type(dy, Conv2D(self.window, self.groups).infer(dx, w), "gradient")
        return dx

    def gradient(self, ddx: Value, dx: Value, dy: Value, w: Value) -> tuple[Value, Value]:
        dw = ddx.apply(Conv2DFilterGradient(self.window, self.groups), dy)
        return ddx.apply(Conv2D(self.window, self.groups), w), dw

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return inputs[0].size * prod(inputs[1].shape[1:])


@dataclass(frozen=True)
class Conv2DFilterGradient(Op):
    """(x, dy) to dw."""

    window: Window
    groups: int = 1

    def infer(self, x: TensorType, dy: TensorType) -> TensorType:
        require_rank(x, 4, "image")
        require_rank(dy, 4, "gradient")
        dw = x.with_shape((dy.shape[3], *self.window.size, x.shape[3] // max(self.groups, 1)))
        require_type(dy, Conv2D(self.window, self.groups).infer(x, dw), "gradient")
        return dw

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return inputs[1].size * prod(output.shape[1:])


class DepthwiseConv2D(Sliding):
    """(x, w). The filter is [1, height, width, channels * multiplier].

    Output channel `c * multiplier + m` comes from input channel `c`.
    """

    weight_kinds: ClassVar[Mapping[int, str]] = {1: "kernel"}

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        _check_operands(self.window, x, w)
        y = self.window.output(x, w.shape[3])
        if w.shape[0] != 1 or w.shape[3] % x.shape[3]:
            raise ShapeError(f"the filter {w} must be [1, height, width, a multiple of the channels of {x}]")
        return y

    def gradient(self, dy: Value, y: Value, x: Value, w: Value) -> tuple[Value, Value]:
        dw = x.apply(DepthwiseConv2DFilterGradient(self.window), dy)
        return dy.apply(DepthwiseConv2DInputGradient(self.window, x.shape), w), dw

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return output.size * prod(self.window.size)


@dataclass(frozen=True)
class DepthwiseConv2DInputGradient(Op):
    """(dy, w) to dx, of `shape`."""

    window: Window
    shape: Shape

    def infer(self, dy: TensorType, w: TensorType) -> TensorType:
        dx = dy.with_shape(self.shape)
        require_type(dy, DepthwiseConv2D(self.window).infer(dx, w), "gradient")
        return dx

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return inputs[0].size * prod(self.window.size)


@dataclass(frozen=True)
class DepthwiseConv2DFilterGradient(Op):
    """(x, dy) to dw."""

    window: Window

    def infer(self, x: TensorType, dy: TensorType) -> TensorType:
        require_rank(dy, 4, "gradient")
        dw = x.with_shape((1, *self.window.size, dy.shape[3]))
        require_type(dy, DepthwiseConv2D(self.window).infer(x, dw), "gradient")
        return dw

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return inputs[1].size * prod(self.window.size)
