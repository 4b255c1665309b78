"""Writes an edited file afresh, so that nothing that it no longer uses is left in it."""

from __future__ import annotations

from collections.abc import Mapping, Set

from onert_train.formats.tflite.operators import OPERATORS
from onert_train.formats.tflite.parsing.file import File, is_extended
from onert_train.formats.tflite.parsing.schema import BUFFER
from onert_train.formats.wire.flatbuffer import SCALARS, Table, TableLayout
from onert_train.formats.wire.records import (
    ALIGNMENT,
    Behind,
    Record,
    UnknownFieldError,
    serialize,
    unpacked,
)
from onert_train.ir.errors import UnsupportedError

# For each tag of `builtin_options`: how many of its table's first slots hold scalars.
SCALAR_SLOTS = (
    "0771163251221454103111020001210360010200100000000510000101420100"
    "200006460021010110000002000022100000032100830000002010000000000"
)
_DECLARED = {(each.options.union, each.options.tag): each.options for each in OPERATORS.values()}


def compacted(
    file: File, model: Record, identifier: bytes, used: Set[int], contents: Mapping[range, memoryview]
) -> list[bytes | memoryview]:
    """Returns the tables and then the `used` buffers, which are not copied. Raises `UnknownFieldError`.

    `contents` replace spans of the old file. Buffers keep their numbers, and those that shared bytes still do.
    """
    old = model["buffers"]
    model = unpacked(Record(model.layout, model.base, **{**model, "buffers": None}), _union)
    if any(x["large_custom_options_offset"] for graph in model["subgraphs"] for x in graph["operators"]):
        raise UnknownFieldError("Operator")
    model["buffers"] = buffers = [Record(BUFFER) for _ in old]
    outside = {at for at in used if is_extended(old[at]["offset"])}
    chunks, end = list[bytes | memoryview](), 0
    places: dict[tuple[range | int, bool], int] = {}
    for at in [*sorted(used - outside), *sorted(outside)]:
        key: range | int = at
        if isinstance(old[at], Record):
            content = old[at]["data"]
        elif old[at].has_unknown_fields:
            raise UnknownFieldError("Buffer")
        else:
            key = span = file.spans[at]
            content = contents.get(span, file.data[span.start : span.stop].data)
        if not len(content):
            continue
        if (key, at in outside) not in places:
            file.model.document.spend(len(content) if isinstance(key, range) else 0)
            length = b"" if at in outside else SCALARS["I"].pack(len(content) % 2**32)
            chunks += bytes(-(end + len(length)) % ALIGNMENT) + length, content
            places[key, at in outside] = end + len(chunks[-2])
            end += len(chunks[-2]) + len(content)
        place = places[key, at in outside]
        if at in outside:
            buffers[at].update(offset=place + ALIGNMENT, size=len(content))
        elif end >= 2**31:
            raise UnsupportedError("over 2 GB of weights do not fit in a FlatBuffer. Write fewer.")
        else:
            buffers[at]["data"] = Behind(place - 4)
    tables = serialize(model, identifier)
    if (
        outside
    ):  # Their offsets count from the start of the file, and their size does not depend on their value.
        for buffer in filter(lambda each: "offset" in each, buffers):
            buffer["offset"] += len(tables) - ALIGNMENT
        tables = serialize(model, identifier)
    return [tables, *chunks, bytes(ALIGNMENT)]  # XNNPACK may read a little beyond a tensor.


def _union(table: Table, name: str) -> Table:
    if not name.startswith("builtin_options"):
        raise UnknownFieldError(table.layout.name)
    tag = table[f"{name}_type"]
    count = int(SCALAR_SLOTS[tag : tag + 1] or 0) if name == "builtin_options" else 0
    scalars = table.union(name, TableLayout("Options", **dict.fromkeys(map(str, range(count)), "B")))
    if scalars.has_unknown_fields:
        return table.union(name, _DECLARED.get((name, tag), scalars.layout))
    return scalars.as_numbers()
