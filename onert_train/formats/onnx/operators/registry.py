"""The table of operators that can be imported.

An importer is a function `(node, *inputs)` that returns its output, or several. Its signature says how many
inputs the operator takes, and which may be absent: those with a default. It may give None for an output that
`node.wants` not, or leave it off the end. It raises `UnsupportedError` for a valid operator that it cannot
express, and `ShapeError` or `FileError` for an invalid one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import CO_VARARGS
from typing import NamedTuple, TypeAlias, TypeVar

from onert_train.formats.onnx.operators.node import Node
from onert_train.ir.errors import FileError
from onert_train.ir.lazy_table import LazyTable
from onert_train.ops.value import Value

Importer: TypeAlias = Callable[..., Value | Sequence[Value | None]]
Function = TypeVar("Function", bound=Importer)


class Operator(NamedTuple):
    importer: Importer
    allows_dynamic: bool = False  # The importer copes with shapes that are known only at run time.
    checks_inputs: bool = True  # Or the importer does.

    def trace(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        if self.checks_inputs:
            self._check(inputs)
        outputs = self.importer(node, *inputs)
        return (outputs,) if isinstance(outputs, Value) else outputs

    def _check(self, inputs: Sequence[Value | None]) -> None:
        code = self.importer.__code__
        named = code.co_argcount - 1
        required = named - len(self.importer.__defaults__ or ())
        if len(inputs) < required or (len(inputs) > named and not code.co_flags & CO_VARARGS):
            expected = required if len(inputs) < required else named
            raise FileError(f"it has {len(inputs)} input(s), where {expected} are expected")
        for position, value in enumerate(inputs):
            if value is None and not required <= position < named:
                raise FileError(f"its input {position} is absent")


_FAMILIES = (
    "constants elementwise matrices movement windows reductions normalization indexing quantization resize "
    "recurrent control attention fused fused_attention integer_layers stored images sampling fourier losses"
)
OPERATORS = LazyTable[str, Operator]("onert_train.formats.onnx.operators", _FAMILIES.split())


def operator(kind: str, allows_dynamic: bool = False) -> Callable[[Function], Function]:
    """Registers the importer of a kind: "Relu", or for another domain "com.microsoft:Gelu"."""

    def register(importer: Function) -> Function:
        OPERATORS[kind] = Operator(importer, allows_dynamic)
        return importer

    return register
