"""Writes FlatBuffer tables, from nothing or as a copy-on-write edit of an existing file.

Offsets in a FlatBuffer point only forwards, so what is written can refer to bytes that follow it: large buffers,
or a whole old file for all that stays.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flatbuffers
import numpy as np

from onert_train.formats.wire.flatbuffer import Kind, Table, TableLayout
from onert_train.ir.errors import UnsupportedError

ALIGNMENT = 16  # Of buffers. A prefix is a multiple of it, so the old ones stay aligned.

_PREPEND = {
    "?": "PrependBoolSlot",
    "b": "PrependInt8Slot",
    "B": "PrependUint8Slot",
    "H": "PrependUint16Slot",
    "i": "PrependInt32Slot",
    "I": "PrependUint32Slot",
    "q": "PrependInt64Slot",
    "Q": "PrependUint64Slot",
    "f": "PrependFloat32Slot",
}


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
    base, copy = (
        (table, Record(table.layout))
        if isinstance(table, Table)
        else (table.base, Record(table.layout, **table))
    )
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
    """`table` with `changes`, and with its fields where `layout` has them. Itself, if it is so already."""
    moves = any(
        layout.fields.get(name) != field and table.locate(name) is not None
        for name, field in table.layout.fields.items()
    )
    return Record(layout, table, **changes) if changes or moves else table


def serialize(root: Record, identifier: bytes) -> bytes:
    """A file that starts at `root`. If that refers to an old file, the old bytes must follow these."""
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
