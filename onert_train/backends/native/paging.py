"""Adds commands that evict a mapped file's pages as a step goes through its stored weights."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from onert_train.backends.memory import STREAMED_BYTES
from onert_train.backends.native.commands import Command, Tensor, integers
from onert_train.files.pages import FOLIO_BYTES, mapping_of
from onert_train.ir import Graph
from onert_train.ir.types import ceil_div


class _File(NamedTuple):
    address: int
    nbytes: int


def with_evictions(commands: Sequence[Command], graph: Graph, resident_bytes: int) -> Iterator[Command]:
    """Keeps the start of the files resident, and evicts the rest whenever `STREAMED_BYTES` of it have been read.

    Every step reads all the weights in turn, so keeping the latest would save no fault.
    """
    kept: dict[_File, int] = {}  # In folios.
    spare = max(resident_bytes - STREAMED_BYTES, 0) // FOLIO_BYTES

    @cache
    def locate(operand: int) -> tuple[_File, int, int] | None:
        data = graph.operands[operand].data
        if data is None or (mapping := mapping_of(data)) is None:
            return None
        file = _File(np.frombuffer(mapping, np.uint8).ctypes.data, len(mapping))
        kept.setdefault(file, min(spare - sum(kept.values()), ceil_div(file.nbytes, FOLIO_BYTES)))
        return file, data.ctypes.data - file.address, data.nbytes

    def folios(command: Command) -> dict[tuple[_File, int], Tensor]:
        (start, end), found = command.span or (0, 1), {}
        for tensor in command.tensors:
            if tensor and (place := locate(tensor[0])):
                file, offset, nbytes = place
                first = max((offset + int(start * nbytes)) // FOLIO_BYTES, kept[file])
                for folio in range(first, ceil_div(offset + int(end * nbytes), FOLIO_BYTES)):
                    found[file, folio] = tensor
        return found

    def evictions(held: dict[tuple[_File, int], Tensor]) -> Iterator[Command]:
        # Each counts as a write to a tensor that was read, and so waits for the threads that read it.
        for file, tensor in {file: tensor for (file, _), tensor in held.items()}.items():
            start = kept[file] * FOLIO_BYTES
            yield Command(
                "evict", [tensor], integers(file.address + start, file.nbytes - start, mmap.MADV_DONTNEED), 0
            )

    held: dict[tuple[_File, int], Tensor] = {}
    streams = any(command.span for command in commands)
    for command in commands:
        needed = folios(command) if streams else {}
        if needed.keys() - held.keys() and len(held | needed) * FOLIO_BYTES > STREAMED_BYTES:
            yield from evictions(held)
            held = {}
        held = {key: tensor for key, tensor in held.items() if key not in needed} | needed
        yield command
    yield from evictions(held)
