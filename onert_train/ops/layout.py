"""Operations that lowering adds where backends differ in memory space or layout."""

from __future__ import annotations

from dataclasses import dataclass

from onert_train.ir import Op, Shape, TensorType
from onert_train.ops import convolution, pooling
from onert_train.ops.base import reordered

TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)

# For each operation on images: the positions of the inputs that are images, and whether its output is one.
IMAGES: dict[type[Op], tuple[tuple[int, ...], bool]] = {
    convolution.Conv2D: ((0,), True),
    convolution.Conv2DInputGradient: ((0,), True),
    convolution.Conv2DFilterGradient: ((0, 1), False),
    convolution.DepthwiseConv2D: ((0,), True),
    convolution.DepthwiseConv2DInputGradient: ((0,), True),
    convolution.DepthwiseConv2DFilterGradient: ((0, 1), False),
    pooling.MaxPool2D: ((0,), True),
    pooling.MaxPool2DGradient: ((0, 1), True),
    pooling.AveragePool2D: ((0,), True),
    pooling.AveragePool2DGradient: ((0,), True),
}


@dataclass(frozen=True)
class ChannelsFirst(Op):
    """`op`, on images of [batch, channels, height, width]. Filters keep their layout."""

    op: Op

    @property
    def name(self) -> str:
        return f"{self.op.name}[NCHW]"

    def infer(self, *inputs: TensorType) -> TensorType:
        (output,) = self.op.output_types(*self._channels_last(inputs))
        return _transposed(output, TO_CHANNELS_FIRST) if IMAGES[type(self.op)][1] else output

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        plain = self._channels_last(inputs)
        return self.op.multiply_adds(plain, *self.op.output_types(*plain))

    def _channels_last(self, inputs: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
        images, _ = IMAGES[type(self.op)]
        return tuple(_transposed(x, TO_CHANNELS_LAST) if at in images else x for at, x in enumerate(inputs))


def _transposed(x: TensorType, order: tuple[int, ...]) -> TensorType:
    return x.with_shape(reordered(x.shape, order))


@dataclass(frozen=True)
class Permute(Op):
    """Copies a tensor from one memory space to another. The host's has no name."""

    source: str
    destination: str

    def infer(self, x: TensorType) -> TensorType:
        return x


@dataclass(frozen=True)
class Reshaped(Op):
    """A Reshape outside the host's planned memory, where there are no views."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)
