"""Parses the container: a GGUF file's metadata and its table of tensors, as views of the mapped file."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import isfinite, prod
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onert_train.files.pages import evict_pages
from onert_train.ir import Array, Shape
from onert_train.ir.errors import FileError, UnsupportedError
from onert_train.ir.types import MAX_ELEMENTS, round_up
from onert_train.ops.storage_types import STORAGE_TYPES

Scalar = TypeVar("Scalar", str, int, float, bool)

MAGIC = b"GGUF"
ALIGNMENT = 32  # Unless the file states another.
UINT32, FLOAT, STRING, ARRAY = 4, 6, 8, 9
# The other types of values, in the codes that `struct` and NumPy share.
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
TENSOR_TYPES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    30: "BF16",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
}
_READABLE = [name for name, each in STORAGE_TYPES.items() if not each.is_affine]

# Far beyond any model's, and low enough that a hostile file is refused within a second.
_MAX_ENTRIES = 2**14
_MAX_STRINGS = 2**22
_MAX_NAME = 2**10
_MAX_TEXT = 2**25
_MAX_ALIGNMENT = 2**16
_LENGTH = struct.Struct("<Q")


class Strings:
    """An array of strings, such as a vocabulary, which is decoded only as it is read."""

    def __init__(self, content: memoryview, count: int) -> None:
        self._content, self._count = content, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        content, end = self._content, 0
        for _ in range(self._count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(content, end)[0]
            yield str(content[start:end], "utf-8", "replace")
        evict_pages([content])


class Entry(NamedTuple):
    """A value of the metadata, as the file encodes it."""

    type: int
    content: memoryview

    def decode(self) -> Any:
        if self.type == STRING:
            return str(self.content[_LENGTH.size :], "utf-8", "replace")
        if self.type != ARRAY:
            return struct.unpack(f"<{NUMBERS[self.type]}", self.content)[0]
        (type, count), elements = struct.unpack_from("<IQ", self.content), self.content[12:]
        return Strings(elements, count) if type == STRING else np.frombuffer(elements, f"<{NUMBERS[type]}")


class Values(Mapping[str, Any]):
    """The metadata: Python's scalars and strings, NumPy's arrays, and `Strings`."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.entries = entries

    def __getitem__(self, key: str) -> Any:
        return self.entries[key].decode()

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class Tensor(NamedTuple):
    storage: str  # A key of `STORAGE_TYPES`.
    shape: Shape  # In NumPy's order, which is the reverse of the file's.
    data: Array  # uint8 [rows, row bytes].

    def decode(self) -> Array:
        """Returns a copy of the values."""
        values = np.array(STORAGE_TYPES[self.storage].decode(self.data)).reshape(self.shape)
        evict_pages([self.data])
        return values


@dataclass(frozen=True, eq=False)
class GgufFile:
    """A parsed file. Asking for a value of another type, or for a missing one with no default, is a `FileError`."""

    path: Path
    metadata: Values
    tensors: Mapping[str, Tensor]
    alignment: int = ALIGNMENT

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def text(self, key: str, default: str | None = None) -> str:
        return self._scalar(key, default, str, "a string")

    def integer(self, key: str, default: int | None = None) -> int:
        return self._scalar(key, default, int, "a whole number")

    def number(self, key: str, default: float | None = None) -> float:
        if type(self.metadata.get(key)) is int:
            return float(self.integer(key))
        if not isfinite(value := self._scalar(key, default, float, "a number")):
            raise self.fault(f"its {key} is {value}")
        return value

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._scalar(key, default, bool, "true or false")

    def strings(self, key: str) -> Strings:
        if not isinstance(value := self.metadata.get(key), Strings):
            raise self._mistyped(key, "an array of strings")
        return value

    def numbers(self, key: str) -> Array:
        if not isinstance(value := self.metadata.get(key), np.ndarray):
            raise self._mistyped(key, "an array of numbers")
        return value

    def fault(self, cause: str) -> FileError:
        return _damaged(self.path, cause)

    def _scalar(self, key: str, default: Scalar | None, kind: type[Scalar], described: str) -> Scalar:
        if key not in self.metadata and default is not None:
            return default
        value: object = self.metadata.get(key)
        if not isinstance(value, kind) or type(value) is not kind:  # True is an int too.
            raise self._mistyped(key, described)
        return value

    def _mistyped(self, key: str, described: str) -> FileError:
        return self.fault(f"its {key} is not {described}" if key in self.metadata else f"it has no {key}")


def _damaged(path: Path, cause: str) -> FileError:
    return FileError(f"{path} is damaged or not valid: {cause}. Download or convert it again.")


class _Cursor:
    """Reads the header in order, and never past the end of the file."""

    def __init__(self, data: Array, path: Path) -> None:
        self.content, self.path, self.at = data.data, path, 0
        self._strings = 0

    def take(self, count: int) -> memoryview:
        if count > len(self.content) - self.at:
            raise _damaged(self.path, f"it ends inside its header, after {len(self.content):,} bytes")
        self.at += count
        return self.content[self.at - count : self.at]

    def unpack(self, codes: str) -> tuple[int, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def count(self, most: int, things: str) -> int:
        if (count := self.unpack("Q")[0]) > most:
            raise _damaged(self.path, f"it claims {count:,} {things}, and the limit is {most:,}")
        return count

    def name(self, taken: Mapping[str, object]) -> str:
        name = str(self.take(self.count(_MAX_NAME, "bytes for a name")), "utf-8", "replace")
        if name in taken or not name.isprintable():
            raise _damaged(
                self.path, f"it has the name {name!r:.80} {'twice' if name in taken else 'in its header'}"
            )
        return name

    def entry(self, key: str) -> Entry:
        (type,), start = self.unpack("I"), self.at
        if type == STRING:
            self.take(self.count(_MAX_TEXT, f"bytes for {key}"))
        else:
            element, count = self.unpack("IQ") if type == ARRAY else (type, 1)
            if element == STRING:
                self._skip_strings(count)
            elif element in NUMBERS:
                self.take(count * struct.calcsize(f"<{NUMBERS[element]}"))
            else:
                raise _damaged(self.path, f"its {key} holds values of type {element}")
        return Entry(type, self.content[start : self.at])

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        if self._strings > _MAX_STRINGS:
            raise _damaged(
                self.path, f"it claims {self._strings:,} strings, and the limit is {_MAX_STRINGS:,}"
            )
        content, at, length_at = self.content, self.at, _LENGTH.unpack_from
        try:
            for _ in range(count):
                at += 8 + length_at(content, at)[0]
        except (struct.error, OverflowError):
            at = len(content) + 1
        self.take(at - self.at)
        evict_pages([content])


class _Place(NamedTuple):
    type: int
    shape: Shape
    offset: int


def parse(data: Array, path: Path) -> GgufFile:
    """Checks the whole header, and reads no tensor."""
    cursor = _Cursor(data, path)
    if cursor.take(4) != MAGIC:
        raise _damaged(path, "it does not start with GGUF")
    if (version := cursor.unpack("I")[0]) not in (2, 3):
        kind = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
        raise UnsupportedError(
            f"{path} {kind}, and only little-endian files of versions 2 and 3 can be read. Convert the model again."
        )
    tensor_count, entry_count = cursor.count(_MAX_ENTRIES, "tensors"), cursor.count(_MAX_ENTRIES, "keys")
    entries, places = dict[str, Entry](), dict[str, _Place]()
    for _ in range(entry_count):
        key = cursor.name(entries)
        entries[key] = cursor.entry(key)
    for _ in range(tensor_count):
        name = cursor.name(places)
        if not 1 <= (rank := cursor.unpack("I")[0]) <= 4:
            raise _damaged(path, f"its tensor {name} has {rank:,} dimensions")
        *sizes, type, offset = cursor.unpack(f"{rank}QIQ")
        places[name] = _Place(type, tuple(reversed(sizes)), offset)
    metadata = Values(entries)
    alignment = GgufFile(path, metadata, {}).integer("general.alignment", ALIGNMENT)
    if alignment.bit_count() != 1 or not 0 < alignment <= _MAX_ALIGNMENT:
        raise _damaged(path, f"its general.alignment is {alignment}")
    tensors = _tensors(data[round_up(cursor.at, alignment) :], places, alignment, path)
    evict_pages([data])
    return GgufFile(path, metadata, tensors, alignment)


def _tensors(data: Array, places: Mapping[str, _Place], alignment: int, path: Path) -> dict[str, Tensor]:
    tensors, spans = {}, []
    for name, (type, shape, offset) in places.items():
        if (storage := TENSOR_TYPES.get(type, f"type {type}")) not in _READABLE:
            raise UnsupportedError(
                f"{path} stores {name} as {storage}, which cannot be read. Use another quantization of the "
                f"model, such as Q4_K_M; the types that can be read are {', '.join(_READABLE)}."
            )
        if not 0 < prod(shape) <= MAX_ELEMENTS or shape[-1] % STORAGE_TYPES[storage].block_size:
            raise _damaged(path, f"its {storage} tensor {name} has the shape {list(shape)}")
        rows, row_bytes = prod(shape[:-1]), STORAGE_TYPES[storage].row_bytes(shape[-1])
        if offset % alignment:
            raise _damaged(path, f"its tensor {name} is not aligned")
        if (end := offset + rows * row_bytes) > len(data):
            raise _damaged(path, f"it is cut short, {end - len(data):,} bytes before the end of {name}")
        tensors[name] = Tensor(storage, shape, data[offset:end].reshape(rows, row_bytes))
        spans.append((offset, end, name))
    # Tensors that shared their bytes would let a small file stand for a huge model.
    for (_, end, first), (start, _, second) in pairwise(sorted(spans)):
        if start < end:
            raise _damaged(path, f"its tensors {first} and {second} overlap")
    return tensors
