"""Reads the integers, strings, vectors and maps of a FlexBuffer, in which custom operators keep their options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onert_train.ir.errors import FileError

_INT, _UINT, _KEY, _STRING, _MAP, _VECTOR, _INT_VECTOR, _KEY_VECTOR = 1, 2, 4, 5, 9, 10, 11, 14
# Options are small. These keep a damaged buffer from taking long.
_DEEPEST, _LONGEST = 2, 64


def read_flexbuffer(data: bytes) -> Any:
    """Returns the root. Strings and keys are bytes, and a value of any other type is None."""
    reader = _Reader(data)
    packed_type, width = (reader.number(len(data) - back, 1) for back in (2, 1))
    return reader.value(len(data) - 2 - width, width, packed_type, 0)


@dataclass(frozen=True)
class _Reader:
    data: bytes

    def number(self, at: int, width: int, signed: bool = False) -> int:
        if not 0 <= at <= len(self.data) - width:
            raise FileError("its options are no FlexBuffer")
        return int.from_bytes(self.data[at : at + width], "little", signed=signed)

    def value(self, at: int, parent_width: int, packed_type: int, depth: int) -> Any:
        kind, width = packed_type >> 2, 1 << (packed_type & 3)
        if kind in (_INT, _UINT):
            return self.number(at, parent_width, kind == _INT)
        if kind not in (_KEY, _STRING, _MAP, _VECTOR, _INT_VECTOR, _KEY_VECTOR):
            return None
        start = at - self.number(at, parent_width)
        if kind == _KEY:
            return self.data[start:].partition(b"\0")[0]
        count = self.number(start - width, width)
        if kind == _STRING:
            return self.data[start : start + count]
        if depth >= _DEEPEST or count > _LONGEST:
            raise FileError("its options are too many")
        element = {_INT_VECTOR: _INT << 2, _KEY_VECTOR: _KEY << 2}.get(kind)
        types = [element or self.number(start + count * width + each, 1) for each in range(count)]
        values = [self.value(start + each * width, width, x, depth + 1) for each, x in enumerate(types)]
        if kind != _MAP:
            return values
        keys_type = _KEY_VECTOR << 2 | (self.number(start - 2 * width, width).bit_length() - 1) & 3
        return dict(zip(self.value(start - 3 * width, width, keys_type, depth), values, strict=False))
