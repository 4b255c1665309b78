"""What another package needs to add an operation or a backend. See docs/contributing.md."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onert_train.backends.contract import Backend, BackendContext, Kernel, PartialGraph, Team
from onert_train.backends.memory import Memory, Space
from onert_train.backends.reference import registry
from onert_train.ir import Graph, Op, Operation, TensorType
from onert_train.ir.errors import OptionError, ShapeError
from onert_train.ops.base import Differentiable
from onert_train.ops.elementwise import Elementwise
from onert_train.ops.value import Value

__all__ = [
    "Backend",
    "BackendContext",
    "Differentiable",
    "Elementwise",
    "Graph",
    "Kernel",
    "Memory",
    "Op",
    "Operation",
    "PartialGraph",
    "ShapeError",
    "Space",
    "Team",
    "TensorType",
    "add_custom_operator",
    "add_kernel",
]


def add_kernel(kind: type[Op], kernel: Callable[..., Any], *, numpy_only: bool = False) -> None:
    """Gives a new operation its kernel, `(xp, op, *inputs)`, which `reference` runs and `xla` traces."""
    if not (isinstance(kind, type) and issubclass(kind, Op) and callable(kernel)):
        raise OptionError(f"add_kernel takes a subclass of Op and a function, not {kind!r} and {kernel!r}")
    if kind.__module__.startswith("onert_train."):
        raise OptionError(f"{kind.__name__} has its kernels; to run it another way, add a backend")
    registry.kernel(kind, numpy_only=numpy_only)(kernel)


def add_custom_operator(code: str, importer: Callable[..., Value | tuple[Value, ...]]) -> None:
    """Reads the custom operator `code` of .tflite and .circle files with `importer(options, *inputs)`.

    `options` are the operator's custom options, as bytes.
    """
    from onert_train.formats.tflite.operators.custom import register

    register(code, importer)
