"""Checks of the numbers that users give."""

from __future__ import annotations

import re
from math import ceil
from numbers import Integral, Real

from onert_train.ir.errors import OptionError


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and low <= int(value) and (high is None or int(value) <= high):
        return int(value)
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise OptionError(f"{name} must be a whole number {bounds}, but is {value!r}")


def parse_seconds(text: object) -> float | None:
    """Reads a time above zero, such as '30s', '10min' or '2h'. None if it is anything else."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?) ?(s|min|h)", text) if isinstance(text, str) else None
    return (found and float(found[1]) * {"s": 1, "min": 60, "h": 3600}[found[2]]) or None


def parse_time_limit(limit: object) -> float:
    """Reads a number of seconds, or a time with its unit."""
    if isinstance(limit, Real) and not isinstance(limit, bool) and float(limit) > 0:
        return float(limit)
    if seconds := parse_seconds(limit):
        return seconds
    raise OptionError(
        f"a time limit is a time with its unit, such as '90s', '10min' or '2h', not {limit!r:.60}"
    )


def parse_size(given: object, name: str = "memory_budget") -> int:
    """Reads a number of bytes, or a text such as "64MiB" or "1.5 GB"."""
    found = (
        re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?) ?(?:([kmg])(i?))?b", given.strip().lower())
        if isinstance(given, str)
        else None
    )
    if found and float(found[1]) > 0:
        base = 1024 if found[3] else 1000
        return ceil(float(found[1]) * float(base ** " kmg".index(found[2] or " ")))
    if isinstance(given, Integral) and not isinstance(given, bool) and int(given) > 0:
        return int(given)
    raise OptionError(f"{name} must be a number of bytes or a size such as '64MiB', but is {given!r}")
