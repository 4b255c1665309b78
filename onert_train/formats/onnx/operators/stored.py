"""Matrices of 4 or 8 bits with a scale for each block. They stay as the file has them."""

from __future__ import annotations

from math import gcd, prod

import numpy as np

from onert_train.formats.importing.tracing import FileTracer, tracer_of
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.formats.onnx.parsing.file import Initializer
from onert_train.ir import FLOAT32, Array, Operation, Shape
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ir.types import ceil_div
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.indexing import Gather
from onert_train.ops.matmul import fully_connected
from onert_train.ops.storage_types import STORAGE_TYPES
from onert_train.ops.stored import Decode
from onert_train.ops.value import Value

_BYTE_TYPES = {"int8": "I8", "uint8": "U8"}


def producer_of(value: Value) -> Operation | None:
    if value.tracer.operands[value.index].data is not None:
        return None
    return next((each for each in reversed(value.tracer.operations) if value.index in each.outputs), None)


def initializer_of(value: Value) -> Initializer | None:
    found = tracer_of(value).stored_tensors.get(value.index)
    return found if isinstance(found, Initializer) else None


def nibbles_of(value: Value) -> str | None:
    """Returns the storage type, if the file has these integers in 4 bits."""
    initializer = initializer_of(value)
    return initializer.tensor.nibbles if initializer else None


def unpacked(tracer: FileTracer, initializer: Initializer) -> Value:
    """Emits a tensor of 4-bit integers as one of 8-bit integers, for where it is no matrix that `Decode` reads."""
    storage, shape = initializer.tensor.nibbles, initializer.tensor.shape
    assert storage
    if not prod(shape):
        raise UnsupportedError("the element type int4 is not supported without elements")
    data, size = tracer.constant(initializer.tensor.packed().reshape(1, -1)), prod(shape)
    flat = data.apply(Decode(storage, size, (1, size)), tracer.constant(np.ones((1, 1), FLOAT32)))
    return flat.reshape(shape).astype(np.int8 if storage == "I4" else np.uint8)


def _content(value: Value, role: str) -> Array:
    """Returns a constant's elements, in the file's own type where NumPy has it."""
    if (initializer := initializer_of(value)) and (storage := initializer.tensor.nibbles):
        levels = STORAGE_TYPES[storage].decode(initializer.tensor.packed())
        return levels[: value.type.size].reshape(value.shape).astype(value.dtype)
    if (array := initializer.array if initializer else tracer_of(value).known(value)) is None:
        raise UnsupportedError(f"its {role} must be constant")
    return array


def _matrix(value: Value, rows: int) -> Value:
    """Returns a weight's bytes in rows, under its name."""
    # An embedding table that is tied to the output layer reads that layer's bytes through a Reshape.
    while not initializer_of(value) and (producer := producer_of(value)) and producer.op.is_view:
        value = value.tracer.value(producer.inputs[0])
    initializer, size = initializer_of(value), value.type.size
    if value.dtype.name not in _BYTE_TYPES or rows < 1 or not size or size % rows:
        raise ShapeError(f"its weight, {value.type}, does not hold {rows} rows of bytes")

    def read() -> Array:
        if not (initializer and (storage := initializer.tensor.nibbles)):
            return _content(value, "weight").reshape(rows, -1).view(np.uint8)
        if size // rows % 2:  # Every other row starts in the middle of a byte.
            levels = _content(value, "weight").reshape(rows, -1)
            return STORAGE_TYPES[storage].encode(np.pad(levels, ((0, 0), (0, 1))))
        return initializer.tensor.packed().reshape(rows, -1)

    tracer = tracer_of(value)
    return (
        tracer.named_constant(initializer.name, read, f"{rows} rows")
        if initializer
        else tracer.constant(read())
    )


def _decoded(data: Value, op: Decode, *parameters: Array) -> Value:
    if min(op.columns, *op.group) < 1:
        raise ShapeError("its sizes and its block size must be positive")
    shape = tuple(map(ceil_div, (data.shape[0], op.columns), op.group))
    if any(each.size != prod(shape) for each in parameters):
        raise ShapeError(f"it needs {prod(shape):,} scales, and as many zero points or none")
    return data.apply(op, *(data.tracer.constant(each.reshape(shape)) for each in parameters))


def dequantized_matrix(
    x: Value, scale: Value, zero_point: Value | None, axis: int, block: int
) -> Value | None:
    """Emits DequantizeLinear as the decoding of a stored weight, if `x` is one."""
    storage = nibbles_of(x) or (_BYTE_TYPES.get(x.dtype.name) if block else None)
    given = [x, scale, *([] if zero_point is None else [zero_point])]
    is_constant = all(initializer_of(each) or tracer_of(x).known(each) is not None for each in given)
    if not (storage and x.rank == 2 and x.type.size and is_constant):
        return None
    group: Shape = x.shape
    if block or scale.type.size != 1:
        group = tuple(
            (block or 1) if at == x.axis(axis) else 1 if block else n for at, n in enumerate(x.shape)
        )
    op = Decode(storage, x.shape[1], (group[0], group[1]))
    return _decoded(_matrix(x, x.shape[0]), op, *(_content(each, "scale") for each in given[1:]))


def _blocks_in_rows(
    node: Node, data: Value, columns: int, scales: Value, zero_points: Value | None, bits: int
) -> Value:
    """Decodes unsigned integers that are packed into bytes, as their zero points are unless those are floats."""
    if bits not in (4, 8):
        raise UnsupportedError(f"its weights have {bits} bits; 4 and 8 are supported")
    op = Decode(f"U{bits}", columns, (1, node.int("block_size", 128)), 2 ** (bits - 1))
    parameters = [_content(scales, "scales")]
    if zero_points is not None:
        zeros = _content(zero_points, "zero points")
        if zeros.dtype == np.uint8 and bits == 4 and zeros.size and not zeros.size % data.shape[0]:
            levels = STORAGE_TYPES["U4"].decode(zeros.reshape(data.shape[0], -1))
            zeros = levels[:, : scales.type.size // data.shape[0]].astype(np.uint8)
        parameters.append(zeros)
    return _decoded(data, op, *parameters)


@operator("com.microsoft:MatMulNBits")
def mat_mul_n_bits(
    node: Node,
    x: Value,
    kernel: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    if groups is not None or node.int("weight_prepacked", 0) != 0 or not kernel.type.size:
        raise UnsupportedError("its weights are reordered (g_idx), packed for a GPU, or left out")
    data = _matrix(kernel, node.int("N"))
    y = fully_connected(
        x, _blocks_in_rows(node, data, node.int("K"), scales, zero_points, node.int("bits", 4))
    )
    return y if bias is None else y.apply(BiasAdd(), bias)


@operator("com.microsoft:MatMulBnb4")
def mat_mul_bnb4(node: Node, x: Value, kernel: Value, scales: Value) -> Value:
    rows, columns, block = map(node.int, ("N", "K", "block_size"))
    if node.int("transB", 1) == 0 or columns % 2:
        raise UnsupportedError(
            "only weights of [outputs, inputs] with an even number of inputs are supported"
        )
    data, absmax = _matrix(kernel, rows), _content(scales, "scales").reshape(-1)
    if block < 1 or columns != 2 * data.shape[1] or absmax.size != ceil_div(rows * columns, block):
        raise ShapeError(
            f"{kernel.type} and {scales.type} are no {rows} x {columns} weights in blocks of {block}"
        )
    if (width := gcd(columns, block)) != block:  # Blocks run on from one row into the next.
        absmax = absmax[np.arange(0, rows * columns, width) // block]
    storage = "NF4" if node.int("quant_type") else "FP4"
    return fully_connected(x, _decoded(data, Decode(storage, columns, (1, width)), absmax))


@operator("com.microsoft:GatherBlockQuantized")
def gather_block_quantized(
    node: Node, table: Value, indices: Value, scales: Value, zero_points: Value | None = None
) -> Value:
    axes = table.axis(node.int("gather_axis", 0)), table.axis(node.int("quantize_axis", 1))
    if table.rank != 2 or axes != (0, 1):
        raise UnsupportedError("only rows of a matrix with blocks along them can be gathered")
    if nibbles_of(table):
        real = dequantized_matrix(table, scales, zero_points, 1, node.int("block_size", 128))
    else:
        bits = node.int("bits", 4)
        columns = table.shape[1] * 8 // max(bits, 1)
        real = _blocks_in_rows(node, _matrix(table, table.shape[0]), columns, scales, zero_points, bits)
    if real is None:
        raise UnsupportedError("its scales must be constant")
    return real.apply(Gather(0), indices)
