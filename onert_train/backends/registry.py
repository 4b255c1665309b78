"""Finds backends by name, importing each only when it is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module

from onert_train.backends.contract import Backend
from onert_train.ir.errors import OptionError

DEFAULT_BACKENDS = ("native", "reference")

_SHIPPED = {"native": "NativeBackend", "reference": "ReferenceBackend"}
_ONERT_NAMES = {"cpu": "native", "train": "native"}


def load_backend(name: str) -> Backend:
    name = _ONERT_NAMES.get(name, name)
    if name not in _SHIPPED:
        raise OptionError(f"there is no backend {name!r}; choose from {', '.join(_SHIPPED)}")
    backend: Backend = getattr(import_module(f"onert_train.backends.{name}"), _SHIPPED[name])()
    return backend


def load_backends(names: str | Sequence[str] | None) -> dict[str, Backend]:
    """The backends by name, in order of preference."""
    chosen = DEFAULT_BACKENDS if names is None else names.split(",") if isinstance(names, str) else names
    if not chosen:
        raise OptionError(f"the list of backends is empty; the default is {list(DEFAULT_BACKENDS)}")
    return {backend.name: backend for backend in map(load_backend, chosen)}
