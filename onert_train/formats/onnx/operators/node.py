"""A node, as its importer sees it."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, TypeAlias, TypeVar

from onert_train.formats.importing.tracing import FileTracer
from onert_train.formats.onnx.parsing.file import Attribute, Body, Kind
from onert_train.formats.onnx.parsing.tensors import Tensor, dtype_of
from onert_train.ir import FLOAT32, Array, DType
from onert_train.ir.errors import FileError
from onert_train.ops.quantization import FLOAT16
from onert_train.ops.value import Value

T = TypeVar("T")
Subgraph: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]


class _Required(Enum):
    REQUIRED = 0


_REQUIRED = _Required.REQUIRED


def computed(dtype: DType) -> DType:
    """Returns the type in which a trace holds a file's tensors of this one."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def _computed_array(tensor: Tensor) -> Array:
    return tensor.array().astype(computed(tensor.type.dtype), copy=False)


@dataclass(frozen=True)
class Node:
    """An attribute that is read without a default must be present. A default may be None."""

    kind: str
    opset: builtins.int  # Of the node's own domain.
    outputs: tuple[bool, ...]  # For each output that the node lists, whether anything reads it.
    attributes: Mapping[str, Attribute]
    tracer: FileTracer
    call: Callable[[Body, Sequence[Value]], Sequence[Value]]

    def wants(self, output: builtins.int) -> bool:
        return output < len(self.outputs) and self.outputs[output]

    def has(self, name: str) -> bool:
        return name in self.attributes

    def int(self, name: str, default: T | _Required = _REQUIRED) -> builtins.int | T:
        return self._read(name, Kind.INT, builtins.int, default)

    def ints(self, name: str, default: T | _Required = _REQUIRED) -> list[builtins.int] | T:
        return self._read(name, Kind.INTS, list, default)

    def float(self, name: str, default: T | _Required = _REQUIRED) -> builtins.float | T:
        return self._read(name, Kind.FLOAT, builtins.float, default)

    def floats(self, name: str, default: T | _Required = _REQUIRED) -> list[builtins.float] | T:
        return self._read(name, Kind.FLOATS, list, default)

    def string(self, name: str, default: T | _Required = _REQUIRED) -> str | T:
        return self._read(name, Kind.STRING, str, default)

    def strings(self, name: str, default: T | _Required = _REQUIRED) -> list[str] | T:
        return self._read(name, Kind.STRINGS, list, default)

    def tensor(self, name: str, default: T | _Required = _REQUIRED) -> Array | T:
        return self._read(name, Kind.TENSOR, _computed_array, default)

    def dtype(self, name: str, default: T | _Required = _REQUIRED) -> DType | T:
        """Reads an integer attribute that names an element type, and returns the type that computes it."""
        return self._read(name, Kind.INT, lambda code: computed(dtype_of(code)), default)

    def body(self, name: str) -> Body:
        body: Body = self._read(name, Kind.GRAPH, lambda body: body, _REQUIRED)
        return body

    def graph(self, name: str) -> Subgraph:
        """Traces a graph attribute in line, on the given inputs and the values of the outer scopes."""
        return partial(self.call, self.body(name))

    def _read(self, name: str, kind: Kind, convert: Callable[[Any], Any], default: T | _Required) -> T:
        if name not in self.attributes:
            if isinstance(default, _Required):
                raise FileError(f"it lacks the attribute {name!r}")
            return default
        if self.attributes[name].kind != kind:
            raise FileError(f"its attribute {name!r} must be of the type {kind.name}")
        value: T = convert(self.attributes[name].value)
        return value
