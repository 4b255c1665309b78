"""Changes to a file's tensors and nodes, spliced into its bytes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from onert_train.files.pages import evict_pages, in_pieces
from onert_train.formats.onnx.parsing.file import File, Initializer, Layer
from onert_train.formats.onnx.parsing.schema import (
    Entry,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfo,
)
from onert_train.formats.onnx.parsing.tensors import Tensor, raw_bytes, tensor_content, type_fields
from onert_train.formats.wire.protobuf import (
    Chunks,
    Field,
    Message,
    bytes_field,
    edited,
    spliced,
    text_fields,
)
from onert_train.ir import Array

_PAGE = 4096  # Runtimes map a tensor of a data file only if it starts on one.
_ALIGNMENT = 64


class OnnxEdit:
    """Changes to a file. What it keeps in data files moves to one new data file."""

    def __init__(self, file: File, data_path: Path) -> None:
        self.file, self.data_path = file, data_path
        self.data = Chunks()
        self._data_size = 0
        self._arrays: dict[Tensor, Array] = {}
        self._retyped: set[Tensor] = set()
        self._removed: set[Tensor] = set()
        self._declarations: dict[Field, list[tuple[str, Message]]] = {}  # Of each graph.
        self._aliases: dict[Initializer, Array] = {}
        self._fields: dict[Field, tuple[Message, Chunks]] = {}

    def replace_constant(self, name: str, array: Array) -> None:
        """Replaces a constant by an array of its type and shape."""
        constant = self.file.constants[name]
        if not constant.is_shared:
            self.replace_tensor(constant.tensor, array)
        elif _differs(array, constant.array):
            self._aliases[constant] = array

    def replace_tensor(self, tensor: Tensor, array: Array) -> None:
        """Replaces an initializer's tensor, or an attribute."""
        if _differs(array, tensor.array()):
            self._arrays[tensor] = array

    def retype(self, tensor: Tensor, array: Array) -> None:
        """Replaces a tensor by one of another type or shape."""
        self._arrays[tensor] = array
        self._retyped.add(tensor)
        self._undeclare(tensor)

    def remove(self, constant: Initializer) -> None:
        if constant.alias is None:
            self._removed.add(constant.tensor)
            self._put(constant.tensor.message, [])
            self._undeclare(constant.tensor)

    def _undeclare(self, tensor: Tensor) -> None:
        graph = tensor.message.parent
        if graph is not None and tensor.message.place.number == GraphProto.INITIALIZER:
            if graph.place not in self._declarations:
                listed = (*graph.children(GraphProto.INPUT), *graph.children(GraphProto.VALUE_INFO))
                self._declarations[graph.place] = [(each.text(ValueInfo.NAME), each) for each in listed]
            for name, each in self._declarations[graph.place]:
                if name == tensor.name:
                    self._put(each, [])

    def replace_inputs(
        self, node: Layer, arrays: Mapping[int, Array | None], fields: Mapping[int, Chunks] = {}
    ) -> None:
        """Gives a node new initializers, or nothing, as the inputs at these positions, and any other new fields."""
        main, names = self.file.main, [*node.inputs, *[""] * (max(arrays) + 1 - len(node.inputs))]
        for at, array in arrays.items():
            if array is None:
                names[at] = ""
                continue
            free = (f"{node.outputs[0]}_input{at}{'_' * more}" for more in count())
            names[at] = next(x for x in free if x not in main.read and x not in main.initializers)
            self._put(node.message, bytes_field(GraphProto.INITIALIZER, tensor_content(names[at], array)))
        while not names[-1]:
            names.pop()
        changes = {**fields, NodeProto.INPUT: text_fields(NodeProto.INPUT, *names)}
        self._put(node.message, bytes_field(GraphProto.NODE, edited(node.message, changes)))

    def finish(self, metadata: Mapping[str, bytes]) -> Chunks:
        """Returns the model's bytes, with these entries in place of its own. Fills `data`."""
        for key, entry in self.file.properties():
            if key in metadata:
                self._put(entry, [])
        for tensor in self.file.tensors:
            if (tensor in self._arrays or tensor.is_external) and tensor not in self._removed:
                fields = self._storage(tensor, self._arrays.get(tensor))
                if tensor in self._retyped:
                    fields |= type_fields(self._arrays[tensor])
                content = edited(tensor.message, fields)
                self._put(tensor.message, bytes_field(tensor.message.place.number, content))
        for constant in self.file.constants.values():
            differs = constant in self._aliases or constant.tensor in self._arrays
            if constant.alias and constant.is_shared and differs:
                self._separate(constant.alias.message, constant.tensor, self._aliases.get(constant))
        chunks = spliced(self.file.root, self._fields.values())
        for name, value in metadata.items():
            chunks += _entry(ModelProto.METADATA_PROPS, name, value) if value else []
        return chunks

    def _separate(self, identity: Message, source: Tensor, array: Array | None) -> None:
        """Makes an initializer of an Identity node, whose weight is no longer equal to its source."""
        name: Chunks = [identity.blob(NodeProto.OUTPUT)]
        changes = {TensorProto.NAME: bytes_field(TensorProto.NAME, name), **self._storage(source, array)}
        self._put(identity, bytes_field(GraphProto.INITIALIZER, edited(source.message, changes)))
        assert identity.parent is not None
        # Old files must list every initializer as an input.
        for listed in identity.parent.children(GraphProto.INPUT):
            if listed.text(ValueInfo.NAME) == source.name:
                if listed.place not in self._fields:
                    self._put(listed, bytes_field(GraphProto.INPUT, edited(listed, {})))
                renamed = edited(listed, {ValueInfo.NAME: bytes_field(ValueInfo.NAME, name)})
                self._put(listed, bytes_field(GraphProto.INPUT, renamed))

    def _put(self, message: Message, chunks: Chunks) -> None:
        self._fields.setdefault(message.place, (message, []))[1].extend(chunks)

    def _storage(self, tensor: Tensor, array: Array | None) -> dict[int, Chunks]:
        """Returns the fields that store `array`, or else the tensor's own elements, in the tensor's own way."""
        if tensor.is_external:
            content = tensor.external_bytes() if array is None else raw_bytes(array)
            return {TensorProto.EXTERNAL_DATA: self._store_outside(content)}
        if array is None:
            return {}
        # Packed floats are the same bytes as raw data. Integers would have to be encoded one by one.
        packed = (TensorProto.RAW_DATA, TensorProto.FLOAT_DATA, TensorProto.DOUBLE_DATA)
        field = next(filter(tensor.message.has, packed), TensorProto.RAW_DATA)
        encoded = (TensorProto.INT32_DATA, TensorProto.INT64_DATA, TensorProto.UINT64_DATA)
        return {**{each: [] for each in encoded}, field: bytes_field(field, [raw_bytes(array)])}

    def _store_outside(self, content: memoryview) -> Chunks:
        padding = -self._data_size % (_PAGE if len(content) >= _PAGE else _ALIGNMENT)
        offset = self._data_size + padding
        self.data += [bytes(padding), content]
        self._data_size = offset + len(content)
        entries = {"location": self.data_path.name, "offset": str(offset), "length": str(len(content))}
        chunks = Chunks()
        for key, value in entries.items():
            chunks += _entry(TensorProto.EXTERNAL_DATA, key, os.fsencode(value))
        return chunks


def _entry(number: int, key: str, value: bytes) -> Chunks:
    return bytes_field(number, [*text_fields(Entry.KEY, key), *bytes_field(Entry.VALUE, [value])])


def _differs(a: Array, b: Array) -> bool:
    ours, theirs = raw_bytes(a), raw_bytes(b)
    pairs = zip(in_pieces([ours]), in_pieces([theirs]), strict=True)
    differs = len(ours) != len(theirs) or any(bytes(x) != bytes(y) for x, y in pairs)
    evict_pages([a, b])
    return differs
