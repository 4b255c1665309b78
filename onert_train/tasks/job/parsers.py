"""Checks of options' values. Each takes a command line's text or a Python value, and accepts its own result."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onert_train.data.tables.columns import as_one_text
from onert_train.ir import Shape
from onert_train.ir.arguments import parse_size
from onert_train.ir.errors import OptionError
from onert_train.training.checkpoints.autosave import parse_interval

Parser: TypeAlias = Callable[[Any], Any]

OPTAX = "optax."
OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "rmsprop": "RMSprop", "lion": "Lion"}


def _require(holds: object, value: object, expected: str) -> None:
    if not holds:
        raise OptionError(f"{value!r:.60} is not {expected}")


def switch(value: Any) -> bool:
    _require(isinstance(value, bool | np.bool_), value, "True or False")
    return bool(value)


def text(value: Any) -> str:
    _require(isinstance(value, str), value, "a text")
    return str(value)


def path(value: Any) -> Path:
    _require(isinstance(value, str | os.PathLike), value, "a path")
    return Path(value)


def path_or_object(value: Any) -> Any:
    return Path(value) if isinstance(value, str | os.PathLike) else value


def path_or_switch(value: Any) -> Path | bool:
    return value if isinstance(value, bool) else path(value)


def number(value: Any) -> float:
    """Takes a decimal, or a ratio such as 1/255."""
    found = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if isinstance(value, str):
        numerator, slash, denominator = value.partition("/")
        try:
            found = float(numerator) / (float(denominator) if slash else 1)
        except (ValueError, ZeroDivisionError):
            found = math.nan
    _require(math.isfinite(found), value, "a number such as 0.5, 1e-3 or 1/255")
    return found


def positive(value: Any) -> float:
    _require(number(value) > 0, value, "above 0")
    return number(value)


def fraction(value: Any) -> float:
    _require(0 <= number(value) < 1, value, "a fraction from 0 to below 1, such as 0.2")
    return number(value)


def at_least(lowest: int) -> Callable[[Any], int]:
    def whole_number(value: Any) -> int:
        found = name_or_number(value)
        is_whole = isinstance(found, Integral) and not isinstance(found, bool)
        _require(is_whole and int(found) >= lowest, value, f"a whole number of {lowest} or more")
        return int(found)

    return whole_number


def one_of(*choices: object) -> Parser:
    def chosen(value: Any) -> object:
        by_text = {str(choice): choice for choice in choices}
        _require(str(value).lower() in by_text, value, f"one of {', '.join(map(repr, choices))}")
        return by_text[str(value).lower()]

    return chosen


def name_or_number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def several(value: Any) -> tuple[Any, ...]:
    """Splits a text at its commas. The items of a list stay whole."""
    if isinstance(value, str):
        return tuple(word.strip() for word in value.split(","))
    return tuple(value) if isinstance(value, Iterable) else (value,)


def numbers(value: Any) -> tuple[float, ...]:
    return tuple(map(number, several(value)))


def selectors(value: Any) -> tuple[Any, ...]:
    return tuple(map(name_or_number, several(value))) if isinstance(value, str) else several(value)


def column(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.removeprefix("-").isdecimal() else value


def label_column(value: Any) -> Any:
    return as_one_text(value) if isinstance(value, list | tuple) else column(value)


def columns(value: Any) -> tuple[Any, ...]:
    return tuple(map(column, filter(None, several(value)))) if isinstance(value, str) else several(value)


def delimiter(value: Any) -> str:
    return "\t" if text(value) in ("tab", "\\t") else text(value)


def _sizes(value: Any, expected: str) -> Shape:
    try:
        return tuple(map(at_least(1), value.lower().split("x") if isinstance(value, str) else several(value)))
    except OptionError:
        raise OptionError(f"{value!r:.60} is not {expected}") from None


def image_size(value: Any) -> Shape:
    expected = "a size such as 224, or a height and width as in 96x128"
    _require(len(sides := _sizes(value, expected)) in (1, 2), value, expected)
    return sides


def _pairs(value: Any, expected: str, splits: bool = False) -> list[tuple[Any, Any]]:
    """Takes a mapping, or texts of the form KEY=VALUE. With `splits`, a text may hold several."""
    if isinstance(value, Mapping):
        return list(value.items())
    texts = [value] if isinstance(value, str) else several(value)
    _require(all(isinstance(each, str) for each in texts), value, expected)
    parts = (pair.rpartition("=") for each in texts for pair in (several(each) if splits else [each]))
    return [(name_or_number(key.strip()), item.strip()) for key, _, item in parts]


def input_shapes(value: Any) -> dict[str, Shape]:
    expected = "a shape such as 1x100x40 or audio=1x16000"
    return {str(name): _sizes(sizes, expected) for name, sizes in _pairs(value, expected)}


def rate_factors(value: Any) -> dict[Any, float]:
    pairs = _pairs(value, expected := "a group and a factor, such as first:10=0.1")
    _require(all(group != "" for group, _ in pairs), value, expected)
    return {group: positive(factor) for group, factor in pairs}


def placement(value: Any) -> dict[int | str, str]:
    pairs = _pairs(value, expected := "a list such as CONV_2D=xla,3=native", splits=True)
    _require(all(key != "" and "=" not in str(key) and backend for key, backend in pairs), value, expected)
    return dict(pairs)


def memory_size(value: Any) -> int:
    try:
        return parse_size(value)  # A text needs a unit, since whoever types 64 seldom means bytes.
    except OptionError:
        raise OptionError(f"{value!r:.60} is not a size such as 64MiB, 1.5GB or 4096B") from None


def interval(value: Any) -> Any:
    parse_interval(name_or_number(value))
    return name_or_number(value)


def optimizer(value: Any) -> str:
    name = text(value).lower()
    _require(
        name in OPTIMIZERS or name.startswith(OPTAX), value, f"one of {', '.join(OPTIMIZERS)} or optax.NAME"
    )
    return name


def class_weights(value: Any) -> str | tuple[float, ...]:
    return value if isinstance(value, str) and value in ("balanced", "none") else numbers(value)


def class_names(value: Any) -> Sequence[str]:
    from onert_train.data.tables.label_files import read_class_names

    is_file = isinstance(value, os.PathLike)
    if isinstance(value, str):  # Unlike Path's methods, lexists bears a long list.
        is_file = os.path.lexists(value) or ("," not in value and bool(Path(value).suffix))
    return read_class_names(Path(value)) if is_file else several(value)
