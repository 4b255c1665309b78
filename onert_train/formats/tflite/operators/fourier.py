"""Operators on complex tensors, which the IR holds as floats with a last axis of 2."""

from __future__ import annotations

from onert_train.formats.importing.tracing import integers
from onert_train.formats.tflite.operators.registry import OPERATORS, Operator, Site, operator
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.composites.fourier import dft, magnitude
from onert_train.ops.composites.shapes import stack
from onert_train.ops.value import Value

_MOVES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")
_READERS = ("COMPLEX_ABS", "REAL", "IMAG")
TAKE_COMPLEX = ("RFFT2D", *_MOVES, *_READERS)


@operator("RFFT2D")
def rfft2d(options: Table, x: Value, lengths: Value) -> Value:
    if x.rank < 2 or len(sizes := integers(lengths, "lengths")) != 2:
        raise ShapeError(f"it needs two axes and their lengths, but has {x.type} and {lengths.type}")
    y = dft(x.reshape((*x.shape, 1)), x.rank - 1, sizes[1], is_onesided=True)
    return y if sizes[0] == x.shape[-2] == 1 else dft(y, x.rank - 2, sizes[0])


@operator("COMPLEX_ABS")
def complex_abs(options: Table, x: Value) -> Value:
    return magnitude(_complex(x))


@operator("REAL")
def real(options: Table, x: Value) -> Value:
    return _complex(x)[..., 0]


@operator("IMAG")
def imaginary(options: Table, x: Value) -> Value:
    return _complex(x)[..., 1]


def for_complex(kind: str) -> Operator:
    """Returns the operator that reads or writes a complex tensor. A move takes each part by itself."""
    plain = OPERATORS[kind]

    def move(options: Table, x: Value, *rest: Value, site: Site) -> Value:
        parts = [plain.trace(options, [_complex(x)[..., at], *rest], site)[0] for at in range(2)]
        return stack(parts, parts[0].rank)

    return Operator(plain.options, move) if kind in _MOVES else plain


def _complex(x: Value) -> Value:
    if not x.type.is_float or x.shape[-1:] != (2,):
        raise UnsupportedError("its complex input must come from RFFT2D")
    return x
