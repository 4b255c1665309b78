"""How files become a model's inputs: what a user chooses, and a model file remembers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from onert_train.data.rows import Windows
from onert_train.data.view import SampleView
from onert_train.ir import Array
from onert_train.ir.errors import OptionError

_SCALING = ("scale", "offset", "mean", "std")
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def setting(convert: Callable[[Any], Any], expected: str) -> Any:
    """Declares a recorded setting. `convert` raises ValueError for a value that is not as `expected` says."""
    return field(default=None, metadata={"convert": convert, "expected": expected})


def number(value: Any) -> float:
    _require(isinstance(value, Real) and math.isfinite(value) and abs(float(value)) <= _LARGEST_FLOAT)
    return float(value)


def _not_zero(value: Any) -> float:
    _require(np.float32(number(value)))
    return float(value)


def whole(low: int, high: int, value: Any) -> int:
    _require(isinstance(value, Integral) and low <= int(value) <= high)
    return int(value)


def text(value: Any, choices: Sequence[str] = ()) -> str:
    _require(isinstance(value, str) and (not choices or value in choices))
    return str(value)


def several(convert: Callable[[Any], Any], value: Any) -> tuple[Any, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(convert, value if isinstance(value, list | tuple) else [value]))


@dataclass(frozen=True)
class Preprocessing:
    """The scaling, which all data has. Each kind adds its own settings in a subclass. None is a choice not made."""

    scale: float | None = setting(_not_zero, "a finite number other than 0")
    offset: float | None = setting(number, "a finite number")
    mean: tuple[float, ...] | None = setting(
        partial(several, number), "a finite number, or one for each channel"
    )
    std: tuple[float, ...] | None = setting(
        partial(several, _not_zero), "a finite number other than 0, or one for each channel"
    )
    others: Mapping[str, Any] = field(
        default_factory=dict, hash=False
    )  # The settings of other kinds, as JSON.

    @classmethod
    def names(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.metadata]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        others, own = {name: value for name, value in given.items() if value is not None}, {}
        for each in fields(cls):
            if each.metadata and (value := others.pop(each.name, None)) is not None:
                try:
                    own[each.name] = each.metadata["convert"](value)
                except (ValueError, OverflowError):
                    expected = each.metadata["expected"]
                    raise OptionError(f"{each.name} must be {expected}, but is {value!r:.60}") from None
        return cls(**own, others=others)

    @classmethod
    def of(cls, preprocessing: Preprocessing) -> Self:
        """Returns the same settings, with those of this kind as attributes."""
        return cls.parse(preprocessing.as_json())

    def as_json(self) -> dict[str, Any]:
        own = {name: value for name in self.names() if (value := getattr(self, name)) is not None}
        return {name: list(x) if isinstance(x, tuple) else x for name, x in {**self.others, **own}.items()}

    def with_defaults(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Adds a model's settings. Half of a scaling means nothing, so it is taken whole or not at all."""
        return {k: v for k, v in saved.items() if not (k in _SCALING and self.has_scaling)} | self.as_json()

    def scales_like(self, saved: Mapping[str, Any]) -> bool:
        pairs = ((getattr(self, name), saved.get(name, [None])) for name in _SCALING)
        return all(np.array_equal(np.ravel(ours), np.ravel(theirs)) for ours, theirs in pairs)

    @property
    def has_scaling(self) -> bool:
        return any(getattr(self, name) is not None for name in _SCALING)

    @property
    def changes_values(self) -> bool:
        return bool(self.scale not in (None, 1) or self.offset or self.mean or self.std)

    def scaled(self, x: Sequence[SampleView]) -> list[SampleView]:
        """Scales the float inputs; if some are stored as integers, as pixels beside measurements are, only those."""
        floats = [samples for samples in x if samples.dtype.kind == "f"]
        chosen = [samples for samples in floats if samples.stored.dtype.kind in "iu"] or floats
        if not chosen and self.changes_values:
            raise OptionError(
                "a scale, offset, mean or std applies to float inputs, and this model has none. Leave it out."
            )
        return [self._scaled(samples) if samples in chosen else samples for samples in x]

    def _scaled(self, x: SampleView) -> SampleView:
        mean, std = _per_channel("mean", self.mean, x), _per_channel("std", self.std, x)
        return replace(x, scale=self.scale or 1.0, offset=self.offset or 0.0, mean=mean, std=std)


def _per_channel(name: str, values: tuple[float, ...] | None, x: SampleView) -> Array | None:
    if values is None:
        return None
    array = np.array(values, x.dtype)
    if len(values) == 1:
        return array.reshape(())
    shapes = [x.sample_shape, x.stored.shape[1:]]
    if isinstance(x.stored, Windows):
        shapes = [x.stored.shape[1:]] if len(values) == x.stored.channels else []
        array = array.reshape(-1, 1) if x.stored.is_channels_first else array
    elif (layout := x.layout) and layout.channels == len(values):
        shapes = [layout.shape]
        array = array.reshape(-1, 1, 1) if layout.is_channels_first else array
    else:
        shapes = [shape for shape in shapes if shape[-1:] == array.shape]
    if not shapes:
        raise OptionError(
            f"{name} has {len(values)} values, but the samples of {x.origin} have the shape "
            f"{list(x.sample_shape)}. Give one value, or one for each channel or column."
        )
    # Spelt out for a whole sample, which NumPy applies several times faster than three values at a time.
    return np.broadcast_to(array, shapes[0]).reshape(x.sample_shape).copy()


def _require(holds: object) -> None:
    if not holds:
        raise ValueError
