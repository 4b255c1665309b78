"""Finds the bytes of the deployed file that training changes, for templates/patch.h to write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from zlib import crc32

import numpy as np

from onert_train.c_export.scales import Fields, channel_layout
from onert_train.compiler.training.weights import ties_of
from onert_train.formats.tflite.parsing.file import File, Tensor
from onert_train.formats.tflite.parsing.quantization import biased_layers, parsed
from onert_train.formats.tflite.reader import TfliteSource
from onert_train.formats.tflite.signatures import twins
from onert_train.formats.tflite.writer import GraphSource
from onert_train.ir import FLOAT32
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.training.trainer import Trainer

# A quantization table's vectors: their content in patch.h, and the bytes of a number.
_VECTORS = {
    "scale": ("SCALES", 4),
    "zero_point": ("ZERO_POINTS", 8),
    "min": ("LOWEST", 4),
    "max": ("HIGHEST", 4),
}
_WHOLE_LAYERS = "Train only whole layers, from one of them to the model's end"


class Field(NamedTuple):
    """A run of numbers in the file."""

    start: int
    numbers: int
    width: int
    content: str
    tensor: str  # A constant's name, or a range's key.


class Patch(NamedTuple):
    content: bytes  # The file, with the trainer's present weights.
    suffix: str
    tensors: Mapping[str, Fields]  # Each a `struct patched`, which names its kernel or bias by its key here.
    fields: Sequence[Field]  # In the file's order.

    @property
    def checksum(self) -> int:
        """Returns the CRC-32 of the bytes that training leaves alone."""
        crc, at, content = 0, 0, memoryview(self.content)
        for each in self.fields:
            crc, at = crc32(content[at : each.start], crc), each.start + each.numbers * each.width
        return crc32(content[at:], crc)


def find_patch(trainer: Trainer, offsets: Mapping[str, int]) -> Patch:
    """Exports the model and maps the state onto it. Raises `UnsupportedError` if it cannot be changed in place."""
    model, trained = trainer.engine.model, trainer.engine.state.constants()
    source = model.whole_source
    if model.is_adapted:
        raise UnsupportedError("adapters must be merged first")
    if not isinstance(source, TfliteSource | GraphSource) or model.file.package:
        raise UnsupportedError("only a single .tflite or .circle file can be changed in place")
    original = parsed(source.data) if isinstance(source, TfliteSource) else None
    if ties_of(model.graph, trained) or (original and twins(original).keys() & trained.keys()):
        raise UnsupportedError("the file holds a trained weight more than once")
    suffix = original.dialect.suffix if original else ".tflite"
    with TemporaryDirectory() as folder:
        trainer.export(path := Path(folder, f"model{suffix}"))
        content = path.read_bytes()
    deployed = File(np.frombuffer(content, np.uint8))
    # An export keeps the tensors' order. Their ranges are known by the numbers that they had before.
    original = original or deployed
    tensors = _tensors(original, list(trained), offsets)
    owners: dict[int, set[Field | None]] = defaultdict(set)
    for before, after in zip(original.tensors, deployed.tensors, strict=True):
        for old, new in zip(before, after, strict=True):
            own = old.quantization
            key = own.key if own and not old.span and not own.scale.ndim else old.name if old.span else ""
            for field in _fields(new, key):
                owners[field.start].add(field if key in tensors else None)
    for shared in (each for each in owners.values() if len(each) > 1):
        raise UnsupportedError(f"{next(filter(None, shared)).tensor!r} shares bytes with another tensor")
    fields = sorted(field for (field,) in owners.values() if field)
    for each in fields:
        if each.content not in ("FLOATS", "INTEGERS") and each.numbers != tensors[each.tensor]["channels"]:
            raise UnsupportedError(f"{each.tensor!r} lacks a scale or zero point for each of its channels")
    return Patch(content, suffix, tensors, fields)


def _tensors(file: File, trained: Sequence[str], offsets: Mapping[str, int]) -> dict[str, Fields]:
    """Describes the trained constants, by name, and the ranges that move, by key."""

    def scheme(own: Quantization, key: str) -> dict[str, float]:
        scale, zero_point = (offsets.get(x, 0) for x in own.named(key))
        first, last = (float(np.float32(level)) for level in own.levels)
        return {"scale": scale, "zero": zero_point, "first": first, "last": last}

    found: dict[str, dict[str, object]] = {}
    for tensor in (x for tensors in file.tensors for x in tensors):
        if (
            (own := tensor.quantization)
            and not (tensor.span or own.scale.ndim)
            and scheme(own, own.key)["scale"]
        ):
            found[own.key] = {"scheme": scheme(own, own.key), **channel_layout(own, ())}
    constants = {name: file.tensors[at][index] for name, (at, index) in file.constants.items()}
    for name in trained:
        if (x := constants.get(name)) is None or x.type.dtype != FLOAT32 or x.is_sparse or x.is_int4:
            raise UnsupportedError(f"{name!r} is not stored as plain float32 or integers")
        found[name] = {"values": offsets[name], **channel_layout(x.quantization, x.type.shape)}
        found[name] |= {"scheme": scheme(x.quantization, name)} if x.quantization else {}
    for input, kernel, bias in biased_layers(file):
        moves = not input.scale.ndim and input.key in found
        if not (moves or kernel in found or bias in found):
            continue
        assert isinstance(kernel, str)
        for name in {kernel, bias} - found.keys():
            raise UnsupportedError(f"the frozen {name!r} would need a new scale. {_WHOLE_LAYERS}")
        if "bias" in found[kernel] or "kernel" in found[bias]:
            raise UnsupportedError(f"several layers share {kernel!r} or its bias")
        own, weights = constants[bias].quantization, constants[kernel].quantization
        assert own and weights
        found[kernel] |= {} if weights.is_fixed else {"bias": bias}
        found[bias] |= {
            "kernel": kernel,
            "channels": weights.scale.size,
            "inner": 1,
            "input": scheme(input, input.key)["scale"] if moves else 0,
            "input_scale": input.scale.item(),
            "limit": float(min(own.levels[1], 2**62)),
        }
    for name in trained:
        if (own := constants[name].quantization) and own.dtype.itemsize > 2 and "kernel" not in found[name]:
            raise UnsupportedError(f"{name!r} holds {own.dtype.name}, and is no bias of a plain layer")
    return dict(found)


def _fields(tensor: Tensor, key: str) -> Iterator[Field]:
    if tensor.span and tensor.type.size:
        width = len(tensor.span) // tensor.type.size
        content = "INTEGERS" if tensor.quantization else "FLOATS"
        yield Field(tensor.span.start, tensor.type.size, width, content, key)
    table = tensor.table["quantization"]
    for name, (content, width) in _VECTORS.items() if tensor.quantization else ():
        if at := table.locate(name):
            span = table.document.vector(table.document.follow(at, name), width, name)
            if span:
                yield Field(span.start, len(span) // width, width, content, key)
