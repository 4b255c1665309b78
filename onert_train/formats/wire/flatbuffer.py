"""Reads FlatBuffer tables lazily, checking every offset and length, and writes them as copy-on-write edits.

Offsets in a FlatBuffer point only forwards, so what is written can refer to bytes that follow it: large buffers,
or a whole old file for all that stays.
"""

from __future__ import annotations

from collections.abc import Callable
from struct import Struct, unpack_from
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onert_train.files.pages import Reading
from onert_train.ir import Array
from onert_train.ir.errors import FileError, UnsupportedError

SCALARS = {code: Struct("<" + code) for code in "?bBHiIqQf"}

# A scalar's `struct` code ("i"), a vector of scalars ("[i]"), "string", "[string]", "bytes", "opaque"
# (any other offset, such as a union's value), a table's layout, or a list holding the layout of a vector's tables.
Kind: TypeAlias = "str | TableLayout | list[TableLayout]"
ALIGNMENT = 16  # Of buffers. A prefix is a multiple of it, so the old ones stay aligned.

_SLOT_NAMES = ("Bool", "Int8", "Uint8", "Uint16", "Int32", "Uint32", "Int64", "Uint64", "Float32")
_PREPEND = {code: f"Prepend{name}Slot" for code, name in zip(SCALARS, _SLOT_NAMES, strict=True)}


class Field(NamedTuple):
    slot: int
    kind: Kind
    default: float | None = 0

    @property
    def scalar(self) -> Struct | None:
        return SCALARS.get(self.kind) if isinstance(self.kind, str) else None


class TableLayout:
    """A table's fields in the order of their slots: each a kind, or a scalar's kind and its default."""

    def __init__(self, name: str, /, **fields: Kind | tuple[str, float | None]) -> None:
        self.name = name
        self.fields = {
            field: Field(slot, *spec) if isinstance(spec, tuple) else Field(slot, spec)
            for slot, (field, spec) in enumerate(fields.items())
        }


class Document:
    """One pass over a file."""

    def __init__(self, data: Array) -> None:
        self.memory = data.data
        # Any number of offsets may point at one long vector, which would make reading quadratic.
        self._allowance = 16 * len(data) + 2**20
        self._reading = Reading(self.memory)

    def root(self, layout: TableLayout) -> Table:
        return Table(self, layout, self.follow(0, layout.name))

    def span(self, start: int, size: int, what: str) -> range:
        if start < 0 or start + size > len(self.memory):
            raise self._outside(start + size, what)
        return range(start, start + size)

    def number(self, code: str, position: int, what: str) -> Any:
        scalar = SCALARS[code]
        if not 0 <= position <= len(self.memory) - scalar.size:
            raise self._outside(position, what)
        self._reading.at(position)
        return scalar.unpack_from(self.memory, position)[0]

    def follow(self, position: int, what: str) -> int:
        distance: int = self.number("I", position, what)
        if distance == 0:
            raise FileError(f"{what} points at itself")
        return self.span(position + distance, 4, what).start

    def vector(self, position: int, item_size: int, what: str) -> range:
        return self.span(position + 4, self.number("I", position, what) * item_size, what)

    def text(self, span: range) -> str:
        return str(self.memory[span.start : span.stop], "utf-8", "replace")

    def spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise FileError("its tables refer to far more data than it holds")

    def _outside(self, position: int, what: str) -> FileError:
        return FileError(f"{what} reaches byte {position:,}, outside the file's {len(self.memory):,}")


class Table:
    """Fields are read as `table["name"]`. An absent one is its default, empty, or None for a table.

    A "bytes" field gives the range of its bytes in the file, so that nothing large is copied.
    """

    __slots__ = ("_offsets", "_vectors", "document", "layout", "position")

    def __init__(self, document: Document, layout: TableLayout, position: int | None = None) -> None:
        """Opens a table. Without a position, every field is absent."""
        self.document = document
        self.layout = layout
        self.position = position or 0
        self._offsets: tuple[int, ...] = ()
        # An operator's options are read for each trace of it, which must not use up the document's allowance.
        self._vectors: dict[str, tuple[Any, ...]] = {}
        if position is not None:
            vtable = position - document.number("i", position, layout.name)
            size = document.number("H", vtable, layout.name)
            if size < 4 or size % 2:
                raise FileError(f"the {layout.name} at byte {position:,} has no valid list of fields")
            document.span(vtable, size, layout.name)
            document.spend(size)
            self._offsets = unpack_from(f"<{size // 2 - 2}H", document.memory, vtable + 4)

    def locate(self, name: str) -> int | None:
        """Returns where in the file the field is stored, if it is."""
        slot = self.layout.fields[name].slot
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self.position + offset if offset else None

    @property
    def has_unknown_fields(self) -> bool:
        return any(self._offsets[len(self.layout.fields) :])

    def verbatim(self, name: str) -> Any:
        """Reads a field so that it can be written again: "bytes", and a string that is no UTF-8, as bytes."""
        value, at = self[name], self.locate(name)
        if at and (isinstance(value, range) or (isinstance(value, str) and "\ufffd" in value)):
            span = self.document.vector(self.document.follow(at, name), 1, name)
            self.document.spend(len(span))
            return bytes(self.document.memory[span.start : span.stop])
        return value

    def as_numbers(self) -> Table:
        """Views a table of unknown scalars as unsigned ones, each as wide as its place allows."""
        document, name = self.document, self.layout.name
        vtable = self.position - document.number("i", self.position, name)
        stops = (*self._offsets, document.number("H", vtable + 2, name))
        fields = {}
        for slot, offset in enumerate(self._offsets):
            room = min((stop - offset for stop in stops if stop > offset), default=1)
            sizes = ((code, SCALARS[code].size) for code in "QIHB")
            code = next(code for code, size in sizes if size <= room and (self.position + offset) % size == 0)
            fields[str(slot)] = code, None  # With no default, so that a zero is written too.
        return Table(document, TableLayout(name, **fields), self.position)

    def union(self, name: str, layout: TableLayout) -> Table:
        return Table(self.document, layout, self[name])

    def __getitem__(self, name: str) -> Any:
        field, position, document = self.layout.fields[name], self.locate(name), self.document
        kind, what = field.kind, self.layout.name
        if isinstance(kind, str) and kind in SCALARS:
            return field.default if position is None else document.number(kind, position, what)
        target = None if position is None else document.follow(position, what)
        if isinstance(kind, TableLayout):
            return None if target is None else Table(document, kind, target)
        if kind == "opaque":
            return target
        has_offsets = isinstance(kind, list) or kind == "[string]"
        code = "I" if has_offsets else "B" if kind in ("string", "bytes") else str(kind[1])
        size = SCALARS[code].size
        span = range(0) if target is None else document.vector(target, size, what)
        if kind == "bytes":
            return span
        if name in self._vectors:
            return self._vectors[name]
        document.spend(len(span))
        if isinstance(kind, list):
            return [Table(document, kind[0], document.follow(item, what)) for item in span[::size]]
        if kind == "[string]":
            texts = [document.vector(document.follow(item, what), 1, what) for item in span[::size]]
            document.spend(sum(map(len, texts)))
            return list(map(document.text, texts))
        if kind == "string":
            return document.text(span)
        self._vectors[name] = unpack_from(f"<{len(span) // size}{code}", document.memory, span.start)
        return self._vectors[name]


class Record(dict[str, Any]):
    """A table to write. Wherever a table belongs, a field may hold a Record or a Table of the old file."""

    def __init__(self, layout: TableLayout, base: Table | None = None, /, **fields: Any) -> None:
        """Fields that are not given come from `base`, by name. One that is None is left out."""
        super().__init__(fields)
        self.layout = layout
        self.base = base

    def __missing__(self, name: str) -> Any:
        if self.base is not None:
            return self.base[name]
        field = self.layout.fields[name]
        return field.default if field.scalar else "" if field.kind == "string" else ()


class Behind(int):
    """Stands for a vector at this position in the bytes that follow the tables."""


class UnknownFieldError(UnsupportedError):
    """A table cannot be moved, since nothing says whether one of its fields is a number or an offset."""

    def __init__(self, table: str) -> None:
        super().__init__(
            f"this export must rebuild a {table} table that has fields from a newer schema. Update onert-train."
        )


def unpacked(table: Table | Record, union: Callable[[Table, str], Table]) -> Record:
    """Copies a table and all below it out of its file. `union` opens a table's opaque field."""
    base, fields = (table, {}) if isinstance(table, Table) else (table.base, table)
    copy = Record(table.layout, **fields)
    if base is not None and base.has_unknown_fields:
        raise UnknownFieldError(base.layout.name)
    for name, field in copy.layout.fields.items():
        if name not in copy and base is not None and name in base.layout.fields and base.locate(name):
            copy[name] = union(base, name) if field.kind == "opaque" else base.verbatim(name)
        if isinstance(value := copy.get(name), Table | Record):
            copy[name] = unpacked(value, union)
        elif value and isinstance(field.kind, list):
            copy[name] = [unpacked(each, union) for each in value]
    return copy


def edited(table: Table, layout: TableLayout, /, **changes: Any) -> Table | Record:
    """Returns `table` with `changes`, and with its fields where `layout` has them; itself, if it is so already."""
    moves = any(
        layout.fields.get(name) != field and table.locate(name) is not None
        for name, field in table.layout.fields.items()
    )
    return Record(layout, table, **changes) if changes or moves else table


def serialize(root: Record, identifier: bytes) -> bytes:
    """Returns a file that starts at `root`. If that refers to an old file, the old bytes must follow these."""
    import flatbuffers

    builder = flatbuffers.Builder(1024)
    try:
        builder.Prep(ALIGNMENT, 0)
        builder.Finish(_table(builder, root), identifier)
    except flatbuffers.builder.BuilderSizeError:
        raise UnsupportedError("over 2 GB of new weights do not fit in a FlatBuffer. Write fewer.") from None
    return bytes(builder.Output())


def _table(builder: Any, record: Table | Record) -> int:
    # The builder counts backwards from its end, so what lies behind that end is at a negative offset.
    if isinstance(record, Table):
        return -record.position
    base, values = record.base, {}
    if base is not None and base.has_unknown_fields:
        raise UnknownFieldError(base.layout.name)
    for name, field in record.layout.fields.items():
        if name in record:
            if (value := record[name]) is not None:
                values[name] = value if field.scalar else _child(builder, field.kind, value)
        elif base is not None and name in base.layout.fields and (at := base.locate(name)) is not None:
            values[name] = base[name] if field.scalar else -base.document.follow(at, name)
    builder.StartObject(len(record.layout.fields))
    for name, value in values.items():
        field = record.layout.fields[name]
        if field.scalar:
            getattr(builder, _PREPEND[str(field.kind)])(field.slot, value, field.default)
        else:
            builder.PrependUOffsetTRelativeSlot(field.slot, value, 0)
    return int(builder.EndObject())


def _child(builder: Any, kind: Kind, value: Any) -> int:
    if isinstance(kind, TableLayout) or kind == "opaque":
        return _table(builder, value)
    if isinstance(value, Behind):
        return -value
    if isinstance(kind, list) or kind == "[string]":
        tables = [_child(builder, kind[0] if isinstance(kind, list) else "string", item) for item in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())
    if kind == "string":
        return int(builder.CreateString(value, errors="replace"))
    if kind == "bytes":
        builder.Prep(ALIGNMENT, len(value))
        return int(builder.CreateByteVector(value))
    return int(builder.CreateNumpyVector(np.array(value, str(kind[1]))))
