"""How a file's integers stand for real numbers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from onert_train.ir.types import FLOAT32, Array, DType

_PREFIX = "(quantization) "
_GROUP = " of "
_RANGE = re.compile(rf"{re.escape(_PREFIX)}(scale|zero point)/u?int\d+ ([-+.e\d]+) (-?\d+){_GROUP}")
# Some converters give a channel of zeros the scale 0, which nothing can be divided by.
_SMALLEST_SCALE = 1e-20
# Kernels refuse scales that are too far apart, as that of a layer which has fallen silent would be.
MOST_SHRINKING = 16


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (stored - zero_point) * scale."""

    dtype: DType  # Of the stored integers.
    # Both are float32 of one shape, which broadcasts against the tensor: no axes, unless it is per channel.
    scale: Array
    zero_point: Array
    is_fixed: bool = False  # A kernel relies on these very numbers, or the caller that fills an input.
    is_output: bool = False  # The caller reads these integers, and may have their scale written down.
    narrow_range: bool = False  # The lowest integer is not used.
    is_reduced: bool = False  # Only 7 bits are used, so that 16-bit sums of products cannot overflow.
    group: str = ""  # Shared by the activations that operators which only move integers connect.

    @property
    def levels(self) -> tuple[int, int]:
        """Returns the lowest and the highest integer."""
        limits = np.iinfo(self.dtype)
        if self.is_reduced:
            return (-64, 64) if limits.min else (0, 127)
        return limits.min + self.narrow_range, limits.max

    @property
    def bounds(self) -> tuple[Array, Array]:
        """Returns the lowest and the highest real value."""
        low, high = self.levels
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    @property
    def keeps_zero_point(self) -> bool:
        """Tells whether a new range has the same zero point: it is symmetric, or one for all channels."""
        # ONNX Runtime's kernels take no other.
        zero = self.zero_point.flat[0]
        is_symmetric = self.levels[0] < 0 and not zero
        return bool((self.zero_point == zero).all() and (self.scale.size > 1 or is_symmetric))

    @property
    def key(self) -> str:
        """Names an activation's range. Those of one group that are quantized alike stay so."""
        return f"{self.dtype.name} {self.scale.item():.9g} {self.zero_point.item():.0f}{_GROUP}{self.group}"

    def real(self, stored: Array) -> Array:
        return np.asarray((stored.astype(FLOAT32) - self.zero_point) * self.scale)

    def stored(self, real: Array) -> Array:
        # float32 rounds as the simulation does, but cannot count a bias's levels.
        wide = real if self.dtype.itemsize < 4 else real.astype(np.float64)
        steps = np.rint(wide / _divisor(self.scale))
        return np.asarray(np.clip(steps + self.zero_point, *self.levels), self.dtype)

    def dithered(self, real: Array) -> Array:
        """Spreads values that lie on the grid over their rounding cells, as they were before they were quantized.

        From the cells' centres, small updates would change nothing for many steps, and then move every weight at once.
        """
        golden = np.arange(real.size, dtype=np.uint32) * np.uint32(2654435769)
        offsets = golden.view(np.int32).astype(FLOAT32).reshape(real.shape) * np.float32(0.98 * 2**-32)
        return np.asarray(real + offsets * self.scale, FLOAT32)

    def spanning(self, low: Array, high: Array) -> Quantization:
        """Returns the same scheme over another range, which is stretched to hold zero."""
        (first, last), low, high = self.levels, np.minimum(low, 0), np.maximum(high, 0)
        if self.keeps_zero_point:
            zero = self.zero_point.flat[0]
            below = min(zero - first, last - zero) or last - zero
            scale = _divisor(np.maximum(-low / max(below, 1), high / max(last - zero, 1)))
            return replace(self, scale=scale, zero_point=np.full_like(scale, zero))
        scale = _divisor((high - low) / (last - first))
        return replace(self, scale=scale, zero_point=np.asarray(np.rint(first - low / scale), FLOAT32))

    def covering(self, real: Array, *, may_clip: bool = True) -> Quantization:
        """Rescales the channels that `real` has outgrown or left half empty, where that halves the squared error.

        A new scale for one outlier would round all the other weights anew, and so add noise to them.
        """
        own = replace(self, scale=_divisor(self.scale))
        if self.is_fixed or not real.size:
            return own
        axes = tuple(axis for axis in range(real.ndim) if not own.scale.ndim or own.scale.shape[axis] == 1)
        least, most = (extreme(axes).reshape(own.scale.shape) for extreme in (real.min, real.max))
        low, high = own.bounds
        outgrown = (least <= low - own.scale / 2) | (most >= high + own.scale / 2)
        changes = outgrown | (np.maximum(most, 0) - np.minimum(least, 0) < (high - low) / 4)
        if not changes.any():
            return own
        new = own.spanning(np.minimum(least, low / MOST_SHRINKING), np.maximum(most, high / MOST_SHRINKING))
        with np.errstate(over="ignore", invalid="ignore"):
            before, after = (np.square(x.real(x.stored(real)) - real).sum(axes) for x in (own, new))
        changes = (changes & ~np.reshape(before <= 2 * after, own.scale.shape)) | (outgrown & (not may_clip))
        changes |= outgrown & np.isinf(before).reshape(own.scale.shape)
        return replace(
            self,
            scale=np.where(changes, new.scale, own.scale),
            zero_point=np.where(changes, new.zero_point, own.zero_point),
        )

    def named(self, key: str) -> dict[str, Array]:
        """Returns the parameters, under the names that they have as variables, in checkpoints and in exports."""
        return {f"{_PREFIX}scale/{key}": self.scale, f"{_PREFIX}zero point/{key}": self.zero_point}

    def updated(self, arrays: Mapping[str, Array]) -> Quantization:
        """Takes the parameters that `arrays` has for this activation. Returns itself if it has none or the same."""
        if self.scale.ndim or self.is_fixed:
            return self
        named = self.named(self.key).items()
        scale, zero_point = (arrays.get(name, arrays.get(_ungrouped(name), own)) for name, own in named)
        new = replace(self, scale=scale.copy(), zero_point=zero_point.copy())
        return self if new.has_parameters_of(self) else new

    def has_parameters_of(self, other: Quantization) -> bool:
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)


def _divisor(scale: Array) -> Array:
    return np.asarray(np.maximum(scale, _SMALLEST_SCALE), FLOAT32)


def _ungrouped(name: str) -> str:
    """Returns a parameter's name in version 1 of checkpoints and adapters, whose ranges have no groups."""
    return name.partition(_GROUP)[0]


def with_grouped_ranges(tensors: Mapping[str, Array], names: Iterable[str]) -> dict[str, Array]:
    """Gives a version 1 checkpoint the ranges in `names`. One that it lacks is the file's, which its name tells."""
    found, old = dict(tensors), set()
    for part, name in product({name.partition("/")[0] for name in tensors} & {"weights", "best"}, names):
        if (key := _RANGE.match(name)) and (name := f"{part}/{name}") not in tensors:
            old.add(_ungrouped(name))
            found[name] = tensors.get(_ungrouped(name), np.array(key[2 if key[1] == "scale" else 3], FLOAT32))
    return {name: array for name, array in found.items() if name not in old}


def without_parameters(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if not str(name).startswith(_PREFIX)}
