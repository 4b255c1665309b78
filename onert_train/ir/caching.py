"""Caches that make no reference cycle, so that their owner's arrays go as soon as it is dropped."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakMethod

Result = TypeVar("Result")


def cached_method(method: Callable[..., Result], most: int) -> Callable[..., Result]:
    """Remembers a bound method's latest results. The cache is for the method's own object to hold."""
    reference: Callable[[], Any] = WeakMethod(method)
    return lru_cache(most)(lambda *arguments: reference()(*arguments))
