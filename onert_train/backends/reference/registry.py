"""The table of reference kernels.

A kernel is a pure function `(xp, op, *inputs)` of arrays, where `xp` is the array library.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from onert_train.ir import Array, Op, TensorType
from onert_train.ir.lazy_table import LazyTable
from onert_train.ir.limits import out_of_memory

ArrayLibrary: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_FAMILIES = (
    "movement arithmetic comparison indexing maths quantization normalization step windows "
    "low_precision integer detection"
)
KERNELS = LazyTable[type[Op], Callable[..., Any]]("onert_train.backends.reference", _FAMILIES.split())
# Kernels that work on NumPy arrays alone. All others can also be traced with `jax.numpy` as `xp`.
NUMPY_ONLY: set[type[Op]] = set()


def kernel(*kinds: type[Op], numpy_only: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        KERNELS.update(dict.fromkeys(kinds, function))
        NUMPY_ONLY.update(kinds if numpy_only else ())
        return function

    return register


def kernels(table: Mapping[type[Op], Callable[..., Any]]) -> None:
    KERNELS.update(table)


def compute(op: Op, inputs: Sequence[Array]) -> tuple[Array, ...]:
    # Overflow and NaN are values like any other here; the finite check decides what they mean.
    try:
        with np.errstate(all="ignore"):
            results = KERNELS[type(op)](np, op, *inputs)
    except MemoryError as error:
        raise out_of_memory(op.name, error) from None
    return results if isinstance(results, tuple) else (results,)


def evaluate(op: Op, inputs: Sequence[Array]) -> list[Array]:
    """Returns the outputs of one operation, as contiguous arrays of the types that its shape rule gives."""
    types = op.output_types(*map(TensorType.of, inputs))
    results = compute(op, inputs)
    return [np.asarray(result, type.dtype, order="C") for result, type in zip(results, types, strict=True)]
