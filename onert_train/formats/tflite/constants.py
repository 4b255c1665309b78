"""Emits the values of a file's constants: plain, quantized, 4-bit or sparse."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from onert_train.formats.importing.tracing import FileTracer
from onert_train.formats.tflite.parsing.file import File, Tensor, item
from onert_train.formats.tflite.parsing.schema import BLOCKWISE
from onert_train.ir import Array
from onert_train.ir.errors import FileError, UnsupportedError
from onert_train.ops.quantization import FLOAT16, dequantize, mark
from onert_train.ops.storage_types import STORAGE_TYPES
from onert_train.ops.stored import Decode
from onert_train.ops.value import Value


def constant(tracer: FileTracer, file: File, tensors: Sequence[Tensor], tensor: Tensor) -> Value:
    """`tensors` are those of the constant's subgraph."""
    if tensor.is_int4:
        try:
            real = _decoded(tracer, file, tensors, tensor)
        except UnsupportedError as error:
            return tracer.placeholder(f"the tensor {tensor.name!r} is {error}", (), (tensor.type,))[0]
    else:
        stored = tracer.named_constant(tensor.name, lambda: file.array(tensor))
        is_packed = tensor.quantization or (tensor.is_sparse and stored.dtype == FLOAT16)
        real = dequantize(stored, tensor.quantization) if is_packed else stored
        if not tensor.is_sparse:
            return real
        # What was pruned gets no gradient, since the file has no place for it.
        pattern = np.zeros(tensor.type.shape, real.dtype)
        pattern.reshape(-1)[file.positions(tensor)] = 1
        real = real * tracer.constant(pattern)
    return mark(real, tensor.quantization) if tensor.quantization else real  # A new head takes its scheme.


def _decoded(tracer: FileTracer, file: File, tensors: Sequence[Tensor], tensor: Tensor) -> Value:
    shape, own = tensor.type.shape or (1,), tensor.quantization
    rows, columns = prod(shape[:-1]), shape[-1]
    if own is None:
        size, scales = _blocks(file, tensors, tensor, rows, columns)
        group, parameters = (1, size), [scales]
    else:
        axis = int(np.argmax(own.scale.shape)) if own.scale.ndim else 0
        if own.scale.ndim and axis == len(shape) - 1:
            group, layout = (rows, 1), (1, -1)
        else:
            rows, columns = prod(shape[: axis + 1]), prod(shape[axis + 1 :])
            group, layout = (1, columns), (-1, 1)
        given = (own.scale, own.zero_point) if own.zero_point.any() else (own.scale,)
        parameters = [np.resize(x, rows if layout[0] < 0 else columns).reshape(layout) for x in given]

    def read() -> Array:
        if not columns % 2:
            return file.data[tensor.span.start : tensor.span.stop].reshape(rows, -1)
        # The file starts every other row in the middle of a byte.
        return STORAGE_TYPES["I4"].encode(np.pad(file.array(tensor).reshape(rows, -1), ((0, 0), (0, 1))))

    data = tracer.named_constant(tensor.name, read)
    return data.apply(Decode("I4", columns, group), *map(tracer.constant, parameters)).reshape(
        tensor.type.shape
    )


def _blocks(
    file: File, tensors: Sequence[Tensor], tensor: Tensor, rows: int, columns: int
) -> tuple[int, Array]:
    """Returns the length of the blocks, which lie along the last axis, and their scales."""
    details = tensor.table["quantization"].union("details", BLOCKWISE)
    size, scales = details["block_size"], item(tensors, details["scales"], "tensor")
    # A file without zero points has -1 there, or leaves the field out.
    zeros = item(tensors, details["zero_points"], "tensor") if details["zero_points"] > 0 else None
    if details["block_shape"] or (zeros and file.data[zeros.span.start : zeros.span.stop].any()):
        raise UnsupportedError("quantized in blocks that have a shape or zero points")
    is_readable = scales.span and scales.table["type"] in (0, 1) and not scales.unsupported_reason
    if size < 1 or columns % size or not is_readable or scales.type.size * size != rows * columns:
        raise FileError(f"the scales {scales.type} do not fit {tensor.name!r} in blocks of {size}")
    return size, file.array(scales).reshape(rows, -1)
