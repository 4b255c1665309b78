"""Resize and Upsample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import ceil, floor

import numpy as np

from onert_train.formats.importing.tracing import integers, static
from onert_train.formats.onnx.operators.attributes import choice
from onert_train.formats.onnx.operators.images import channels_first, channels_last
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import Array
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.resize import Taps, nearest, resample
from onert_train.ops.value import Value

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda sources: np.ceil(sources - 0.5),
    "round_prefer_ceil": lambda sources: np.floor(sources + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MAX_RADIUS = 1024
_CROP = "tf_crop_and_resize"
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    _CROP,
)


@operator("Upsample")
def upsample(node: Node, x: Value, scales: Value | None = None) -> Value:
    factors = node.floats("scales") if scales is None else _numbers(scales, "scales")
    return _resized(node, x, range(x.rank), factors, [], [])


@operator("Resize")
def resize(
    node: Node, x: Value, roi: Value | None = None, scales: Value | None = None, sizes: Value | None = None
) -> Value:
    if node.opset < 11:
        return upsample(node, x, roi)
    axes = [x.axis(axis) for axis in node.ints("axes", ())] or range(x.rank)
    wanted = integers(sizes, "sizes") if sizes is not None and sizes.type.size else []
    region = _numbers(roi, "region") if _coordinates(node) == _CROP else []
    return _resized(node, x, axes, [] if wanted else _numbers(scales, "scales"), wanted, region)


def _numbers(value: Value | None, role: str) -> list[float]:
    return list(static(value, role).ravel().tolist()) if value is not None and value.type.size else []


def _coordinates(node: Node) -> str:
    return choice(node, "coordinate_transformation_mode", *_COORDINATES) if node.opset >= 11 else "asymmetric"


def _resized(
    node: Node, x: Value, axes: Sequence[int], scales: list[float], sizes: list[int], region: list[float]
) -> Value:
    given, region = [x.shape[axis] for axis in axes], region or [0.0] * len(axes) + [1.0] * len(axes)
    if len(scales or sizes) != len(axes) or len(region) != 2 * len(axes) or 0 in given[1:]:
        raise ShapeError(f"it needs a scale or a size for each of {len(axes)} axes of {x.type}, none empty")
    if not all(0 < number < 2**31 for number in scales or sizes) or not np.isfinite(region).all():
        raise ShapeError(f"it cannot resize to {scales or sizes}")
    if scales:
        # In single precision, where 10 times 0.7 is 7.
        sizes = [int(np.float32(size) * np.float32(scale)) for size, scale in zip(given, scales, strict=True)]
    else:
        scales = [new / max(old, 1) for new, old in zip(sizes, given, strict=True)]
        policy = choice(node, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
            sizes = [floor(scales[0] * size + 0.5) for size in given]
    is_image = x.rank in (3, 4)
    y, order = (channels_last(x), [0, *range(2, x.rank), 1]) if is_image else (x, list(range(x.rank)))
    outside, taps = np.zeros((1,) * x.rank, bool), {}
    for at, (axis, size, scale) in enumerate(zip(map(order.index, axes), sizes, scales, strict=True)):
        bounds = region[at], region[len(axes) + at]
        if scale == 1 and bounds == (0, 1):
            continue
        x.tracer.reserve_table(size)
        sources = _sources(_coordinates(node), given[at], size, scale, bounds)
        taps[axis] = _taps(node, y, axis, sources, scale)
        if _coordinates(node) == _CROP:
            beyond = (sources < 0) | (sources > given[at] - 1)
            x.tracer.reserve_table(outside.size * size)
            outside = outside | beyond.reshape((-1, *(1,) * (x.rank - 1 - axis)))
    y = resample(y, taps)
    if outside.any():
        y = select(y.tracer.constant(~outside), y, node.float("extrapolation_value", 0.0))
    return channels_first(y) if is_image else y


def _sources(mode: str, old: int, new: int, scale: float, bounds: tuple[float, float]) -> Array:
    """Returns where each output lies in the input. In single precision, so that ties fall as in ONNX Runtime."""
    at = np.arange(new, dtype=np.float32)
    if mode == _CROP:
        start, end = np.float32(bounds[0]), np.float32(bounds[1])
        if new == 1:
            return at + 0.5 * (start + end) * (old - 1)
        return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
    if mode == "align_corners":
        return at * (old - 1) / max(new - 1, 1)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and new == 1):
        return at / scale
    if mode == "tf_half_pixel_for_nn":
        return (at + 0.5) / scale
    shift = old / 2 * (1 - new / (scale * old)) if mode == "half_pixel_symmetric" else 0.0
    return shift + (at + 0.5) / scale - 0.5


def _taps(node: Node, x: Value, axis: int, sources: Array, scale: float) -> Taps:
    mode = choice(node, "mode", "nearest", "linear", "bilinear", "cubic")
    if mode == "nearest":
        older = "floor" if scale >= 1 else "ceil"
        rounding = choice(node, "nearest_mode", *_ROUNDINGS) if node.opset >= 11 else older
        return nearest(x.shape[axis], _ROUNDINGS[rounding](sources))
    if not x.type.is_float:
        raise UnsupportedError(f"it interpolates between integers ({x.type}); only 'nearest' is supported")
    # Antialiasing widens the filter as much as the image shrinks.
    squeeze = min(scale, 1.0) if node.int("antialias", 0) else 1.0
    radius = ceil((2 if mode == "cubic" else 1) / squeeze)
    if radius > _MAX_RADIUS:
        raise UnsupportedError(f"its antialiasing filter is over {2 * _MAX_RADIUS:,} elements wide")
    x.tracer.reserve_table(2 * radius * len(sources))
    indices = np.floor(sources).astype(np.int64) + np.arange(1 - radius, 1 + radius)[:, None]
    distances = np.abs(indices - sources) * squeeze
    weights = (
        _cubic(distances, node.float("cubic_coeff_a", -0.75)) if mode == "cubic" else (1 - distances).clip(0)
    )
    if node.int("exclude_outside", 0):
        weights = weights * ((indices >= 0) & (indices < x.shape[axis]))
    totals = weights.sum(0)
    return Taps.of(x.shape[axis], indices, weights / np.where(totals, totals, 1))


def _cubic(d: Array, a: float) -> Array:
    """Keys (1981)."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))
