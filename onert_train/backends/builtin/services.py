"""What `builtin` has at hand when it makes the function that computes an operation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onert_train.backends.memory import Space
from onert_train.ir import Array, Graph, Origin

Function: TypeAlias = Callable[..., Sequence[Any]]


class Services(NamedTuple):
    """What the compiler lends to `builtin`, since no backend may import it."""

    spaces: Mapping[str, Space]
    # Compiles a graph into a function from its inputs to new arrays of its outputs.
    compile: Callable[[Graph], Callable[..., list[Array]]]


class RunSite(NamedTuple):
    services: Services
    origin: Origin
    constants: Sequence[Array | None]  # For each input, its content if that is constant.
