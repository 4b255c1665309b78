"""Encodes commands for the scalar kernel, which takes the element types that the vector kernels do not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.backends.native.commands import Command, Level, Tensor, integers, loop
from onert_train.ir import DType

# These follow scalar.h.
ELEMENTS = tuple(map(np.dtype, ("bool", "int8", "uint8", "int16", "int32", "int64", "float32")))
FUNCTIONS = (
    *("fill", "copy", "copy_where", "less", "less_equal", "equal", "not"),
    *("add", "subtract", "multiply", "minimum", "maximum"),
)
MOVED_SIZES = (1, 2, 4, 8)


def as_bits(dtype: DType) -> DType:
    """Returns the integer type that moves elements of `dtype` unchanged."""
    return np.dtype(f"i{dtype.itemsize}")


def scalar_command(
    function: str,
    tensors: Sequence[Tensor],
    dtypes: Sequence[DType],
    levels: Sequence[Level],
    fill: int = 0,
) -> Command:
    absent = [0] * (3 - len(tensors))
    elements, starts = map(ELEMENTS.index, dtypes), (start for _, start in tensors)
    parameters = integers(FUNCTIONS.index(function), fill, *elements, *absent, *starts, *absent)
    work = 4 * int(np.prod([level[0] for level in levels]))
    return Command("scalar", [(operand, 0) for operand, _ in tensors], parameters + loop(levels), work)
