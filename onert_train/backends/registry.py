"""Finds backends by name, importing each only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from onert_train.backends.contract import Backend
from onert_train.ir.errors import OptionError

DEFAULT_BACKENDS = ("native", "reference")
ENTRY_POINTS = "onert_train.backends"

_SHIPPED = {"native": "NativeBackend", "reference": "ReferenceBackend", "xla": "XlaBackend"}
_ONERT_NAMES = {"cpu": "native", "train": "native"}


def canonical_name(spec: str) -> str:
    name = spec.partition(":")[0]
    return _ONERT_NAMES.get(name, name)


def load_backend(spec: str | Backend) -> Backend:
    """Loads a backend by its name, with an optional `:option`. One that is loaded is returned."""
    if isinstance(spec, Backend):
        return spec
    if not isinstance(spec, str):
        raise OptionError(f"expected the name of a backend, such as 'native', but was given {spec!r}")
    backend: Backend = _backend_class(canonical_name(spec))(spec.partition(":")[2])
    return backend


def _backend_class(name: str) -> Any:
    if name in _SHIPPED:
        return getattr(import_module(f"onert_train.backends.{name}"), _SHIPPED[name])
    from importlib.metadata import entry_points

    installed = entry_points(group=ENTRY_POINTS)
    if name not in installed.names:
        raise OptionError(
            f"there is no backend {name!r}; choose from {', '.join([*_SHIPPED, *installed.names])}"
        )
    try:
        return installed[name].load()
    except (ImportError, AttributeError) as error:
        raise OptionError(
            f"the backend {name!r} cannot be loaded ({error}); reinstall its package"
        ) from error


def load_backends(specs: str | Iterable[str | Backend] | None) -> dict[str, Backend]:
    """Returns the backends by name, in order of preference."""
    chosen = DEFAULT_BACKENDS if specs is None else specs.split(",") if isinstance(specs, str) else specs
    backends: dict[str, Backend] = {}
    for backend in map(load_backend, chosen if isinstance(chosen, Iterable) else [chosen]):
        backends.setdefault(backend.name, backend)
    if not backends:
        raise OptionError(f"the list of backends is empty; the default is {list(DEFAULT_BACKENDS)}")
    return backends
