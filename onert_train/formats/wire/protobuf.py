"""Reads protocol buffer messages where they lie in a mapped file, and splices changes into them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from onert_train.files.pages import Reading
from onert_train.ir import Array, DType
from onert_train.ir.errors import FileError

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_WIDTHS = {FIXED64: 8, FIXED32: 4}
_LONGEST_VARINT = 10

# The bytes of a message, in pieces, so that large ones are never copied.
Chunks: TypeAlias = list[bytes | memoryview]


class Field(NamedTuple):
    """One occurrence of a field, by its places in the file."""

    number: int
    wire_type: int
    tag: int
    start: int  # Of the payload.
    stop: int


class Message:
    """Only its own fields are located. A child is parsed when it is asked for."""

    __slots__ = ("_by_number", "data", "fields", "parent", "place", "reading")

    def __init__(self, data: memoryview, place: Field | None = None, parent: Message | None = None) -> None:
        self.data, self.parent = data, parent
        self.place = place or Field(0, BYTES, 0, 0, len(data))
        self.reading: Reading = parent.reading if parent else Reading(data)
        self.fields: list[Field] = []
        self._by_number: dict[int, list[Field]] = {}
        position, stop = self.place.start, self.place.stop
        while position < stop:
            self.reading.at(position)
            field = _field(data, position, stop)
            self.fields.append(field)
            self._by_number.setdefault(field.number, []).append(field)
            position = field.stop

    def has(self, number: int) -> bool:
        return number in self._by_number

    def _all(self, number: int, *wire_types: int) -> list[Field]:
        fields = self._by_number.get(number, [])
        for field in fields:
            self.reading.at(field.start)
            if field.wire_type not in wire_types:
                raise FileError(f"the field at byte {field.tag} is of the wrong kind")
        return fields

    def children(self, number: int) -> list[Message]:
        return [Message(self.data, field, self) for field in self._all(number, BYTES)]

    def child(self, number: int) -> Message:
        """Parses a message field. An absent one is empty."""
        fields = self._all(number, BYTES) or [Field(number, BYTES, 0, 0, 0)]
        if len(fields) > 1:
            raise FileError(f"the field at byte {fields[1].tag} is given twice")
        return Message(self.data, fields[0], self)

    def blob(self, number: int) -> memoryview:
        fields = self._all(number, BYTES)
        return self.data[fields[-1].start : fields[-1].stop] if fields else self.data[:0]

    def text(self, number: int) -> str:
        return _text(self.blob(number))

    def texts(self, number: int) -> list[str]:
        return [_text(self.data[field.start : field.stop]) for field in self._all(number, BYTES)]

    def integer(self, number: int, default: int = 0) -> int:
        fields = self._all(number, VARINT)
        return _signed(_varint(self.data, fields[-1].start, fields[-1].stop)[0]) if fields else default

    def integers(self, number: int) -> list[int]:
        """Reads a short repeated field, packed or not."""
        payload, position, values = self._payload(number, VARINT), 0, []
        while position < len(payload):
            value, position = _varint(payload, position, len(payload))
            values.append(_signed(value))
        return values

    def integer_array(self, number: int) -> Array:
        """Reads a long repeated field, as uint64."""
        payload = np.frombuffer(self._payload(number, VARINT), np.uint8)
        stops = np.flatnonzero(payload < 0x80) + 1
        lengths = np.diff(stops, prepend=0)
        if lengths.sum() != len(payload) or lengths.max(initial=0) > _LONGEST_VARINT:
            raise FileError(f"the message at byte {self.place.start} holds a broken number")
        values = np.zeros(len(stops), np.uint64)
        for digit in range(lengths.max(initial=0)):
            longer = lengths > digit
            bits = payload[(stops - lengths)[longer] + digit] & 0x7F
            values[longer] |= bits.astype(np.uint64) << np.uint64(7 * digit)
        return values

    def reals(self, number: int, dtype: DType) -> Array:
        """Reads a repeated float or double field. A packed one is not copied."""
        payload = self._payload(number, FIXED32 if dtype.itemsize == 4 else FIXED64)
        if len(payload) % dtype.itemsize:
            raise FileError(f"the message at byte {self.place.start} holds a broken number")
        return np.frombuffer(payload, dtype)

    def _payload(self, number: int, wire_type: int) -> memoryview:
        parts = [self.data[field.start : field.stop] for field in self._all(number, wire_type, BYTES)]
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def _field(data: memoryview, tag: int, stop: int) -> Field:
    key, start = _varint(data, tag, stop)
    number, wire_type = key >> 3, key & 7
    if not number or wire_type not in (VARINT, BYTES, *_WIDTHS):
        raise FileError(f"byte {tag} does not start a field")
    if wire_type == VARINT:
        return Field(number, wire_type, tag, start, _varint(data, start, stop)[1])
    length, start = _varint(data, start, stop) if wire_type == BYTES else (_WIDTHS[wire_type], start)
    if start + length > stop:
        raise FileError(f"the field at byte {tag} lacks its last {start + length - stop:,} bytes")
    return Field(number, wire_type, tag, start, start + length)


def _varint(data: memoryview, start: int, stop: int) -> tuple[int, int]:
    """Returns the number, and where it ends."""
    if start < stop and data[start] < 0x80:
        return data[start], start + 1
    value = 0
    for position in range(start, min(stop, start + _LONGEST_VARINT)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value & (2**64 - 1), position + 1
    raise FileError("a number in it has no end")


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _text(content: memoryview) -> str:
    return str(content, "utf-8", "backslashreplace")


def _encoded(value: int) -> bytes:
    digits = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def integer_field(number: int, value: int) -> bytes:
    return _encoded(number << 3) + _encoded(value)


def bytes_field(number: int, payload: Chunks) -> Chunks:
    return [_encoded(number << 3 | BYTES) + _encoded(sum(map(len, payload))), *payload]


def repeated(number: int, payloads: Iterable[Chunks]) -> Chunks:
    return [chunk for payload in payloads for chunk in bytes_field(number, payload)]


def text_fields(number: int, *texts: str) -> Chunks:
    return repeated(number, [[text.encode()] for text in texts])


def edited(message: Message, changes: Mapping[int, Chunks]) -> Chunks:
    """Returns the message's content, with these whole fields in place of all that have their numbers."""
    pending, chunks = dict(changes), Chunks()
    for field in message.fields:
        if field.number in changes:
            chunks += pending.pop(field.number, [])
        else:
            chunks.append(message.data[field.tag : field.stop])
    return [*chunks, *(chunk for rest in pending.values() for chunk in rest)]


def spliced(root: Message, replacements: Iterable[tuple[Message, Chunks]]) -> Chunks:
    """Returns the file, with whole fields in place of those that hold these messages. All other bytes are kept."""
    fields: dict[Field, Chunks] = {}
    ancestors: dict[Field, Message] = {}
    for message, chunks in replacements:
        fields[message.place] = chunks
        while message.parent is not None:
            message = message.parent
            ancestors[message.place] = message
    return _content(root, fields, ancestors)


def _content(message: Message, fields: dict[Field, Chunks], ancestors: dict[Field, Message]) -> Chunks:
    chunks = Chunks()
    for field in message.fields:
        if field in fields:
            chunks += fields[field]
        elif field in ancestors:
            chunks += bytes_field(field.number, _content(ancestors[field], fields, ancestors))
        else:
            chunks.append(message.data[field.tag : field.stop])
    return chunks
