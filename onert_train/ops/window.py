"""The geometry that convolution and pooling share. Images are [batch, height, width, channels]."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from onert_train.ir import BatchAxes, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ir.types import MAX_ELEMENTS, ceil_div
from onert_train.ops.base import Differentiable, require_rank

Pair: TypeAlias = tuple[int, int]


class Window(NamedTuple):
    """Each field holds the height's value, then the width's."""

    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))  # Before and after.

    def span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def same(self, image: Pair) -> Window:
        """Pads as TensorFlow's SAME does: one output per stride, and the odd pixel at the end."""
        self._check()
        totals = [
            max((ceil_div(size, self.stride[axis]) - 1) * self.stride[axis] + self.span(axis) - size, 0)
            for axis, size in enumerate(image)
        ]
        rows, columns = ((total // 2, total - total // 2) for total in totals)
        return self._replace(padding=(rows, columns))

    def output(self, x: TensorType, channels: int) -> TensorType:
        """Returns the type of the result of sliding over the image `x`."""
        require_rank(x, 4, "image")
        self._check()
        if 0 in x.shape[1:]:
            raise ShapeError(f"the image {x} is empty")
        padded = [x.shape[1 + axis] + sum(self.padding[axis]) for axis in (0, 1)]
        x.with_shape((x.shape[0], *padded, x.shape[3])).check()
        if any(padded[axis] < self.span(axis) for axis in (0, 1)):
            raise ShapeError(
                f"a window of {self.span(0)}x{self.span(1)} does not fit in {x} with its padding"
            )
        height, width = ((padded[axis] - self.span(axis)) // self.stride[axis] + 1 for axis in (0, 1))
        return x.with_shape((x.shape[0], height, width, channels))

    def _check(self) -> None:
        steps = (*self.size, *self.stride, *self.dilation)
        if min(steps) < 1 or max(steps) > MAX_ELEMENTS or min(*self.padding[0], *self.padding[1]) < 0:
            raise ShapeError(f"size, stride and dilation must be positive, and padding not negative: {self}")


@dataclass(frozen=True)
class Sliding(Differentiable):
    """An operation that slides a window over each image of its first input."""

    window: Window

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        return (self, 0) if axes[0] == 0 and all(axis is None for axis in axes[1:]) else None


def image_size(x: TensorType) -> Pair:
    require_rank(x, 4, "image")
    return x.shape[1], x.shape[2]
