"""The table of operators that can be imported.

An importer is a function `(options, *inputs)` that returns its output, or several. Its signature says
how many inputs the operator takes, and which may be absent: those with a default. It raises
`UnsupportedError` for a valid operator that it cannot express. One with a keyword `site` is also given a `Site`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from inspect import CO_VARARGS
from typing import NamedTuple, TypeAlias, TypeVar

from onert_train.formats.importing.tracing import FileTracer, integers
from onert_train.formats.tflite.parsing.schema import CLIPS, OTHER_ACTIVATIONS, Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import TensorType
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ir.lazy_table import LazyTable
from onert_train.ops.value import Value

Importer: TypeAlias = Callable[..., Value | Sequence[Value]]
Function = TypeVar("Function", bound=Importer)

NO_OPTIONS = Options("NONE", 0)


class Site(NamedTuple):
    """What the file says around an operator."""

    outputs: Sequence[TensorType]  # As declared.
    call: Callable[[int, Sequence[Value]], Sequence[Value]]  # Traces a subgraph.
    tracer: FileTracer

    def output(self, position: int) -> TensorType:
        if position >= len(self.outputs):
            raise FileError(f"it lists no output {position}")
        return self.outputs[position]


class Operator(NamedTuple):
    options: Options
    importer: Importer
    allows_dynamic: bool = False  # The importer copes with shapes that are known only at run time.
    optional: Container[int] = ()  # Further inputs that may be absent.
    states: tuple[int, ...] = ()  # The inputs that it changes. Their new values follow its outputs.

    def trace(self, options: Table, inputs: Sequence[Value | None], site: Site) -> Sequence[Value]:
        code = self.importer.__code__
        named = code.co_argcount - 1
        required = named - len(self.importer.__defaults__ or ())
        if len(inputs) < required or (len(inputs) > named and not code.co_flags & CO_VARARGS):
            expected = required if len(inputs) < required else named
            raise FileError(f"it has {len(inputs)} input(s), where {expected} are expected")
        for position, value in enumerate(inputs):
            if value is None and not required <= position < named and position not in self.optional:
                raise FileError(f"its input {position} is absent")
        outputs = self.importer(options, *inputs, **({"site": site} if code.co_kwonlyargcount else {}))
        return (outputs,) if isinstance(outputs, Value) else outputs


_FAMILIES = (
    "layers movement arithmetic quantization reductions shapes functions images lookups "
    "recurrent control state fourier volumes circle"
)
OPERATORS = LazyTable[str, Operator]("onert_train.formats.tflite.operators", _FAMILIES.split())


def operator(
    kind: str,
    options: Options = NO_OPTIONS,
    allows_dynamic: bool = False,
    optional: Container[int] = (),
    states: tuple[int, ...] = (),
) -> Callable[[Function], Function]:
    def register(importer: Function) -> Function:
        OPERATORS[kind] = Operator(options, importer, allows_dynamic, optional, states)
        return importer

    return register


def integer(value: Value, role: str) -> int:
    if value.type.size != 1:
        raise ShapeError(f"the {role} must be one integer, not {value.type}")
    return integers(value, role)[0]


def activate(options: Table, y: Value) -> Value:
    """Applies the operator's fused activation."""
    code = options["fused_activation_function"]
    if code in CLIPS:
        return y.clip(*CLIPS[code][1:])
    if OTHER_ACTIVATIONS.get(code) == "TANH":
        return y.tanh()
    if code in OTHER_ACTIVATIONS:
        raise UnsupportedError(f"the fused activation {OTHER_ACTIVATIONS[code]} is not supported")
    if code:
        raise FileError(f"there is no fused activation {code}")
    return y
