"""A file's buffers and tensors, checked and named."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from onert_train.formats.importing.tracing import unique_names
from onert_train.formats.tflite.parsing.schema import (
    BLOCKWISE_TAG,
    CIRCLE,
    COMPLEX64,
    DTYPES,
    INT4,
    RESOURCE,
    TFLITE,
)
from onert_train.formats.tflite.parsing.sparsity import stored_positions
from onert_train.formats.wire.flatbuffer import Document, Table
from onert_train.ir import FLOAT32, Array, TensorType
from onert_train.ir.errors import FileError, GraphError, UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import MAX_RANK, ceil_div
from onert_train.ops.storage_types import STORAGE_TYPES

Item = TypeVar("Item")
_INT8 = np.dtype(np.int8)


class Tensor(NamedTuple):
    table: Table
    name: str  # For a constant, unique in the whole file.
    type: TensorType  # As declared, with 1 for an unknown size and uint8 for elements that the IR lacks.
    span: range  # A constant's bytes in the file.
    unsupported_reason: str  # Completes "the tensor is ...", if the importer cannot express it.
    quantization: Quantization | None = None  # If it has one, `type` is float32.

    @property
    def is_computed_complex(self) -> bool:
        return self.table["type"] == COMPLEX64 and not self.span

    @property
    def is_int4(self) -> bool:
        """Tells whether it is a constant of 4-bit integers. Its quantization describes them as int8."""
        return self.table["type"] == INT4 and bool(self.span)

    @property
    def is_sparse(self) -> bool:
        return self.table["sparsity"] is not None and bool(self.span)


class File:
    """Use `parsed` wherever quantization matters."""

    def __init__(self, data: Array) -> None:
        self.data = data
        self.dialect = CIRCLE if data[4:8].tobytes() == CIRCLE.identifier else TFLITE
        self.model = Document(data).root(self.dialect.model)
        self.buffers: list[Table] = self.model["buffers"]
        self.spans = [_buffer_span(buffer) for buffer in self.buffers]
        self.subgraphs: list[Table] = self.model["subgraphs"]
        self.tensors = [
            [self._tensor(table, index) for index, table in enumerate(subgraph["tensors"])]
            for subgraph in self.subgraphs
        ]
        places = [
            (subgraph, index)
            for subgraph, tensors in enumerate(self.tensors)
            for index, tensor in enumerate(tensors)
            if tensor.span
        ]
        names = unique_names([self.tensors[subgraph][index].name for subgraph, index in places], "constant")
        # Each constant's subgraph, and its index there.
        self.constants = dict(zip(names, places, strict=True))
        for name, (subgraph, index) in self.constants.items():
            self.tensors[subgraph][index] = self.tensors[subgraph][index]._replace(name=name)

    def array(self, tensor: Tensor) -> Array:
        """Returns a constant's content: a read-only view of the file, or a copy if that is misaligned or packed."""
        dtype = (tensor.quantization or tensor.type).dtype
        array = self.data[tensor.span.start : tensor.span.stop]
        if tensor.is_int4:
            array = STORAGE_TYPES["I4"].decode(array)[: tensor.type.size].astype(_INT8)
        elif tensor.is_sparse:
            positions, values = self.positions(tensor), array
            array = np.zeros(tensor.type.size, dtype)
            array[positions] = values.view(dtype)
        elif not (array := array.view(dtype)).flags.aligned:
            array = array.copy()
        array.flags.writeable = False
        return array.reshape(tensor.type.shape)

    def positions(self, tensor: Tensor) -> Array:
        """Returns where in a flattened sparse constant each of its stored values lies."""
        itemsize = (tensor.quantization or tensor.type).dtype.itemsize
        return stored_positions(tensor.table["sparsity"], tensor.type.shape, len(tensor.span) / itemsize)

    def _tensor(self, table: Table, index: int) -> Tensor:
        name, shape, buffer, code = table["name"], table["shape"], table["buffer"], table["type"]
        try:
            if len(shape) > 8 * MAX_RANK:
                raise FileError(f"its shape has {len(shape):,} axes")
            span = item(self.spans, buffer, "buffer") if buffer else range(0)
            if min(shape, default=0) < (0 if span else -1):
                raise FileError(f"its shape {list(shape)} has a negative size")
            dtype = _INT8 if code == INT4 else DTYPES.get(code, np.dtype(np.uint8))
            declared = TensorType(dtype, tuple(map(abs, shape)))
            unsupported_reason = self._packing(table, bool(span))
            nbytes = ceil_div(declared.size, 2) if code == INT4 else declared.nbytes
            if span and not unsupported_reason and table["sparsity"] is None and len(span) != nbytes:
                raise FileError(f"{declared} takes {nbytes:,} bytes, but its buffer has {len(span):,}")
            if span:
                declared.check()
            try:
                quantization = None if unsupported_reason else _quantization(table, declared, bool(span))
            except UnsupportedError as error:
                quantization, unsupported_reason = None, str(error)
            is_real = quantization or (code == INT4 and not unsupported_reason)
            real = TensorType(FLOAT32, declared.shape) if is_real else declared
            return Tensor(table, name, real, span, unsupported_reason, quantization)
        except (FileError, GraphError) as error:
            raise FileError(f"tensor {index} ({name!r}): {error}") from None

    def _packing(self, table: Table, is_constant: bool) -> str:
        """Says how the tensor is stored, if in no way that can be read."""
        own, is_sparse = table["quantization"], table["sparsity"] is not None
        has_scales = own is not None and (own["details_type"] or any(own["scale"]))
        is_weight = is_constant and table["type"] == INT4 and has_scales and not is_sparse
        if (code := table["type"]) not in DTYPES and code != RESOURCE and not is_weight:
            return f"of type {self.dialect.types.get(code, f'{code}, which is unknown')}"
        if is_sparse and not is_constant:
            return "sparse, and has no values"
        if self.dialect is CIRCLE:
            return "compressed" if table["compression_type"] else ""
        return "stored in another file" if table["external_buffer"] else ""


def _quantization(tensor: Table, declared: TensorType, is_constant: bool) -> Quantization | None:
    """Raises an `UnsupportedError` that completes "the tensor is ..."."""
    # Converters leave ranges on float tensors too, where they mean nothing.
    table = tensor["quantization"] if declared.dtype.kind in "iu" else None
    if table is not None and table["details_type"]:
        if table["details_type"] == BLOCKWISE_TAG and tensor["type"] == INT4:
            return None  # Its scales are another tensor.
        raise UnsupportedError("quantized by a custom scheme, or in blocks of other than 4 bits")
    if table is None or not any(table["scale"]):
        return None
    scale, zero_point = np.array(table["scale"], FLOAT32), np.array(table["zero_point"] or (0,), FLOAT32)
    if not is_constant and (declared.dtype.itemsize > 2 or scale.size > 1):
        raise UnsupportedError(f"an activation quantized to {declared.dtype.name} with {scale.size} scale(s)")
    limits = np.iinfo(declared.dtype)
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise FileError("it has a scale that is negative or not finite")
    if (
        zero_point.size not in (1, scale.size)
        or not limits.min <= zero_point.min() <= zero_point.max() <= limits.max
    ):
        raise FileError(f"its zero points do not fit {scale.size} scale(s) and {declared.dtype.name}")
    shape: tuple[int, ...] = ()
    if scale.size > 1:
        # Old converters give a depthwise bias the axis of its kernel.
        axis = 0 if declared.rank == 1 else table["quantized_dimension"]
        if not 0 <= axis < declared.rank or declared.shape[axis] != scale.size:
            raise FileError(f"its {scale.size} scales do not fit axis {axis} of {declared}")
        shape = tuple(size if at == axis else 1 for at, size in enumerate(declared.shape))
    narrow_range = is_constant and declared.dtype == np.int8 and not zero_point.any()
    zero_point = np.resize(zero_point, scale.size).reshape(shape)
    return Quantization(declared.dtype, scale.reshape(shape), zero_point, narrow_range=narrow_range)


def metadata_entry(data: Array, name: str) -> bytes:
    """Returns an entry, which is empty if there is none. Reads no tensors, so it is cheap."""
    model = Document(data).root(TFLITE.model)  # The dialects agree on these fields.
    for entry in model["metadata"]:
        if entry["name"] == name:
            span = _buffer_span(item(model["buffers"], entry["buffer"], "buffer"))
            return data[span.start : span.stop].tobytes()
    return b""


def is_extended(offset: int) -> bool:
    """Tells whether data lies behind the FlatBuffer, at `offset`. Converters write 1 as a placeholder."""
    return offset > 1


def _buffer_span(buffer: Table) -> range:
    if is_extended(buffer["offset"]):
        return buffer.document.span(buffer["offset"], buffer["size"], "a buffer")
    span: range = buffer["data"]
    return span


def item(items: Sequence[Item], index: int, kind: str) -> Item:
    """Returns `items[index]`, for an index that comes from the file."""
    if not 0 <= index < len(items):
        raise FileError(f"there is no {kind} {index}, as the file has {len(items)}")
    return items[index]
