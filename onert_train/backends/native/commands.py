"""Commands, the encoding of their parameters, and the table of functions that lower operations to them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from onert_train.backends.native.library import Isa
from onert_train.ir import DType, Op, Shape, TensorType

# An operand, and an offset into it in elements.
Tensor: TypeAlias = tuple[int, int]
# One level of a strided loop: its size, then its stride in the output and in each of two inputs.
Level: TypeAlias = tuple[int, int, int, int]

ELEMENT_BYTES = 4
CACHE_LINE = 16  # In elements, as in loop.h.
MAX_TENSORS = 12  # Of one command, as in runtime.h.


class Command(NamedTuple):
    kernel: str
    tensors: Sequence[Tensor | None]
    parameters: bytes  # The kernel's parameter struct.
    work: int  # Roughly, in elements moved. It decides whether threads share the command.
    writes: int = 1  # The first so many tensors are written.
    span: tuple[float, float] | None = None  # The part of a stored weight's rows that it reads, from 0 to 1.


def integers(*values: int) -> bytes:
    return array("q", values).tobytes()


def reals(*values: float) -> bytes:
    return array("d", values).tobytes()


def merged(levels: Iterable[Level]) -> list[Level]:
    """Returns the same loop in as few levels as possible, and at least one."""
    result: list[Level] = []
    for level in levels:
        size, out, a, b = level
        if size == 1:
            continue
        if result and result[-1][1:] == (size * out, size * a, size * b):
            result[-1] = (result[-1][0] * size, out, a, b)
        else:
            result.append(level)
    return result or [(1, 1, 1, 1)]


def loop(levels: Iterable[Level]) -> bytes:
    """Encodes a `struct loop`."""
    words, count = [0, 0], 1
    for level in merged(levels):
        words += level
        count *= level[0]
    words[:2] = count, len(words) // 4
    return integers(*words) if count else integers(0, 1, 1, 0, 0, 0)


def strides(shape: Shape, rank: int = 0) -> list[int]:
    """Returns the strides of a dense tensor, broadcast to at least `rank` axes."""
    result, stride = [], 1
    for size in reversed(shape):
        result.append(stride if size > 1 else 0)
        stride *= size
    return [0] * (rank - len(shape)) + result[::-1]


class Site(NamedTuple):
    """An operation as its lowering sees it: as it was before fusion, with what was fused set apart."""

    inputs: Sequence[int]
    shapes: Sequence[Shape]
    outputs: Sequence[int]
    out_shape: Shape
    dtypes: Sequence[DType]
    out_dtype: DType
    scratch: int | None
    isa: Isa
    threads: int
    packed: bool  # Whether the second input went through `Pack`.
    bias: int | None
    addend: int | None
    mask: int | None
    keep: int | None
    post_ops: bytes  # A `struct post_op_parameters`.

    @property
    def out(self) -> int:
        return self.outputs[0]

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]

    def with_post_ops(self, a: Tensor, b: Tensor | None = None, at: int = 0) -> list[Tensor | None]:
        """Returns the tensors of a kernel that uses post_ops.h, and whose output starts `at` elements in."""
        extras = ((self.bias, 0), (self.addend, at), (self.mask, at), (self.keep, 0))
        return [(self.out, at), a, b, *[None if x is None else (x, offset) for x, offset in extras]]

    def whole_inputs(self) -> list[Tensor]:
        return [(operand, 0) for operand in self.inputs]


Lowering = TypeVar("Lowering", bound=Callable[..., Iterable[Command]])

LOWERINGS: dict[type[Op], Callable[[Any, Site], Iterable[Command]]] = {}
# Counts the elements of scratch that an operation needs, given its inputs' types and the threads.
SCRATCH: dict[type[Op], Callable[[Any, Sequence[TensorType], int], int]] = {}


def lowers(*kinds: type[Op]) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(kinds, function))
        return function

    return register
