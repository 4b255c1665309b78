"""Writes a file again with new weights, keeping everything else."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import count
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np

from onert_train.files.atomic import replacing
from onert_train.files.pages import in_pieces
from onert_train.formats.exporting.weights import Stored, checked_weights, requantized
from onert_train.formats.importing.tracing import blaming
from onert_train.formats.tflite.metadata.archive import ARCHIVE, archive_start, placed
from onert_train.formats.tflite.operators import OPERATORS
from onert_train.formats.tflite.operators.layers import FULLY_CONNECTED
from onert_train.formats.tflite.parsing.file import File, is_extended, item
from onert_train.formats.tflite.parsing.quantization import (
    affine_record,
    biased_layers,
    parsed,
    quantization_record,
)
from onert_train.formats.tflite.parsing.schema import (
    BLOCKWISE,
    BLOCKWISE_TAG,
    BUFFER,
    CIRCLE,
    DIMENSION,
    INDEX_VECTORS,
    METADATA,
    OPERATOR_CODE,
    SHARED_TYPES,
    TYPE_CODES,
    Dialect,
    builtin_code,
    code_fields,
    dialect_for,
)
from onert_train.formats.tflite.signatures import twins
from onert_train.formats.wire.flatbuffer import (
    ALIGNMENT,
    SCALARS,
    Behind,
    Record,
    Table,
    TableLayout,
    UnknownFieldError,
    edited,
    serialize,
    unpacked,
)
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.quantization import Quantization

# The last value of each enumeration that means the same in both dialects.
_CUSTOM_QUANTIZATION = 1
_SHUFFLED_INT8 = 1
# For each tag of `builtin_options`: how many of its table's first slots hold scalars.
SCALAR_SLOTS = (
    "0771163251221454103111020001210360010200100000000510000101420100"
    "200006460021010110000002000022100000032100830000002010000000000"
)


def export(
    data: Array, source: Path, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes]
) -> None:
    dialect = dialect_for(path)
    with blaming(source):
        edit = TfliteEdit(parsed(data))
        if dialect is not edit.file.dialect:
            _require_convertible(edit.file, dialect)
        types = {name: edit.file.tensors[at][index].type for name, (at, index) in edit.file.constants.items()}
        same = twins(edit.file)
        weights = {twin: weights[name] for name in weights for twin in same.get(name, ())} | dict(weights)
        # A 4-bit weight is known as a matrix, whatever its tensor's shape.
        weights |= {x: np.reshape(weights[x], types[x].shape) for x in edit.int4 if x in weights}
        checked = checked_weights(weights, types)
        pending = checked | edit.requantize({**weights, **checked})
        widened = len(edit.int4.keys() & pending.keys())
        while pending:
            name = next(iter(pending))
            array = pending.pop(name)
            # Twins go on sharing a buffer, or the next export would no longer know them.
            equal = [x for x in same.get(name, ()) if x in pending and np.array_equal(pending[x], array)]
            edit.replace_constant(name, array, equal)
            for twin in equal:
                del pending[twin]
        edit.replace_metadata(metadata)
        chunks, patches = edit.finish(dialect)
    with replacing(path) as file:
        file.writelines(in_pieces(chunks))
        for position, content in patches:
            file.seek(position)
            file.writelines(in_pieces([content]))
    if widened:
        warn(
            f"the export has 8 bits in {widened} adapted 4-bit weight(s), since 4 would round the adapter away",
            stacklevel=2,
        )


class TfliteEdit:
    """Changes to a file: new contents for its buffers, and new tables."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.model_fields: dict[str, Any] = {}
        self.subgraph_fields: dict[int, dict[str, Any]] = {}
        self._contents: dict[range, memoryview] = {}
        self._buffers: list[Table | Record] = [*file.buffers]
        self._end = max([archive_start(file.data), *(span.stop for span in file.spans)])
        self._archive = file.data[self._end :].tobytes()
        self.int4 = {x.name: x for tensors in file.tensors for x in tensors if x.is_int4}
        self._tensor_fields: dict[tuple[int, int], dict[str, Any]] = {}
        self._uses = Counter(_buffers_in(file.model))
        used = [span for at in self._uses.elements() if (span := item(file.spans, at, "buffer"))]
        self._region = _regions(used)
        self._users = Counter(self._region[span] for span in used)

    def replace_constant(self, name: str, array: Array, sharers: Sequence[str] = ()) -> None:
        subgraph, index = self.file.constants[name]
        tensor = self.file.tensors[subgraph][index]
        span, region = tensor.span, self._region[tensor.span]
        if tensor.is_sparse:
            array = array.reshape(-1)[self.file.positions(tensor)]
        if self._users[region] == 1 + len(sharers) and array.nbytes == len(span):
            self._contents[span] = array.reshape(-1).view(np.uint8).data
            return
        self._users[region] -= 1 + len(sharers)
        buffer = self.add_buffer(array.tobytes())
        for each in (name, *sharers):
            self.change_tensor(*self.file.constants[each], buffer=buffer)

    def add_buffer(self, content: bytes) -> int:
        """Takes a number that is free, so that a file that is tuned again and again does not grow."""
        at = next(at for at in count(1) if not self._uses[at])  # Buffer 0 stands for no data.
        self._uses[at] += 1
        self._buffers += [Record(BUFFER) for _ in range(at + 1 - len(self._buffers))]
        self._buffers[at] = Record(BUFFER, data=content)
        return at

    def replace_metadata(self, entries: Mapping[str, bytes]) -> None:
        """Replaces entries, and removes those that are given as empty."""
        entries, old = dict(entries), self.file.model["metadata"]
        self._archive = entries.pop(ARCHIVE, self._archive)
        new = [entry for entry in old if entry["name"] not in entries]
        self._uses.subtract(entry["buffer"] for entry in old if entry["name"] in entries)
        new += [Record(METADATA, name=name, buffer=self.add_buffer(x)) for name, x in entries.items() if x]
        if new != old:
            self.model_fields["metadata"] = new

    def requantize(self, changes: Mapping[str, Array]) -> dict[str, Array]:
        """Rewrites the parameters that `changes` affect, and returns the integers to store."""
        file, stored, layers = self.file, {}, list(biased_layers(self.file))
        kernels = {layer.kernel for layer in layers}
        for subgraph, tensors in enumerate(file.tensors):
            for index, tensor in enumerate(tensors):
                if tensor.is_int4 and tensor.name not in changes and tensor.name not in kernels:
                    continue
                if tensor.is_int4 and not tensor.quantization and tensor.name in changes:
                    stored[tensor.name] = _by_rows(changes[tensor.name])
                elif tensor.quantization and tensor.span:
                    stored[tensor.name] = Stored(tensor.quantization, file.array(tensor))
                elif tensor.quantization:
                    self._change_quantization(subgraph, index, tensor.quantization.updated(changes))
        new = requantized(stored, layers, changes) if stored else {}
        for name, (quantization, _) in new.items():
            if name in self.int4:
                self._widen(name, quantization)
            else:
                self._change_quantization(*file.constants[name], quantization)
        return {name: np.asarray(each.data, order="C") for name, each in new.items()}

    def _widen(self, name: str, new: Quantization) -> None:
        """Declares a changed 4-bit weight as int8, which does not round the change away."""
        if new.is_fixed:
            raise UnsupportedError(
                f"the 4-bit weight {name!r} cannot be changed, since its operator fixes its scale. "
                "Leave it out of the adapter's `layers`"
            )
        self.change_tensor(
            *self.file.constants[name], type=TYPE_CODES[new.dtype], quantization=affine_record(new)
        )

    def _change_quantization(self, subgraph: int, index: int, new: Quantization) -> None:
        tensor = self.file.tensors[subgraph][index]
        if tensor.quantization and not new.has_parameters_of(tensor.quantization):
            self.change_tensor(subgraph, index, quantization=quantization_record(tensor.table, new))

    def change_tensor(self, subgraph: int, index: int, **fields: Any) -> None:
        self._tensor_fields.setdefault((subgraph, index), {}).update(fields)

    def finish(
        self, dialect: Dialect
    ) -> tuple[list[bytes | memoryview], list[tuple[int, bytes | memoryview]]]:
        """Returns the file's bytes in pieces, and patches over them."""
        file, changes = self.file, self._changes(dialect)
        chunks: list[bytes | memoryview] = [file.data[: self._end].data]
        patches: list[tuple[int, bytes | memoryview]] = [(x.start, new) for x, new in self._contents.items()]
        if changes:
            model = Record(dialect.model, file.model, **changes)
            used = set(_buffers_in(model))
            try:
                chunks, patches = _compacted(file, model, dialect.identifier, used, self._contents), []
            except UnknownFieldError:
                # What cannot be moved stays where it is, behind the new tables, and what is unused is blanked.
                chunks.insert(0, prefix := serialize(model, dialect.identifier))
                patches += [*self._blanks(used), *_shifted_offsets(file, len(prefix))]
                patches = [(len(prefix) + position, content) for position, content in patches]
        return [*chunks, placed(self._archive, sum(map(len, chunks)))], patches

    def _blanks(self, used: set[int]) -> Iterator[tuple[int, bytes]]:
        spans = [self.file.spans[at] for at in used if isinstance(self._buffers[at], Table)]
        kept = {self._region[span] for span in spans if span}
        return ((span.start, bytes(len(span))) for span, at in self._region.items() if at not in kept)

    def _changes(self, dialect: Dialect) -> dict[str, Any]:
        file, changes = self.file, dict(self.model_fields)
        subgraphs = []
        for at, subgraph in enumerate(file.subgraphs):
            old = [tensor.table for tensor in file.tensors[at]]
            new = [
                edited(table, dialect.tensor, **self._tensor_fields.get((at, index), {}))
                for index, table in enumerate(old)
            ]
            fields = ({} if new == old else {"tensors": new}) | self.subgraph_fields.get(at, {})
            subgraphs.append(edited(subgraph, dialect.subgraph, **fields))
        if subgraphs != file.subgraphs:
            changes["subgraphs"] = subgraphs
        if self._buffers != file.buffers:
            changes["buffers"] = self._buffers
        if dialect is not file.dialect:
            changes.update(version=dialect.version, operator_codes=_converted_codes(file))
        return changes


def _by_rows(real: Array) -> Stored:
    """Quantizes a weight to int8, with a scale for each row."""
    ones = np.ones((len(real), *[1] * (real.ndim - 1)), FLOAT32)
    others = tuple(range(1, real.ndim))
    scheme = Quantization(np.dtype(np.int8), ones, np.zeros_like(ones), narrow_range=True)
    with np.errstate(all="ignore"):  # What is not finite is refused later.
        scheme = scheme.spanning(real.min(others, keepdims=True), real.max(others, keepdims=True))
        return Stored(scheme, scheme.stored(real))


def _buffers_in(model: Table | Record) -> list[int]:
    """Lists each buffer's number, once for each tensor or metadata entry that uses it."""
    users = [*model["metadata"], *(tensor for graph in model["subgraphs"] for tensor in graph["tensors"])]
    return [at for at in (*model["metadata_buffer"], *(each["buffer"] for each in users)) if at]


def _regions(spans: list[range]) -> dict[range, int]:
    """Numbers spans so that those which overlap get one number: distinct buffers can share bytes too."""
    regions, start, end = {}, 0, 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.start >= end:
            start = span.start
        end = max(end, span.stop)
        regions[span] = start
    return regions


def _shifted_offsets(file: File, shift: int) -> Iterator[tuple[int, bytes]]:
    """Patches for the fields that count from the start of the file."""
    fields = [(buffer, "offset") for buffer in file.buffers]
    for subgraph in file.subgraphs:
        fields += [(operator, "large_custom_options_offset") for operator in subgraph["operators"]]
    for table, name in fields:
        position = table.locate(name)
        if position is not None and is_extended(table[name]):
            table.document.span(table[name], 0, name)
            yield position, SCALARS["Q"].pack(table[name] + shift)


def _require_convertible(file: File, target: Dialect) -> None:
    if unsupported_reasons := list(dict.fromkeys(_unsupported_reasons(file, target))):
        raise UnsupportedError(
            f"a {target.suffix} file cannot hold {', '.join(unsupported_reasons)}. Export to {file.dialect.suffix}."
        )


def _converted_codes(file: File) -> list[Table | Record]:
    """Returns the operator codes with both of their fields filled, since LiteRT and onert read different ones."""
    codes: list[Table | Record] = []
    for code in file.model["operator_codes"]:
        fields = code_fields(builtin_code(code))
        is_filled = all(code[name] == value for name, value in fields.items())
        codes.append(code if is_filled else Record(OPERATOR_CODE, code, **fields))
    return codes


def _unsupported_reasons(file: File, target: Dialect) -> Iterator[str]:
    source = file.dialect
    for code in map(builtin_code, file.model["operator_codes"]):
        if code not in target.operators:
            yield f"the operator {source.operators.get(code, code)}"
    for subgraph, tensors in zip(file.subgraphs, file.tensors, strict=True):
        if source is CIRCLE and subgraph["data_format"]:
            yield "channels-first data"
        for table in (tensor.table for tensor in tensors):
            if table["type"] not in SHARED_TYPES:
                yield f"the source's {source.types.get(table['type'], 'unknown')} tensors"
            if table["compression_type" if source is CIRCLE else "external_buffer"]:
                yield "compressed tensors" if source is CIRCLE else "external buffers"
            quantization = table["quantization"]
            if quantization is not None and quantization["details_type"] > _CUSTOM_QUANTIZATION:
                yield "the source's blockwise, multi-axis or MX quantization"
        for options in map(FULLY_CONNECTED.of, subgraph["operators"]):
            if options["weights_format"] > _SHUFFLED_INT8:
                yield "the shuffled float weights of a FULLY_CONNECTED"
            if options["quant_spec"] is not None:
                yield "the quant_spec of a FULLY_CONNECTED"


def _compacted(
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
    # These offsets count from the start of the file, and their size does not depend on their value.
    if outside:
        for buffer in filter(lambda each: "offset" in each, buffers):
            buffer["offset"] += len(tables) - ALIGNMENT
        tables = serialize(model, identifier)
    return [tables, *chunks, bytes(ALIGNMENT)]  # XNNPACK may read a little beyond a tensor.


def _union(table: Table, name: str) -> Table:
    if name == "details" and table["details_type"] == BLOCKWISE_TAG:
        return table.union(name, BLOCKWISE)
    if table.layout is DIMENSION and (vector := INDEX_VECTORS.get(table[f"{name}_type"])):
        return table.union(name, vector)
    if not name.startswith("builtin_options"):
        raise UnknownFieldError(table.layout.name)
    tag = table[f"{name}_type"]
    count = int(SCALAR_SLOTS[tag : tag + 1] or 0) if name == "builtin_options" else 0
    scalars = table.union(name, TableLayout("Options", **dict.fromkeys(map(str, range(count)), "B")))
    if scalars.has_unknown_fields:
        declared = {(each.options.union, each.options.tag): each.options for each in OPERATORS.values()}
        return table.union(name, declared.get((name, tag), scalars.layout))
    return scalars.as_numbers()
