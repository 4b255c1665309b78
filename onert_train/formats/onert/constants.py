"""Which constants a checkpoint of onert's holds for a given model, and in which order.

It holds no names. onert writes its constants as it meets them in a `std::unordered_map` of GNU libstdc++, which its
compiler has by then copied and added to several times. This module replays that history.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from onert_train.formats.tflite.parsing.file import File
from onert_train.formats.tflite.parsing.schema import ABSENT, TFLITE
from onert_train.formats.tflite.reader import TfliteSource
from onert_train.formats.tflite.writer import GraphSource
from onert_train.ir import Array
from onert_train.ir.errors import UnsupportedError
from onert_train.model.model import Model

_BUCKET_COUNTS = (13, 29, 59, 127, 257, 541, 1109, 2357, 5087, 10273, 20753)


class Outline(NamedTuple):
    """All of a subgraph that decides the order. Tensors are given by their index in the file."""

    tensor_count: int
    constants: Collection[int]
    inputs: Sequence[int]
    output: int
    operators: Sequence[Sequence[int]]  # The inputs of each, and then its outputs.


class _HashTable:
    """Iterates as libstdc++ does: the bucket that was opened last comes first, and in it the newest key."""

    def __init__(self, keys: Iterable[int]) -> None:
        self._counts = iter(_BUCKET_COUNTS)
        self._bucket_count, self._size = next(self._counts), 0
        self._buckets: dict[int, list[int]] = {}
        for key in keys:
            self.insert(key)

    def __iter__(self) -> Iterator[int]:
        """Iterates over a snapshot."""
        return reversed([key for bucket in self._buckets.values() for key in bucket])

    def insert(self, key: int) -> None:
        if self._size == self._bucket_count:
            self._grow()
        self._place(key)
        self._size += 1

    def _place(self, key: int) -> None:
        self._buckets.setdefault(key % self._bucket_count, []).append(key)

    def _grow(self) -> None:
        if self._bucket_count == _BUCKET_COUNTS[-1]:
            raise UnsupportedError(f"it has about {_BUCKET_COUNTS[-1]:,} tensors or more")
        keys = iter(self)
        self._bucket_count, self._buckets = next(self._counts), {}
        for key in keys:
            self._place(key)


def checkpoint_order(outline: Outline) -> list[int]:
    """Returns the constants as a checkpoint lists them, each once for every operator that reads it."""
    used = {tensor for operator in outline.operators for tensor in operator}
    new_keys = count(outline.tensor_count)
    expected, loss = next(new_keys), next(new_keys)

    table = _HashTable(key for key in _HashTable(range(outline.tensor_count)) if key in used)
    table.insert(expected)
    table.insert(loss)

    table = _HashTable(table)
    constant_of = {tensor: tensor for tensor in outline.constants}
    for tensor in _copies(outline):
        constant_of[key := next(new_keys)] = tensor
        table.insert(key)

    # Each tensor at the graph's edge gets a twin. Of each pair, the outer one belongs to another backend.
    outer = {*outline.inputs, expected}
    for key in table:
        if key in outer or key == outline.output:
            table.insert(twin := next(new_keys))
            if key == outline.output:
                outer.add(twin)

    table = _HashTable(_HashTable(key for key in table if key not in outer))
    return [constant_of[key] for key in _HashTable(key for key in table if key in constant_of)]


def _copies(outline: Outline) -> Iterator[int]:
    """Returns the shared constants, as onert copies them so that each operator has its own."""
    operators = outline.operators
    readers = Counter(x for operator in operators for x in set(operator) if x in outline.constants)
    table = _HashTable(_HashTable(range(len(operators))))
    table.insert(loss := len(operators))
    for position in _HashTable(table):
        for tensor in () if position == loss else operators[position]:
            yield from [tensor] * (readers.pop(tensor, 1) - 1)


class Constant(NamedTuple):
    name: str
    data: Array  # As the model's file has it.


def checkpoint_constants(model: Model) -> list[Constant]:
    """Lists them in the checkpoint's order. One that several operators read is listed for each."""
    try:
        file = _file(model)
        tensors = [file.tensors[0][at] for at in checkpoint_order(_outline(file))]
    except UnsupportedError as error:
        raise UnsupportedError(
            f"onert's checkpoints cannot be used with {model.name}: {error}. "
            "Use an ordinary checkpoint, or pass the weights on as an exported model"
        ) from None
    return [Constant(tensor.name, file.array(tensor)) for tensor in tensors]


def suffix_of(model: Model) -> str:
    """Returns the suffix of the model's own format, so that an export converts nothing."""
    return _file(model).dialect.suffix


def _file(model: Model) -> File:
    source = model.whole_source
    if isinstance(source, GraphSource):
        return File(np.frombuffer(source.content({}, TFLITE, {}), np.uint8))
    if isinstance(source, TfliteSource):
        return File(source.data)
    raise UnsupportedError("it has adapters" if model.is_adapted else "it is not one .circle or .tflite file")


def _outline(file: File) -> Outline:
    if len(file.subgraphs) != 1:
        raise UnsupportedError(f"it has {len(file.subgraphs)} subgraphs, and onert trains only one")
    subgraph, tensors = file.subgraphs[0], file.tensors[0]
    if len(subgraph["outputs"]) != 1:
        raise UnsupportedError(f"it has {len(subgraph['outputs'])} outputs, and onert trains only one")
    operators = [
        [at for at in (*operator["inputs"], *operator["outputs"]) if at != ABSENT]
        for operator in subgraph["operators"]
    ]
    used = {at for operator in operators for at in operator}
    if not used.issuperset((*subgraph["inputs"], *subgraph["outputs"])):
        raise UnsupportedError("one of its inputs or its output belongs to no operator")
    for at, tensor in enumerate(tensors):
        kind = "quantized" if tensor.quantization else tensor.unsupported_reason
        if at in used and (kind := kind or ("float16" if tensor.type.dtype == np.float16 else "")):
            raise UnsupportedError(f"its tensor {tensor.name!r} is {kind}, and onert trains only float32")
    constants = {at for at, tensor in enumerate(tensors) if tensor.span and at in used}
    return Outline(len(tensors), constants, subgraph["inputs"], subgraph["outputs"][0], operators)
