"""Finds optimizers, losses and metrics by name, and their codes by class."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from onert_train.compat.errors import OnertValueError

Found = TypeVar("Found")


def create(role: str, name: str, classes: Mapping[str, Callable[[], Found]]) -> Found:
    if name not in classes:
        raise OnertValueError(f"there is no {role} {name!r}; choose from {', '.join(classes)}")
    return classes[name]()


def code_of(role: str, instance: object, codes: Mapping[type, Found]) -> Found:
    for kind, code in codes.items():
        if isinstance(instance, kind):
            return code
    names = " or ".join(kind.__name__ for kind in codes)
    raise OnertValueError(f"the {role} must be {names}, but is {instance!r}. ot.Trainer takes others")
