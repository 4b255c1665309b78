"""Writes a file again with new weights, keeping everything else."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.files.atomic import replacing
from onert_train.files.pages import evict_pages, in_pieces
from onert_train.files.snapshots import map_file
from onert_train.formats.exporting.weights import BiasedLayer, Stored, checked_weights, requantized
from onert_train.formats.importing.tracing import blaming
from onert_train.formats.onnx.operators.quantization import MOVING
from onert_train.formats.onnx.parsing.file import File, Initializer, Layer
from onert_train.formats.onnx.parsing.schema import (
    Entry,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfo,
)
from onert_train.formats.onnx.parsing.tensors import Tensor, raw_bytes, tensor_content
from onert_train.formats.wire.protobuf import (
    Chunks,
    Field,
    Message,
    bytes_field,
    edited,
    spliced,
    text_fields,
)
from onert_train.ir import FLOAT32, Array, Graph, TensorType
from onert_train.ir.errors import FileError, OptionError
from onert_train.ir.quantization import Quantization
from onert_train.ops.quantization import Dequantize, FakeQuantize

_PAGE = 4096  # Runtimes map a tensor of a data file only if it starts on one.
_ALIGNMENT = 64
_BIASED = ("Conv", "ConvTranspose", "Gemm")
_SCALE, _ZERO_POINT = 1, 2


def export(
    file: File, graph: Graph, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes]
) -> None:
    if path.suffix.lower() != ".onnx":
        raise OptionError(
            f"cannot write {path}: a model that was read from ONNX is exported as ONNX. End the name with .onnx."
        )
    usual, spare = islice(_data_paths(file, path), 2)
    # An earlier export must find its own data until the moment that it is replaced, so that takes two moves.
    for data_path, outdated in ((spare, usual), (usual, spare))[not os.path.isfile(usual) :]:  # noqa: PTH113
        was_there = os.path.lexists(data_path)
        try:
            _write(file, graph, weights, path, data_path, metadata)
        except FileError:
            if not (was_there or _mentions(path, data_path.name)):
                _remove(data_path)
            raise
        _remove(outdated)


def _remove(data: Path) -> None:
    with suppress(OSError):
        data.unlink()


def _write(
    file: File,
    graph: Graph,
    weights: Mapping[str, Array],
    path: Path,
    data_path: Path,
    metadata: Mapping[str, bytes],
) -> None:
    with blaming(file.path):
        edit = OnnxEdit(file, data_path)
        types = {name: file.constants[name].tensor.type for name in weights if name in file.constants}
        types |= {
            name: TensorType(FLOAT32, each.data.shape) for name, each in _stored_constants(graph).items()
        }
        checked = checked_weights(weights, types)
        quantized = _requantize(file, graph, {**weights, **checked})
        for name, array in (checked | quantized.constants).items():
            edit.replace_constant(name, array)
        for position, arrays in quantized.inputs.items():
            edit.replace_inputs(file.main.layers[position], arrays)
        model = edit.finish(metadata)
    # Both are complete on the disk before either takes its name, and the model takes its name last.
    with ExitStack() as stack:
        for target, chunks in ((path, model), (edit.data_path, edit.data)):
            if chunks:
                written = stack.enter_context(replacing(target))
                written.writelines(in_pieces(chunks))
                written.flush()
                os.fsync(written.fileno())


def _data_paths(file: File, path: Path) -> Iterator[Path]:
    """Yields names beside `path` that are free, or that the export there uses. Others may be another model's."""
    sources = {os.path.realpath(each) for each in file.data_files.paths}
    is_in_place = os.path.realpath(path) == os.path.realpath(file.path)
    for number in count():
        each = path.with_name(f"{path.name}{f'.{number}' if number else ''}.data")
        # The data that came with the model stays. A numbered file is an earlier round's, and must not pile up.
        is_the_sources = os.path.realpath(each) in sources and not (is_in_place and number)
        is_anothers = os.path.islink(each) or (os.path.isfile(each) and not _is_only_for(each, path))  # noqa: PTH113, PTH114
        if not (is_the_sources or is_anothers or os.path.realpath(each) == os.path.realpath(file.path)):
            yield each


def _is_only_for(data: Path, model: Path) -> bool:
    """Tells whether the model refers to the data file, and no other model beside it, such as a copy."""
    others = (x for x in model.parent.glob("*.onnx") if os.path.realpath(x) != os.path.realpath(model))
    return _mentions(model, data.name) and not any(_mentions(each, data.name) for each in others)


def _mentions(model: Path, name: str) -> bool:
    with suppress(FileError):
        return re.search(re.escape(os.fsencode(name)), map_file(model).data) is not None
    return False


class OnnxEdit:
    """Changes to a file. What it keeps in data files moves to one new data file."""

    def __init__(self, file: File, data_path: Path) -> None:
        self.file, self.data_path = file, data_path
        self.data = Chunks()
        self._data_size = 0
        self._arrays: dict[Tensor, Array] = {}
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

    def replace_inputs(self, node: Layer, arrays: Mapping[int, Array]) -> None:
        """Gives a node of the main graph new initializers, as the inputs at these positions."""
        main, names = self.file.main, dict(enumerate(node.inputs))
        for at, array in arrays.items():
            free = (f"{node.outputs[0]}_input{at}{'_' * more}" for more in count())
            names[at] = next(x for x in free if x not in main.read and x not in main.initializers)
            self._put(node.message, bytes_field(GraphProto.INITIALIZER, tensor_content(names[at], array)))
        inputs = text_fields(NodeProto.INPUT, *names.values())
        self._put(node.message, bytes_field(GraphProto.NODE, edited(node.message, {NodeProto.INPUT: inputs})))

    def finish(self, metadata: Mapping[str, bytes]) -> Chunks:
        """Returns the model's bytes, with these entries in place of its own. Fills `data`."""
        for key, entry in self.file.properties():
            if key in metadata:
                self._put(entry, [])
        for tensor in self.file.tensors:
            if tensor in self._arrays or tensor.is_external:
                content = edited(tensor.message, self._storage(tensor, self._arrays.get(tensor)))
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


class _Requantized(NamedTuple):
    constants: dict[str, Array]
    # By a node's position and then an input's: new values whose old one is shared, or is no initializer.
    inputs: dict[int, dict[int, Array]]


def _stored_constants(graph: Graph) -> dict[str, Stored]:
    operands = (x for x in graph.operands if x.name)
    return {x.name: Stored(x.quantization, x.data) for x in operands if x.quantization and x.data is not None}


def _requantize(file: File, graph: Graph, changes: Mapping[str, Array]) -> _Requantized:
    """Quantizes `changes`: real weights, and activations' new parameters. `graph` is a trace of `file`."""
    main, stored = file.main, _stored_constants(graph)
    producers = {name: layer for layer in main.layers for name in layer.outputs}
    dequantizers = [
        layer for layer in main.layers if layer.origin.kind == "DequantizeLinear" and layer.inputs
    ]
    # Both by the position of the DequantizeLinear.
    constants = {
        layer.origin.position: source.name
        for layer in dequantizers
        if (source := main.initializers.get(layer.inputs[0])) and source.name in stored
    }
    ranges = {
        each.origin.position: own
        for each in graph.operations
        if isinstance(each.op, Dequantize | FakeQuantize) and each.origin.kind == "DequantizeLinear"
        if (own := graph.operands[each.outputs[0]].quantization)
    }

    def dequantizer(name: str) -> int:
        """Looks behind layout operators, since runtimes carry the integers across those."""
        while (layer := producers.get(name)) and layer.origin.kind in MOVING and layer.inputs:
            name = layer.inputs[0]
        return layer.origin.position if layer else -1

    def biased_layers() -> Iterator[BiasedLayer]:
        for layer in main.layers:
            if layer.origin.kind in _BIASED and len(layer.inputs) == 3:
                x, at, bias = map(dequantizer, layer.inputs)
                kernel = stored[constants[at]].quantization if at in constants else ranges.get(at)
                if x in ranges and not ranges[x].scale.ndim and kernel and bias in constants:
                    own, data = stored[constants[bias]]
                    if data.itemsize == 4 and kernel.scale.size == own.scale.size:
                        yield BiasedLayer(ranges[x], constants.get(at, kernel), constants[bias])

    new = requantized(stored, biased_layers(), changes)
    wanted: dict[tuple[int, int], Array] = {}
    for layer in dequantizers:
        if (at := layer.origin.position) in ranges:
            for node in filter(None, (layer, producers.get(layer.inputs[0]))):
                wanted.update(_new_inputs(node, ranges[at], ranges[at].updated(changes)))
        elif (name := constants.get(at)) and name in new:
            wanted.update(_new_inputs(layer, stored[name].quantization, new[name].quantization))
    return _placed(file, wanted, {name: each.data for name, each in new.items()})


def _new_inputs(node: Layer, old: Quantization, new: Quantization) -> Iterator[tuple[tuple[int, int], Array]]:
    shape = (-1,) if new.scale.ndim else ()
    if not np.array_equal(old.scale, new.scale):
        yield (node.origin.position, _SCALE), new.scale.reshape(shape)
    if not np.array_equal(old.zero_point, new.zero_point):
        yield (node.origin.position, _ZERO_POINT), new.zero_point.astype(new.dtype).reshape(shape)


def _placed(file: File, wanted: Mapping[tuple[int, int], Array], constants: dict[str, Array]) -> _Requantized:
    """Overwrites an initializer if all of its readers want one new value, and else gives them new ones."""
    main, inputs = file.main, dict[int, dict[int, Array]]()
    reads = Counter(name for layer in main.layers for name in (*layer.inputs, *layer.captured))
    reads.update(main.outputs)
    names = {(node, at): "".join(main.layers[node].inputs[at : at + 1]) for node, at in wanted}
    votes = Counter((names[place], array.tobytes()) for place, array in wanted.items())
    for (node, at), array in wanted.items():
        name = names[node, at]
        if (source := main.initializers.get(name)) and votes[name, array.tobytes()] == reads[name]:
            constants[source.name] = np.resize(array, source.array.shape).astype(source.array.dtype)
        else:
            inputs.setdefault(node, {})[at] = array
    return _Requantized(constants, inputs)
