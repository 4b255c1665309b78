"""Convolution and pooling in either layout. A gradient kernel is the transpose of its forward kernel.

A kernel takes `(op, layout, the output's type, *inputs)`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from onert_train.ir import Op, TensorType
from onert_train.ops import convolution, pooling
from onert_train.ops.window import Window


class ImageAxes(NamedTuple):
    axes: str  # "NHWC" or "NCHW".

    def spread(self, spatial: tuple[Any, Any], others: Any) -> tuple[Any, ...]:
        """Returns one value for each axis, from those of the height and the width."""
        return tuple({"H": spatial[0], "W": spatial[1]}.get(axis, others) for axis in self.axes)


def _convolve(op: Any, layout: ImageAxes, x: Any, w: Any) -> Any:
    is_depthwise = not hasattr(op, "groups")
    return lax.conv_general_dilated(
        x,
        w,
        op.window.stride,
        op.window.padding,
        rhs_dilation=op.window.dilation,
        dimension_numbers=(layout.axes, "IHWO" if is_depthwise else "OHWI", layout.axes),
        feature_group_count=x.shape[layout.axes.index("C")] if is_depthwise else op.groups,
    )


def _pull_back(function: Callable[[Any], Any], at: Any, dy: Any) -> Any:
    return jax.vjp(function, at)[1](dy)[0]


def _zeros(type: TensorType) -> Any:
    return jnp.zeros(type.shape, type.dtype)


def _input_gradient(op: Op, layout: ImageAxes, dx: TensorType, dy: Any, w: Any) -> Any:
    return _pull_back(lambda x: _convolve(op, layout, x, w), _zeros(dx), dy)


def _filter_gradient(op: Op, layout: ImageAxes, dw: TensorType, x: Any, dy: Any) -> Any:
    return _pull_back(lambda w: _convolve(op, layout, x, w), _zeros(dw), dy)


def _pool(window: Window, layout: ImageAxes, x: Any, start: float, combine: Any) -> Any:
    size, stride, dilation = (layout.spread(pair, 1) for pair in window[:3])
    padding = layout.spread(window.padding, (0, 0))
    return lax.reduce_window(x, start, combine, size, stride, padding, window_dilation=dilation)


def _max_pool(window: Window, layout: ImageAxes, x: Any) -> Any:
    if window.dilation == (1, 1):
        return _pool(window, layout, x, -jnp.inf, lax.max)
    # JAX cannot differentiate a dilated reduction, so the taps are compared one by one.
    padded = jnp.pad(x, layout.spread(window.padding, (0, 0)), constant_values=-jnp.inf)

    def along(axis: int) -> list[slice]:
        spare = padded.shape[layout.axes.index("HW"[axis])] - window.span(axis)
        starts = range(0, window.span(axis), window.dilation[axis])
        return [slice(start, start + spare + 1, window.stride[axis]) for start in starts]

    taps = [padded[layout.spread(tap, slice(None))] for tap in product(along(0), along(1))]
    return reduce(lambda best, tap: jnp.where((tap > best) | jnp.isnan(tap), tap, best), taps)


def _average_pool(window: Window, layout: ImageAxes, x: Any) -> Any:
    ones = jnp.ones(
        [size if axis in "HW" else 1 for axis, size in zip(layout.axes, x.shape, strict=True)], x.dtype
    )
    return _pool(window, layout, x, 0.0, lax.add) / _pool(window, layout, ones, 0.0, lax.add)


WINDOW_KERNELS: dict[type[Op], Callable[..., Any]] = {
    convolution.Conv2D: lambda op, layout, y, x, w: _convolve(op, layout, x, w),
    convolution.Conv2DInputGradient: _input_gradient,
    convolution.Conv2DFilterGradient: _filter_gradient,
    convolution.DepthwiseConv2D: lambda op, layout, y, x, w: _convolve(op, layout, x, w),
    convolution.DepthwiseConv2DInputGradient: _input_gradient,
    convolution.DepthwiseConv2DFilterGradient: _filter_gradient,
    pooling.MaxPool2D: lambda op, layout, y, x: _max_pool(op.window, layout, x),
    pooling.MaxPool2DGradient: lambda op, layout, dx, dy, x: _pull_back(
        lambda x: _max_pool(op.window, layout, x), x, dy
    ),
    pooling.AveragePool2D: lambda op, layout, y, x: _average_pool(op.window, layout, x),
    pooling.AveragePool2DGradient: lambda op, layout, dx, dy: _pull_back(
        lambda x: _average_pool(op.window, layout, x), _zeros(dx), dy
    ),
}
