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
_SMALLEST_SCALE = (
    1e-20  # Some converters give a channel of zeros the scale 0, which nothing can be divided by.
)


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (stored - zero_point) * scale."""

    dtype: DType  # Of the stored integers.
    # Both are float32 of one shape, which broadcasts against the tensor: no axes, unless it is per channel.
    scale: Array
    zero_point: Array
    is_fixed: bool = False  # A kernel or the model's caller relies on these very numbers.
    is_narrow: bool = False  # The lowest integer is not used.

    @property
    def levels(self) -> tuple[int, int]:
        """The lowest and the highest integer."""
        limits = np.iinfo(self.dtype)
        return limits.min + self.is_narrow, limits.max

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The lowest and the highest real value."""
        low, high = self.levels
        return (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale

    @property
    def key(self) -> str:
        """Activations that are quantized alike stay so, as kernels that only move integers require."""
        return f"{self.dtype.name} {self.scale.item():.9g} {self.zero_point.item():.0f}"

    def real(self, stored: Array) -> Array:
        return np.asarray((stored.astype(FLOAT32) - self.zero_point) * self.scale)

    def stored(self, real: Array) -> Array:
        # float32 rounds as the simulation does, but cannot count a bias's levels.
        wide = real if self.dtype.itemsize < 4 else real.astype(np.float64)
        steps = np.rint(wide / np.maximum(self.scale, _SMALLEST_SCALE))
        return np.asarray(np.clip(steps + self.zero_point, *self.levels), self.dtype)

    def spanning(self, low: Array, high: Array) -> Quantization:
        """The same scheme over another range, which is stretched to hold zero. A symmetric one stays so."""
        (first, last), low, high = self.levels, np.minimum(low, 0), np.maximum(high, 0)
        is_symmetric = first < 0 and not self.zero_point.any()
        scale = np.maximum(-low, high) / last if is_symmetric else (high - low) / (last - first)
        scale = np.asarray(np.maximum(scale, _SMALLEST_SCALE), FLOAT32)
        zero_point = self.zero_point if is_symmetric else np.asarray(np.rint(first - low / scale), FLOAT32)
        return replace(self, scale=scale, zero_point=zero_point)

    def covering(self, real: Array) -> Quantization:
        """Widened in just those channels that `real` has outgrown."""
        own = replace(self, scale=np.asarray(np.maximum(self.scale, _SMALLEST_SCALE)))
        if self.is_fixed:
            return own
        axes = tuple(axis for axis in range(real.ndim) if not own.scale.ndim or own.scale.shape[axis] == 1)
        least, most = (extreme(axes).reshape(own.scale.shape) for extreme in (real.min, real.max))
        low, high = own.bounds
        fits = (least > low - own.scale / 2) & (most < high + own.scale / 2)
        if fits.all():
            return own
        wider = own.spanning(np.minimum(low, least), np.maximum(high, most))
        return replace(
            self,
            scale=np.where(fits, own.scale, wider.scale),
            zero_point=np.where(fits, own.zero_point, wider.zero_point),
        )

    def named(self, key: str) -> dict[str, Array]:
        """The parameters, under the names that they have as variables, in checkpoints and on the way to a file."""
        return {f"{_PREFIX}scale/{key}": self.scale, f"{_PREFIX}zero point/{key}": self.zero_point}

    def updated(self, arrays: Mapping[str, Array]) -> Quantization:
        """With the parameters that `arrays` has for this activation, or itself if it has none or the same."""
        scale, zero_point = (arrays.get(name, own) for name, own in self.named(self.key).items())
        new = replace(self, scale=scale.copy(), zero_point=zero_point.copy())
        return self if new.has_parameters_of(self) else new

    def has_parameters_of(self, other: Quantization) -> bool:
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)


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
