"""Sorts a graph's nodes, which some converters list out of order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from onert_train.ir.errors import FileError

if TYPE_CHECKING:
    from onert_train.formats.onnx.file import Layer


def in_order(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Yields each node after those that it reads, as ONNX Runtime does. A file in order keeps its own."""
    writers = {name: at for at, layer in enumerate(layers) for name in layer.outputs if name}
    started: set[int] = set()
    done: set[int] = set()
    pending = list(reversed(range(len(layers))))  # Not recursion, which a long chain would overflow.
    while pending:
        layer = layers[at := pending[-1]]
        needed = {writers[name] for name in (*layer.inputs, *layer.captured) if name in writers} - done
        if needed and at in started:
            raise FileError(f"{layer.origin} depends on its own result")
        started.add(at)
        pending += sorted(needed, reverse=True)
        if not needed and pending.pop() not in done:
            done.add(at)
            yield layer
