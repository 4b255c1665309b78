"""Writes FlatBuffer tables, from nothing or as a copy-on-write edit of an existing file.

Offsets in a FlatBuffer point only forwards. An edit is therefore a prefix to the old bytes: the changed
tables and their ancestors up to a new root, pointing into the old file for all that stays.
"""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np

from onert_train.formats.tflite.flatbuffer import Kind, Layout, Table
from onert_train.ir.errors import UnsupportedError

ALIGNMENT = 16  # Of buffers. A prefix is a multiple of it, so the old ones stay aligned.

_PREPEND = {
    "?": "PrependBoolSlot",
    "b": "PrependInt8Slot",
    "B": "PrependUint8Slot",
    "i": "PrependInt32Slot",
    "I": "PrependUint32Slot",
    "q": "PrependInt64Slot",
    "Q": "PrependUint64Slot",
    "f": "PrependFloat32Slot",
}


class Record:
    """A table to write. Wherever a table belongs, a field may hold a Record or a Table of the old file."""

    def __init__(self, layout: Layout, base: Table | None = None, /, **fields: Any) -> None:
        """Fields that are not given come from `base`, by name. One that is None is left out."""
        self.layout = layout
        self.base = base
        self.fields = fields

    def __getitem__(self, name: str) -> Any:
        return self.fields[name] if name in self.fields or self.base is None else self.base[name]


def edited(table: Table, layout: Layout, /, **changes: Any) -> Table | Record:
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
        # Nothing says whether such a field is a number, to be copied, or an offset, to be adjusted.
        raise UnsupportedError(
            f"this export must rebuild a {base.layout.name} table that has fields from a newer schema. "
            "Update onert-train."
        )
    for name, field in record.layout.fields.items():
        if name in record.fields:
            if (value := record.fields[name]) is not None:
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
    if isinstance(kind, Layout) or kind == "opaque":
        return _table(builder, value)
    if isinstance(kind, list):
        tables = [_table(builder, item) for item in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())
    if kind == "string":
        return int(builder.CreateString(value, errors="replace"))
    if kind == "bytes":
        builder.Prep(ALIGNMENT, len(value))
        return int(builder.CreateByteVector(value))
    return int(builder.CreateNumpyVector(np.array(value, kind[1])))
