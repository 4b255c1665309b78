"""Writes the container, a piece of a tensor at a time."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from onert_train.files.atomic import replacing
from onert_train.formats.gguf.file import ALIGNMENT, FLOAT, MAGIC, STRING, TENSOR_TYPES, Entry
from onert_train.ir import Array, Shape
from onert_train.ir.types import round_up

_VERSION = 3
_TYPE_CODES = {name: code for code, name in TENSOR_TYPES.items()}


def _string(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def entry_of(value: str | bytes | float) -> Entry:
    if isinstance(value, str | bytes):
        return Entry(STRING, memoryview(_string(value.encode() if isinstance(value, str) else value)))
    return Entry(FLOAT, memoryview(struct.pack("<f", value)))


def write(
    path: Path,
    entries: Mapping[str, Entry],
    shapes: Mapping[str, Shape],
    content: Callable[[str], tuple[str, Iterable[Array]]],
    alignment: int = ALIGNMENT,
) -> None:
    """Writes a file. `content` gives a tensor's storage type and the pieces of its bytes, when its turn comes."""

    def record(name: str, storage: str = "F32", offset: int = 0) -> bytes:
        sizes = shapes[name][::-1]
        fields = struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, _TYPE_CODES[storage], offset)
        return _string(name.encode()) + fields

    with replacing(path) as file:
        file.write(MAGIC + struct.pack("<IQQ", _VERSION, len(shapes), len(entries)))
        for key, entry in entries.items():
            file.writelines([_string(key.encode()), struct.pack("<I", entry.type), entry.content])
        # The table's size does not depend on the types and offsets, so it is filled in last.
        table, records = file.tell(), []
        start = round_up(table + sum(len(record(name)) for name in shapes), alignment)
        file.write(bytes(start - table))
        for name in shapes:
            storage, pieces = content(name)
            records.append(record(name, storage, file.tell() - start))
            file.writelines(np.ascontiguousarray(piece).data for piece in pieces)
            file.write(bytes(-file.tell() % alignment))
        file.seek(table)
        file.writelines(records)
