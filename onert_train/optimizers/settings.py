"""Checks on the numbers that optimizers and schedules are given."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

import numpy as np

from onert_train.ir.errors import OptionError

_HUGE = 1e30  # Well inside float32.


def number(name: str, value: Any, below: float = _HUGE) -> float:
    # An optax schedule gives an array without axes.
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    if not isinstance(value, (float, Real)) or not 0 <= float(value) < below:
        limit = "" if below == _HUGE else f" and below {below:g}"
        raise OptionError(f"{name} must be a number of at least 0{limit}, but is {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Checks that a number is above zero even in float32."""
    if not isinstance(value, Real) or not float(np.finfo(np.float32).tiny) <= float(value) < _HUGE:
        raise OptionError(f"{name} must be a number above 0 that fits float32, but is {value!r}")
    return float(value)


def count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, but is {value!r}")
    return int(value)
