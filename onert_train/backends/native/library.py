"""Loads the C library, and chooses among its instruction sets."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

from onert_train.backends.machine import data_cache_bytes
from onert_train.ir.errors import Error, OptionError

PATH = Path(__file__).with_name("_kernels.abi3.so")
ISA_VARIABLE = "ONERT_TRAIN_ISA"
# The floats in the data caches of a core, where the machine does not say or is another one.
L1_SIZE, L2_SIZE = 2**13, 2**17


class Isa(NamedTuple):
    number: int
    lanes: int  # Floats in a vector.
    tile_vectors: int  # The widest tile of a matmul.
    has_small_stack: bool = False  # The kernels will be compiled with SMALL_STACK.
    l1_size: int = L1_SIZE
    l2_size: int = L2_SIZE
    has_bfloats: bool = False  # The CPU has a dot product of bfloat16,
    uses_bfloats: bool = False  # and the user asked for it.

    @property
    def has_tiny_stack(self) -> bool:
        """Tells whether these are the portable kernels, exported: a microcontroller's, with TINY_STACK."""
        return self.has_small_stack and self.number == 0


# As the files isa_*.c describe them, whether or not this machine runs them.
ISAS = {"baseline": Isa(0, 4, 3), "avx2": Isa(1, 8, 3), "avx512": Isa(2, 16, 4), "neon": Isa(1, 4, 4)}


class Library(NamedTuple):
    run: Callable[[int, int, int, int, ctypes.Array[ctypes.c_int64]], int]  # `ot_run` in runtime.h.
    kernels: dict[str, int]
    isas: dict[str, Isa]  # Slowest first.


class _IsaInfo(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("lanes", ctypes.c_int),
        ("tile_vectors", ctypes.c_int),
        ("has_bfloats", ctypes.CFUNCTYPE(ctypes.c_int)),
    )


@cache
def load() -> Library:
    try:
        c = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise Error(
            f"the native kernels cannot be loaded: {error}\n"
            "In the project's folder, Python takes the package from there: build its kernels with `pip install -e .`, "
            'which needs gcc or clang. Or use backends=["reference"].'
        ) from None
    c.ot_run.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    c.ot_kernel_names.restype = ctypes.c_char_p
    c.ot_isa.argtypes, c.ot_isa.restype = (ctypes.c_int64,), ctypes.POINTER(_IsaInfo)
    isas: dict[str, Isa] = {}
    for number, found in enumerate(takewhile(bool, map(c.ot_isa, count()))):
        info = found.contents
        isas[info.name.decode()] = Isa(
            number, info.lanes, info.tile_vectors, has_bfloats=bool(info.has_bfloats())
        )
    names = c.ot_kernel_names().decode().split()
    return Library(c.ot_run, {name: number for number, name in enumerate(names)}, isas)


def available_isas() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU runs, slowest first."""
    return tuple(load().isas)


def chosen_isa() -> Isa:
    isas = load().isas
    name = os.environ.get(ISA_VARIABLE) or next(reversed(isas))
    if name not in isas:
        raise OptionError(f"{ISA_VARIABLE} is {name!r}, but this CPU runs only {', '.join(isas)}")
    # Virtual machines make sizes up, so only likely ones are believed.
    sizes = {level: size // 4 for level, size in data_cache_bytes().items()}
    return isas[name]._replace(
        l1_size=min(max(sizes.get(1, L1_SIZE), L1_SIZE // 2), 2 * L1_SIZE),
        l2_size=min(max(sizes.get(2, L2_SIZE), L2_SIZE // 4), 4 * L2_SIZE),
    )
