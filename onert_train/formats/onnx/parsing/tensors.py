"""Stored tensors: in the model's own file, or in data files beside it."""

from __future__ import annotations

import os
from math import prod
from pathlib import Path

import numpy as np

from onert_train.files.snapshots import map_file
from onert_train.formats.importing.tracing import DataFileError
from onert_train.formats.onnx.parsing.schema import (
    Entry,
    TensorProto,
)
from onert_train.formats.wire.protobuf import (
    Chunks,
    Message,
    bytes_field,
    integer_field,
    text_fields,
)
from onert_train.ir import BOOL, FLOAT32, FLOAT64, Array, DType, Shape, TensorType
from onert_train.ir.errors import FileError, UnsupportedError

_TYPE_NAMES = (
    "undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64 "
    "complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 "
    "uint2 int2"
)
_NAMES = dict(enumerate(_TYPE_NAMES.split()))
DTYPES: dict[int, DType] = {code: np.dtype(_NAMES[code]) for code in (*range(1, 8), *range(9, 14))}
CODES = {dtype: code for code, dtype in DTYPES.items()}
_NIBBLES = {21: "U4", 22: "I4"}


def dtype_of(code: int) -> DType:
    """Returns the element type that ONNX numbers so."""
    if code <= 0:
        raise FileError(f"there is no element type {code}")
    if code not in DTYPES:
        raise UnsupportedError(f"the element type {_NAMES.get(code, code)} is not supported")
    return DTYPES[code]


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def type_fields(array: Array) -> dict[int, Chunks]:
    return {
        TensorProto.DIMS: [integer_field(TensorProto.DIMS, size) for size in array.shape],
        TensorProto.DATA_TYPE: [integer_field(TensorProto.DATA_TYPE, CODES[array.dtype])],
    }


def tensor_content(name: str, array: Array) -> Chunks:
    """Returns the fields of a new TensorProto."""
    return [
        *(chunk for field in type_fields(array).values() for chunk in field),
        *text_fields(TensorProto.NAME, name),
        *bytes_field(TensorProto.RAW_DATA, [raw_bytes(array)]),
    ]


class DataFiles:
    """The files of external data, each mapped once. The mappings outlive the paths."""

    def __init__(self, model: Path) -> None:
        self._model = model.absolute()
        self._mapped: dict[str, Array] = {}

    @property
    def paths(self) -> list[Path]:
        return [self._model.parent / location for location in self._mapped]

    def read(self, tensor: Message, nbytes: int | None = None) -> memoryview:
        """Returns the bytes of a tensor that is stored outside. `nbytes` counts if the tensor states no length."""
        entries = {x.text(Entry.KEY): x.text(Entry.VALUE) for x in tensor.children(TensorProto.EXTERNAL_DATA)}
        location, name = entries.get("location", ""), tensor.text(TensorProto.NAME)
        data = self._map(location)
        start = _count(entries.get("offset") or "0")
        rest = max(len(data) - start, 0) if nbytes is None else nbytes
        stop = start + _count(entries.get("length") or str(rest))
        if stop > len(data):
            raise DataFileError(
                f"{self._model} keeps {name!r} up to byte {stop:,} of {location!r}, which has only "
                f"{len(data):,} bytes. Copy both files again."
            )
        return data[start:stop].data

    def _map(self, location: str) -> Array:
        if location not in self._mapped:
            if not self._is_inside(location):
                raise FileError(
                    f"its data file {location!r} must be a relative path that stays, links included, in its folder"
                )
            try:
                self._mapped[location] = map_file(self._model.parent / location)
            except FileError as error:
                raise DataFileError(
                    f"{self._model.name} keeps weights in another file, but {error}"
                ) from None
        return self._mapped[location]

    def _is_inside(self, location: str) -> bool:
        if not location or "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
            return False
        # In a download cache, the model and its data are both links into one other folder.
        folders = Path(os.path.realpath(self._model.parent)), Path(os.path.realpath(self._model)).parent
        return any(map(Path(os.path.realpath(self._model.parent / location)).is_relative_to, folders))


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise FileError(f"{text[:40]!r} is no offset or length in a data file")
    return int(text)


class Tensor:
    """A TensorProto."""

    def __init__(self, message: Message, files: DataFiles) -> None:
        self.message = message
        self.name = message.text(TensorProto.NAME)
        self.is_external = message.integer(TensorProto.DATA_LOCATION) == 1
        self._files = files
        if self.is_external:
            files.read(message, 0)  # Mapped now, while the file is sure to be the model's.

    @property
    def type(self) -> TensorType:
        """Raises `UnsupportedError` for an element type that NumPy lacks."""
        dtype = dtype_of(self.message.integer(TensorProto.DATA_TYPE))
        type = TensorType(dtype, tuple(self.message.integers(TensorProto.DIMS)))
        type.check()
        return type

    @property
    def nibbles(self) -> str | None:
        """Returns the storage type, if its elements are 4-bit integers."""
        return _NIBBLES.get(self.message.integer(TensorProto.DATA_TYPE))

    @property
    def shape(self) -> Shape:
        type = TensorType(BOOL, tuple(self.message.integers(TensorProto.DIMS)))
        type.check()
        return type.shape

    def packed(self) -> Array:
        """Returns the bytes of 4-bit integers."""
        data, size = self._elements(np.dtype(np.uint8)), prod(self.shape)
        if len(data) != (size + 1) // 2:
            raise FileError(f"the tensor {self.name!r} has {size:,} 4-bit integers, but {len(data):,} bytes")
        return data

    def external_bytes(self) -> memoryview:
        if self.nibbles:
            return self._files.read(self.message, (prod(self.shape) + 1) // 2)
        is_sized = self.message.integer(TensorProto.DATA_TYPE) in DTYPES
        return self._files.read(self.message, self.type.nbytes if is_sized else None)

    def array(self) -> Array:
        """Returns a read-only array, which is a view of the file unless that stores integers one by one."""
        type = self.type
        flat = self._elements(type.dtype)
        if flat.size != type.size:
            raise FileError(f"the tensor {self.name!r} is {type}, but holds {flat.size:,} element(s)")
        array = (flat.view(np.uint8) != 0 if type.dtype == BOOL else flat).reshape(type.shape)
        array.flags.writeable = False
        return array

    def _elements(self, dtype: DType) -> Array:
        message = self.message
        if self.is_external or message.has(TensorProto.RAW_DATA):
            content = self.external_bytes() if self.is_external else message.blob(TensorProto.RAW_DATA)
            if len(content) % dtype.itemsize:
                raise FileError(f"the tensor {self.name!r} holds {len(content):,} bytes of {dtype.name}")
            return np.frombuffer(content, dtype)
        if dtype in (FLOAT32, FLOAT64):
            return message.reals(
                TensorProto.FLOAT_DATA if dtype == FLOAT32 else TensorProto.DOUBLE_DATA, dtype
            )
        wide = TensorProto.INT64_DATA if dtype.kind == "i" else TensorProto.UINT64_DATA
        field = wide if dtype.name in ("int64", "uint32", "uint64") else TensorProto.INT32_DATA
        return message.integer_array(field).astype(f"u{dtype.itemsize}").view(dtype)
