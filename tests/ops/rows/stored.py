"""Rows for `onert_train.ops.stored`. The `gguf` package is the oracle for its types."""

import gguf
import jax
import numpy as np

from onert_train.ir import TensorType
from onert_train.ir.types import ceil_div
from onert_train.ops.storage_types import STORAGE_TYPES
from onert_train.ops.stored import Decode
from tests.ops.case import Input, OpCase, Sample, integers, normal

UINT8 = np.dtype("uint8")


def gguf_values(name, data):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(np.asarray(data), gguf.GGMLQuantizationType[name])


def random_bytes(name, rows, columns):
    """Draws from the blocks of random bytes that stand for numbers of a moderate size."""
    storage = STORAGE_TYPES[name]

    def fill(rng):
        blocks = rng.integers(0, 256, (2000, storage.block_bytes), UINT8)
        if not storage.is_affine:
            blocks = blocks[np.abs(gguf_values(name, blocks)).max(axis=1) < 4]
        return rng.choice(blocks, (rows, ceil_div(columns, storage.block_size))).reshape(rows, -1)

    return Input(TensorType(UINT8, (rows, storage.row_bytes(columns))), fill)


def blocks(name, rows, columns):
    return Sample(Decode(name, columns), random_bytes(name, rows, columns), refused_by=("xla",))


def affine(name, rows, columns, group, scale="float32", zero_point=0):
    """`zero_point` is a number, or the element type of a tensor of them."""
    groups = tuple(map(ceil_div, (rows, columns), group))
    inputs = [random_bytes(name, rows, columns), normal(*groups, scale=0.02, dtype=scale)]
    if isinstance(zero_point, int):
        return Sample(Decode(name, columns, group, zero_point), *inputs, refused_by=("xla",))
    low = 0 if zero_point == "uint8" else -8
    return Sample(
        Decode(name, columns, group),
        *inputs,
        integers(*groups, low=low, dtype=zero_point),
        refused_by=("xla",),
    )


def of_each_type(rows):
    """Rows end in part of a vector wherever the type allows."""
    lengths = {1: 301, 32: 352, 256: 512}
    return [
        *(blocks(x.name, rows, lengths[x.block_size]) for x in STORAGE_TYPES.values() if not x.is_affine),
        affine("I8", rows, 301, (1, 301)),
        affine("U8", rows, 70, (rows, 70), zero_point="uint8"),
        affine("I8", rows, 45, (rows, 1), "float16", "int8"),
        affine("I4", rows, 301, (1, 32), "float16"),
        affine("U4", rows, 288, (1, 16), zero_point=8),
        affine("U4", rows, 77, (16, 1), zero_point="float32"),
        affine("I4", rows, 50, (2, 5), zero_point="float16"),
    ]


def decoded(op, data, scales=None, zero_points=None):
    data = np.asarray(data)
    if scales is None:
        return gguf_values(op.storage, data)
    bits = int(op.storage[1])
    levels = np.unpackbits(data, axis=1, bitorder="little").reshape(len(data), -1, bits) @ 2 ** np.arange(
        bits
    )
    if op.storage[0] == "I":
        levels = np.where(levels < 2 ** (bits - 1), levels, levels - 2**bits)

    def spread(x):
        return np.kron(np.asarray(x, np.float32), np.ones(op.group))[: len(data), : op.columns]

    zero = op.zero_point if zero_points is None else spread(zero_points)
    return ((levels[:, : op.columns] - zero) * spread(scales)).astype(np.float32)


def decode(op, data, *parameters):
    result = jax.ShapeDtypeStruct((len(data), op.columns), np.float32)
    return jax.pure_callback(lambda *arrays: decoded(op, *arrays), result, data, *parameters)


ROWS = [
    OpCase(
        Decode,
        decode,
        of_each_type(19),
        rejects=[
            (Sample(Decode("Q9", 32), random_bytes("Q4_0", 2, 32)), "no storage type Q9"),
            (Sample(Decode("Q4_0", 64), random_bytes("Q4_0", 2, 32)), "does not hold rows of 64"),
            (Sample(Decode("I8", 4), random_bytes("I8", 2, 4)), "cannot have 0 tensors"),
            (Sample(Decode("I8", 4, (1, 2)), random_bytes("I8", 2, 4), normal(2, 1)), "must have the shape"),
        ],
    )
]
