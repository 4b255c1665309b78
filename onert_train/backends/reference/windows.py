"""Convolution and pooling, as sums over the taps of the window."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from onert_train.backends.reference.registry import ArrayLibrary, kernel
from onert_train.ir import Array, Shape
from onert_train.ops import convolution, pooling
from onert_train.ops.window import Window


def _pad(window: Window, x: Array, fill: float = 0.0) -> Array:
    return np.pad(x, ((0, 0), *window.padding, (0, 0)), constant_values=fill)


def _taps(window: Window, padded: Array) -> Iterator[tuple[int, int, Array]]:
    """Yields, for each row and column of the window, a view of the pixel that it covers at every output position."""
    spare_rows, spare_columns = (padded.shape[1 + axis] - window.span(axis) for axis in (0, 1))
    for i, j in np.ndindex(*window.size):
        top, left = i * window.dilation[0], j * window.dilation[1]
        rows = slice(top, top + spare_rows + 1, window.stride[0])
        columns = slice(left, left + spare_columns + 1, window.stride[1])
        yield i, j, padded[:, rows, columns]


def _scatter(window: Window, shape: Shape, dy: Array, share: Callable[[int, int], Array]) -> Array:
    """Adds `share(i, j)` to the pixels under each tap, which is the transpose of `_taps`."""
    padded = _pad(window, np.zeros(shape, dy.dtype))
    for i, j, pixels in _taps(window, padded):
        pixels += share(i, j)
    (top, _), (left, _) = window.padding
    return padded[:, top : top + shape[1], left : left + shape[2]]


def _by_group(x: Array, groups: int) -> Array:
    """Arranges as [groups, pixels, channels in a group]."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _group_filters(w: Array, groups: int) -> Array:
    """Arranges as [height, width, groups, outputs in a group, inputs in a group]."""
    return np.ascontiguousarray(w.reshape(groups, -1, *w.shape[1:]).transpose(2, 3, 0, 1, 4))


@kernel(convolution.Conv2D, numpy_only=True)
def convolve(xp: ArrayLibrary, op: convolution.Conv2D, x: Array, w: Array) -> Any:
    filters, taps = _group_filters(w, op.groups), list(_taps(op.window, _pad(op.window, x)))
    y = reduce(np.add, (_by_group(pixels, op.groups) @ filters[i, j].swapaxes(1, 2) for i, j, pixels in taps))
    return y.swapaxes(0, 1).reshape(*taps[0][2].shape[:3], w.shape[0])


@kernel(convolution.Conv2DInputGradient, numpy_only=True)
def convolve_input_gradient(
    xp: ArrayLibrary, op: convolution.Conv2DInputGradient, dy: Array, w: Array
) -> Array:
    filters, grouped = _group_filters(w, op.groups), _by_group(dy, op.groups)
    channels = w.shape[3] * op.groups

    def share(i: int, j: int) -> Any:
        return (grouped @ filters[i, j]).swapaxes(0, 1).reshape(*dy.shape[:3], channels)

    return _scatter(op.window, (dy.shape[0], *op.image, channels), dy, share)


@kernel(convolution.Conv2DFilterGradient, numpy_only=True)
def convolve_filter_gradient(
    xp: ArrayLibrary, op: convolution.Conv2DFilterGradient, x: Array, dy: Array
) -> Array:
    dw = np.empty((dy.shape[3], *op.window.size, x.shape[3] // op.groups), x.dtype)
    for i, j, pixels in _taps(op.window, _pad(op.window, x)):
        products = _by_group(dy, op.groups).swapaxes(1, 2) @ _by_group(pixels, op.groups)
        dw[:, i, j] = products.reshape(dy.shape[3], -1)
    return dw


def _multiplied(x: Array, channels: int) -> Array:
    return x if x.shape[3] == channels else x.repeat(channels // x.shape[3], axis=3)


@kernel(convolution.DepthwiseConv2D, numpy_only=True)
def depthwise(xp: ArrayLibrary, op: convolution.DepthwiseConv2D, x: Array, w: Array) -> Any:
    padded = _pad(op.window, _multiplied(x, w.shape[3]))
    return reduce(np.add, (pixels * w[0, i, j] for i, j, pixels in _taps(op.window, padded)))


@kernel(convolution.DepthwiseConv2DInputGradient, numpy_only=True)
def depthwise_input_gradient(
    xp: ArrayLibrary, op: convolution.DepthwiseConv2DInputGradient, dy: Array, w: Array
) -> Any:
    spread = _scatter(op.window, (*op.shape[:3], w.shape[3]), dy, lambda i, j: dy * w[0, i, j])
    return spread.reshape(*op.shape, w.shape[3] // op.shape[3]).sum(-1)


@kernel(convolution.DepthwiseConv2DFilterGradient, numpy_only=True)
def depthwise_filter_gradient(
    xp: ArrayLibrary, op: convolution.DepthwiseConv2DFilterGradient, x: Array, dy: Array
) -> Array:
    padded = _pad(op.window, _multiplied(x, dy.shape[3]))
    sums = [(pixels * dy).sum((0, 1, 2)) for _, _, pixels in _taps(op.window, padded)]
    return np.reshape(sums, (1, *op.window.size, dy.shape[3]))


@kernel(pooling.MaxPool2D, numpy_only=True)
def max_pool(xp: ArrayLibrary, op: pooling.MaxPool2D, x: Array) -> Any:
    return reduce(np.maximum, (pixels for _, _, pixels in _taps(op.window, _pad(op.window, x, -np.inf))))


@kernel(pooling.MaxPool2DGradient, numpy_only=True)
def max_pool_gradient(xp: ArrayLibrary, op: pooling.MaxPool2DGradient, dy: Array, x: Array) -> Array:
    winner = np.argmax([pixels for _, _, pixels in _taps(op.window, _pad(op.window, x, -np.inf))], axis=0)
    return _scatter(op.window, x.shape, dy, lambda i, j: np.where(winner == i * op.window.size[1] + j, dy, 0))


def window_sums(window: Window, x: Array) -> Any:
    return reduce(np.add, (pixels for _, _, pixels in _taps(window, _pad(window, x))))


@kernel(pooling.AveragePool2D, numpy_only=True)
def average_pool(xp: ArrayLibrary, op: pooling.AveragePool2D, x: Array) -> Any:
    return window_sums(op.window, x) / window_sums(op.window, np.ones((1, *x.shape[1:3], 1), x.dtype))


@kernel(pooling.AveragePool2DGradient, numpy_only=True)
def average_pool_gradient(xp: ArrayLibrary, op: pooling.AveragePool2DGradient, dy: Array) -> Array:
    share = dy / window_sums(op.window, np.ones((1, *op.shape[1:3], 1), dy.dtype))
    return _scatter(op.window, op.shape, dy, lambda i, j: share)
