"""How files become a model's inputs: what a user chooses, and a model file remembers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from onert_train.data.view import SampleView
from onert_train.ir import Array
from onert_train.ir.errors import FileError, OptionError

RESIZES = ("stretch", "crop", "pad")
CHANNEL_ORDERS = ("rgb", "bgr")
_SCALING = ("scale", "offset", "mean", "std")
_LARGEST_SIDE = 1 << 14
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Preprocessing:
    """None stands for a choice that nobody made."""

    resize: str | None = None
    size: tuple[int, int] | None = None  # Height and width.
    channels: int | None = None
    channel_order: str | None = None
    scale: float | None = None
    offset: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    columns: tuple[str, ...] | None = None  # The names of a table's inputs, in the model's order.
    label_column: str | int | None = None
    ignore_columns: tuple[str | int, ...] | None = None
    group_column: str | int | None = None
    encoding: str | None = None  # Of tables that are not Unicode.
    bit_depth: int | None = None  # How many bits of 16-bit images are used.

    @staticmethod
    def parse(given: Mapping[str, Any]) -> Preprocessing:
        parsed = {}
        for name, (convert, expected) in _FIELDS.items():
            if (value := given.get(name)) is not None:
                try:
                    parsed[name] = convert(value)
                except (ValueError, OverflowError):
                    raise OptionError(f"{name} must be {expected}, but is {value!r:.60}") from None
        return Preprocessing(**parsed)

    def with_defaults(self, saved: Mapping[str, Any]) -> Preprocessing:
        """Filled in from a model's file. Half of a scaling means nothing, so it is taken whole or not at all."""
        own = self.as_json()
        overridden = {*own, *(_SCALING if self.has_scaling else ())}
        try:
            return Preprocessing.parse({k: v for k, v in saved.items() if k not in overridden} | own)
        except OptionError as error:
            raise FileError(
                f"the preprocessing saved with the model is damaged: {error}. Give that setting yourself."
            ) from None

    @property
    def has_scaling(self) -> bool:
        return any(getattr(self, name) is not None for name in _SCALING)

    @property
    def changes_values(self) -> bool:
        return bool(self.scale not in (None, 1) or self.offset or self.mean or self.std)

    def as_json(self) -> dict[str, Any]:
        chosen = {name: value for name, value in asdict(self).items() if value is not None}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()}

    def scaled(self, x: Sequence[SampleView]) -> list[SampleView]:
        """If only some float inputs are stored as integers, as pixels beside measurements are, only those."""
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
    if (layout := x.layout) and layout.channels == len(values):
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


def _number(value: Any) -> float:
    _require(isinstance(value, Real) and math.isfinite(value) and abs(float(value)) <= _LARGEST_FLOAT)
    return float(value)


def _not_zero(value: Any) -> float:
    _require(np.float32(_number(value)))
    return float(value)


def _side(value: Any) -> int:
    _require(isinstance(value, Integral) and 1 <= int(value) <= _LARGEST_SIDE)
    return int(value)


def _bit_depth(value: Any) -> int:
    _require(8 <= _side(value) <= 16)
    return int(value)


def _size(value: Any) -> tuple[int, int]:
    sides = _several(_side)(value)
    _require(len(sides) in (1, 2))
    return sides[0], sides[-1]


def _text(value: Any) -> str:
    _require(isinstance(value, str))
    return str(value)


def _resize(value: Any) -> str:
    _require(_text(value) in RESIZES)
    return str(value)


def _channel_order(value: Any) -> str:
    _require(_text(value) in CHANNEL_ORDERS)
    return str(value)


def _column(value: Any) -> str | int:
    return int(value) if isinstance(value, Integral) else _text(value)


def _several(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def each(value: Any) -> tuple[Any, ...]:
        value = value.tolist() if isinstance(value, np.ndarray) else value
        return tuple(map(convert, value if isinstance(value, list | tuple) else [value]))

    return each


_FIELDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "resize": (_resize, f"one of {', '.join(RESIZES)}"),
    "size": (_size, f"a side, or a height and a width, from 1 to {_LARGEST_SIDE}"),
    "channels": (_side, "a whole number"),
    "channel_order": (_channel_order, " or ".join(CHANNEL_ORDERS)),
    "bit_depth": (_bit_depth, "a whole number from 8 to 16"),
    "scale": (_not_zero, "a finite number other than 0"),
    "offset": (_number, "a finite number"),
    "mean": (_several(_number), "a finite number, or one for each channel"),
    "std": (_several(_not_zero), "a finite number other than 0, or one for each channel"),
    "columns": (_several(_text), "a list of names"),
    "label_column": (_column, "a column's name or position"),
    "encoding": (_text, "the name of a text encoding"),
    "group_column": (_column, "a column's name or position"),
    "ignore_columns": (_several(_column), "a list of columns' names or positions"),
}
