"""The user's choices of how a graph is run, checked once."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from onert_train.backends.contract import Backend
from onert_train.backends.registry import load_backends
from onert_train.ir.errors import OptionError

MAX_THREADS = 256


@dataclass(frozen=True)
class Options:
    backends: Mapping[str, Backend]  # In order of preference.
    threads: int

    @staticmethod
    def parse(
        backends: str | Sequence[str] | None = None, executor: str = "linear", threads: int | None = None
    ) -> Options:
        if executor != "linear":
            raise OptionError(f"there is no executor {executor!r}; choose linear")
        count = _usable_cores() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
        return Options(load_backends(backends), count)


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and low <= int(value) and (high is None or int(value) <= high):
        return int(value)
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise OptionError(f"{name} must be a whole number {bounds}, but is {value!r}")


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)
