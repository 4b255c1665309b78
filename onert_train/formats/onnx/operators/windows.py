"""Convolutions and pools. A sequence is treated as an image of height 1."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import NamedTuple

import numpy as np

from onert_train.formats.onnx.operators.attributes import choice
from onert_train.formats.onnx.operators.images import channels_first, channels_last
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.composites import statistics, volumes
from onert_train.ops.composites.activations import power
from onert_train.ops.composites.shapes import take
from onert_train.ops.convolution import Conv2D, Conv2DInputGradient, DepthwiseConv2D
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.indexing import ArgMax
from onert_train.ops.movement import Pad
from onert_train.ops.pooling import AveragePool2D, MaxPool2D
from onert_train.ops.value import Value
from onert_train.ops.window import Pair, Window, image_size

_NO_PADDING = ((0, 0), (0, 0))


def _image(x: Value) -> Value:
    """Puts the channels last, in at least single precision. A volume stays one."""
    if x.rank > 5:
        raise UnsupportedError(f"its window has {x.rank - 2} dimensions; only 1, 2 and 3 are supported")
    if x.rank < 3:
        raise ShapeError(f"it needs a sequence or an image with channels, not {x.type}")
    moved = channels_last(statistics.widened(x))
    return moved if x.rank > 3 else moved.reshape((x.shape[0], 1, *moved.shape[1:]))


def _restored(y: Value, like: Value) -> Value:
    y = y.astype(like.dtype) if y.type.is_float else y
    return channels_first(y if like.rank > 3 else y.reshape((y.shape[0], *y.shape[2:])))


class _Axes(NamedTuple):
    """Reads a node's attributes for the last two axes of `x`, or for a volume's depth and an axis of one element."""

    node: Node
    x: Value
    is_depth: bool = False

    def pair(self, numbers: Sequence[int], neutral: int, name: str) -> Pair:
        if numbers and len(numbers) != (count := self.x.rank - 2):
            raise ShapeError(
                f"its {name} {list(numbers)} do not match the {count} spatial axes of {self.x.type}"
            )
        *_, depth, height, width = neutral, neutral, neutral, *numbers
        return (depth, neutral) if self.is_depth else (height, width)

    def attribute(self, name: str, neutral: int) -> Pair:
        return self.pair(self.node.ints(name, ()), neutral, name)

    def sizes(self, tensor: Value) -> Pair:
        return self.pair(tensor.shape[2:], 1, "sizes")

    @property
    def auto_pad(self) -> str:
        return choice(self.node, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")

    def stated_window(self, size: Pair) -> Window:
        pads, half = (
            list(self.node.ints("pads", ())) if self.auto_pad in ("NOTSET", "") else [],
            self.x.rank - 2,
        )
        before, after = self.pair(pads[:half], 0, "pads"), self.pair(pads[half:], 0, "pads")
        stride, dilation = self.attribute("strides", 1), self.attribute("dilations", 1)
        if min(*size, *stride, *dilation) < 1:
            raise ShapeError("the window's size, strides and dilations must be positive")
        return Window(size, stride, dilation, ((before[0], after[0]), (before[1], after[1])))

    def window(self, size: Pair) -> Window:
        window, mode = self.stated_window(size), self.auto_pad
        if not mode.startswith("SAME"):
            return window
        rows, columns = window.same(self.sizes(self.x)).padding
        return window._replace(
            padding=(rows, columns) if mode == "SAME_UPPER" else (rows[::-1], columns[::-1])
        )


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y.apply(BiasAdd(), bias.astype(y.dtype))


@operator("Conv")
def conv(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    require_rank(w.type, x.rank, "filter")
    image, kernel, groups = _image(x), _image(w), node.int("group", 1)
    depth, window = (axes.window(axes.sizes(w)) for axes in (_Axes(node, x, True), _Axes(node, x)))
    if x.rank == 5:
        return _restored(volumes.convolve(image, kernel, bias, depth, window, groups), x)
    if 1 < groups == x.shape[1] and w.shape[1] == 1:
        y = image.apply(DepthwiseConv2D(window), kernel.transpose((3, 1, 2, 0)))
    else:
        y = image.apply(Conv2D(window, groups), kernel)
    return _restored(_biased(y, bias), x)


@operator("ConvTranspose")
def conv_transpose(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    require_rank(w.type, x.rank, "filter")
    image, kernel, groups = _image(x), _image(w), node.int("group", 1)
    window, sizes, zeros = _transposed_window(_Axes(node, x), w)
    if x.rank < 5:
        y = _padded(image.apply(Conv2DInputGradient(window, sizes, groups), kernel), zeros)
    else:
        depth, (length, _), (frames, _) = _transposed_window(_Axes(node, x, True), w)
        y = volumes.convolve_transposed(image, kernel, depth, window, length, sizes, groups)
        y = _padded(y, (frames, *zeros))
    return _restored(_biased(y, bias), x)


def _transposed_window(axes: _Axes, w: Value) -> tuple[Window, Pair, tuple[Pair, Pair]]:
    """Returns the window and the image of the convolution that is transposed, and the zeros around the result."""
    window, mode, extra = (
        axes.stated_window(axes.sizes(w)),
        axes.auto_pad,
        axes.attribute("output_padding", 0),
    )
    asked = list(axes.node.ints("output_shape", ()))[
        2 - w.rank :
    ]  # Some files start it with batch and channels.
    sizes, padding, zeros = [], [], []
    for axis, size in enumerate(axes.sizes(axes.x)):
        stride = window.stride[axis]
        reach = stride * (size - 1) + window.span(axis)
        before, wanted = window.padding[axis][0], reach + extra[axis] - sum(window.padding[axis])
        if asked or mode.startswith("SAME"):
            wanted = axes.pair(asked, 1, "output sizes")[axis] if asked else size * stride
            total = max(reach + extra[axis] - wanted, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        # Any longer, and the convolution that this transposes would take another step.
        sizes.append(min(wanted, reach - before + stride - 1))
        padding.append((before, max(reach - before - wanted, 0)))
        zeros.append((0, wanted - sizes[-1]))
    return window._replace(padding=(padding[0], padding[1])), (sizes[0], sizes[1]), (zeros[0], zeros[1])


def _padded(image: Value, padding: Sequence[Pair], fill: float = 0.0) -> Value:
    return image.apply(Pad(((0, 0), *padding, (0, 0)), fill)) if any(map(any, padding)) else image


def _pooled(node: Node, x: Value, pool: Callable[[_Axes, Value], Value], image: Value) -> Value:
    over_plane, over_depth = (partial(pool, _Axes(node, x, is_depth)) for is_depth in (False, True))
    return volumes.pool(image, over_plane, over_depth) if x.rank == 5 else over_plane(image)


def _pool_windows(axes: _Axes) -> tuple[Window, Window]:
    """Returns the window as stated, and with the further padding that `ceil_mode` implies."""
    window = axes.window(axes.pair(axes.node.ints("kernel_shape"), 1, "window sizes"))
    if not axes.node.int("ceil_mode", 0):
        return window, window
    padding = []
    for axis, size in enumerate(axes.sizes(axes.x)):
        (before, after), stride = window.padding[axis], window.stride[axis]
        last = -((window.span(axis) - size - before - after) // stride) * stride
        # No window starts in the padding at the end.
        last -= stride if last >= before + size else 0
        padding.append((before, max(last + window.span(axis) - before - size, 0)))
    return window, window._replace(padding=(padding[0], padding[1]))


def _may_miss(window: Window, image: Value) -> bool:
    """Tells whether a window might hold nothing but padding, which the IR's pools refuse."""
    return any(
        max(window.padding[axis]) >= window.span(axis)
        or (window.size[axis] > 1 and window.dilation[axis] > size)
        for axis, size in enumerate(image_size(image.type))
    )


@operator("MaxPool")
def max_pool(node: Node, x: Value) -> list[Value]:
    image = _image(x)
    results = [y := _pooled(node, x, _maximum, image)]
    if any(node.outputs[1:]):
        if x.rank == 5:
            raise UnsupportedError("the indices of the maxima are supported in 1 and 2 dimensions only")
        _, window = _pool_windows(_Axes(node, x))
        results.append(_winners(image, window, image_size(y.type), bool(node.int("storage_order", 0))))
    return [_restored(result, x) for result in results]


def _maximum(axes: _Axes, image: Value) -> Value:
    _, window = _pool_windows(axes)
    if _may_miss(window, image):
        image, window = _padded(image, window.padding, -inf), window._replace(padding=_NO_PADDING)
    return image.apply(MaxPool2D(window))


def _winners(image: Value, window: Window, steps: Pair, by_columns: bool) -> Value:
    """Returns the place of each window's maximum in the flattened, channels-first input."""
    batch, height, width, channels = image.shape
    image.type.with_shape((batch, *steps, prod(window.size), channels)).check()
    image.tracer.reserve_table(steps[0] * window.size[0] + steps[1] * window.size[1] + batch * channels)
    rows, columns = (
        np.arange(steps[axis])[:, None] * window.stride[axis]
        + np.arange(window.size[axis]) * window.dilation[axis]
        for axis in (0, 1)
    )
    seen = take(take(_padded(image, window.padding, -inf), 2, columns), 1, rows).transpose((0, 1, 3, 2, 4, 5))
    tap = seen.reshape((batch, *steps, -1, channels)).apply(ArgMax(3)).reshape((batch, *steps, channels))
    down = tap / window.size[1]
    row = down * window.dilation[0] + (rows[:, :1, None] - window.padding[0][0])
    column = (tap - down * window.size[1]) * window.dilation[1] + (columns[:, :1] - window.padding[1][0])
    planes = np.arange(batch * channels).reshape((batch, 1, 1, channels)) * (height * width)
    return (column * height + row if by_columns else row * width + column) + planes


@operator("AveragePool")
def average_pool(node: Node, x: Value) -> Value:
    return _restored(_pooled(node, x, _average, _image(x)), x)


def _average(axes: _Axes, image: Value) -> Value:
    stated, window = _pool_windows(axes)
    if axes.node.int("count_include_pad", 0):
        # The stated padding counts as zeros. What `ceil_mode` adds to it never counts.
        rows, columns = (
            (before, min(after, needed))
            for (before, after), (_, needed) in zip(stated.padding, window.padding, strict=True)
        )
        image = _padded(image, (rows, columns))
        beyond = (0, window.padding[0][1] - rows[1]), (0, window.padding[1][1] - columns[1])
        window = window._replace(padding=beyond)
    if _may_miss(window, image):
        raise UnsupportedError("a window could hold nothing but padding")
    return image.apply(AveragePool2D(window))


@operator("LpPool")
def lp_pool(node: Node, x: Value) -> Value:
    image, order = _image(x), _order(node)
    return _restored(statistics.root(_pooled(node, x, _sum, power(abs(image), order)), order), x)


def _sum(axes: _Axes, image: Value) -> Value:
    _, window = _pool_windows(axes)
    means = _padded(image, window.padding).apply(AveragePool2D(window._replace(padding=_NO_PADDING)))
    return means * prod(window.size)


def _order(node: Node) -> int:
    if (order := node.int("p", 2)) < 1:
        raise ShapeError(f"its p must be positive, not {order}")
    return order


@operator("GlobalAveragePool")
def global_average_pool(node: Node, x: Value) -> Value:
    return channels_first(channels_last(x).mean(range(1, x.rank - 1), True))


@operator("GlobalMaxPool")
def global_max_pool(node: Node, x: Value) -> Value:
    return channels_first(statistics.reduce_max(channels_last(x), range(1, x.rank - 1), True))


@operator("GlobalLpPool")
def global_lp_pool(node: Node, x: Value) -> Value:
    return channels_first(statistics.norm(channels_last(x), range(1, x.rank - 1), _order(node)))
