"""Convolutions and pools. A sequence is treated as an image of height 1."""

from __future__ import annotations

from math import inf, prod

import numpy as np

from onert_train.formats.onnx.operators.attributes import choice
from onert_train.formats.onnx.operators.images import channels_first, channels_last
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.composites import statistics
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
    """Channels last, and in at least single precision."""
    if x.rank > 4:
        raise UnsupportedError(f"its window has {x.rank - 2} dimensions; only 1 and 2 are supported")
    if x.rank < 3:
        raise ShapeError(f"it needs a sequence or an image with channels, not {x.type}")
    moved = channels_last(statistics.widened(x))
    return moved if x.rank == 4 else moved.reshape((x.shape[0], 1, *moved.shape[1:]))


def _restored(y: Value, like: Value) -> Value:
    y = y.astype(like.dtype) if y.type.is_float else y
    return channels_first(y if like.rank == 4 else y.reshape((y.shape[0], *y.shape[2:])))


def _pair(numbers: list[int], x: Value, neutral: int, name: str) -> Pair:
    if numbers and len(numbers) != x.rank - 2:
        raise ShapeError(f"its {name} {numbers} do not match the {x.rank - 2} spatial axes of {x.type}")
    *_, height, width = neutral, neutral, *numbers
    return height, width


def _attribute(node: Node, name: str, x: Value, neutral: int) -> Pair:
    return _pair(list(node.ints(name, ())), x, neutral, name)


def _auto_pad(node: Node) -> str:
    return choice(node, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


def _stated_window(node: Node, x: Value, size: Pair) -> Window:
    pads = list(node.ints("pads", ())) if _auto_pad(node) in ("NOTSET", "") else []
    before, after = _pair(pads[: x.rank - 2], x, 0, "pads"), _pair(pads[x.rank - 2 :], x, 0, "pads")
    stride, dilation = _attribute(node, "strides", x, 1), _attribute(node, "dilations", x, 1)
    if min(*size, *stride, *dilation) < 1:
        raise ShapeError("the window's size, strides and dilations must be positive")
    return Window(size, stride, dilation, ((before[0], after[0]), (before[1], after[1])))


def _window(node: Node, x: Value, image: Value, size: Pair) -> Window:
    window, mode = _stated_window(node, x, size), _auto_pad(node)
    if not mode.startswith("SAME"):
        return window
    rows, columns = window.same(image_size(image.type)).padding
    return window._replace(padding=(rows, columns) if mode == "SAME_UPPER" else (rows[::-1], columns[::-1]))


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y.apply(BiasAdd(), bias.astype(y.dtype))


@operator("Conv")
def conv(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    require_rank(w.type, x.rank, "filter")
    image, kernel, groups = _image(x), _image(w), node.int("group", 1)
    window = _window(node, x, image, image_size(kernel.type))
    if 1 < groups == x.shape[1] and w.shape[1] == 1:
        y = image.apply(DepthwiseConv2D(window), kernel.transpose((3, 1, 2, 0)))
    else:
        y = image.apply(Conv2D(window, groups), kernel)
    return _restored(_biased(y, bias), x)


@operator("ConvTranspose")
def conv_transpose(node: Node, x: Value, w: Value, bias: Value | None = None) -> Value:
    require_rank(w.type, x.rank, "filter")
    image, kernel = _image(x), _image(w)
    window, mode = _stated_window(node, x, image_size(kernel.type)), _auto_pad(node)
    extra = _attribute(node, "output_padding", x, 0)
    asked = list(node.ints("output_shape", ()))[2 - x.rank :]  # Some files start it with batch and channels.
    sizes, padding, zeros = [], [], []
    for axis, size in enumerate(image_size(image.type)):
        stride = window.stride[axis]
        reach = stride * (size - 1) + window.span(axis)
        before, wanted = window.padding[axis][0], reach + extra[axis] - sum(window.padding[axis])
        if asked or mode.startswith("SAME"):
            wanted = _pair(asked, x, 1, "output sizes")[axis] if asked else size * stride
            total = max(reach + extra[axis] - wanted, 0)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        # Any longer, and the convolution that this transposes would take another step.
        sizes.append(min(wanted, reach - before + stride - 1))
        padding.append((before, max(reach - before - wanted, 0)))
        zeros.append((0, wanted - sizes[-1]))
    window = window._replace(padding=(padding[0], padding[1]))
    y = image.apply(Conv2DInputGradient(window, (sizes[0], sizes[1]), node.int("group", 1)), kernel)
    return _restored(_biased(_padded(y, (zeros[0], zeros[1])), bias), x)


def _padded(image: Value, padding: tuple[Pair, Pair], fill: float = 0.0) -> Value:
    return image if padding == _NO_PADDING else image.apply(Pad(((0, 0), *padding, (0, 0)), fill))


def _pool_windows(node: Node, x: Value, image: Value) -> tuple[Window, Window]:
    """Returns the window as stated, and with the further padding that `ceil_mode` implies."""
    window = _window(node, x, image, _pair(node.ints("kernel_shape"), x, 1, "window sizes"))
    if not node.int("ceil_mode", 0):
        return window, window
    padding = []
    for axis, size in enumerate(image_size(image.type)):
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
    _, window = _pool_windows(node, x, image)
    if _may_miss(window, image):
        y = _padded(image, window.padding, -inf).apply(MaxPool2D(window._replace(padding=_NO_PADDING)))
    else:
        y = image.apply(MaxPool2D(window))
    results = [y]
    if any(node.outputs[1:]):
        results.append(_winners(image, window, image_size(y.type), bool(node.int("storage_order", 0))))
    return [_restored(result, x) for result in results]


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
    image = _image(x)
    stated, window = _pool_windows(node, x, image)
    if node.int("count_include_pad", 0):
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
    return _restored(image.apply(AveragePool2D(window)), x)


@operator("LpPool")
def lp_pool(node: Node, x: Value) -> Value:
    image, order = _image(x), _order(node)
    _, window = _pool_windows(node, x, image)
    powers = _padded(power(abs(image), order), window.padding)
    sums = powers.apply(AveragePool2D(window._replace(padding=_NO_PADDING))) * prod(window.size)
    return _restored(statistics.root(sums, order), x)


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
