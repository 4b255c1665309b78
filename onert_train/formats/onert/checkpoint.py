"""onert's checkpoints: a header, one or three blocks of nameless tensors, and the number of updates."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from struct import Struct
from typing import NamedTuple

import numpy as np

from onert_train.files.atomic import replacing
from onert_train.files.snapshots import map_file
from onert_train.ir import Array
from onert_train.ir.errors import FileError, UnsupportedError

_MAGIC = 429
_VERSION = 1
# The magic, the version, where the two moments and the footer start, and the number of tensors.
_HEADER = Struct("<HBxIIII")
_FOOTER = Struct("<I4x")
_OFFSET = np.dtype("<u4")
_END_OF_COUNTS = 2**32


class OnertCheckpoint(NamedTuple):
    """When read, the tensors are bytes: the file has neither shapes nor types."""

    weights: Sequence[Array]
    # Adam's m and v, which are empty for a tensor that did not train. SGD has neither.
    moments: Sequence[Sequence[Array]]
    updates: int


def has_magic(data: Array) -> bool:
    # Our own checkpoints start with a length that is a multiple of 8, which the magic is not.
    return data[:2].tobytes() == _MAGIC.to_bytes(2, "little")


def read_checkpoint(path: Path) -> OnertCheckpoint:
    data = map_file(path)
    if not has_magic(data):
        raise FileError(f"{path} is not one of onert's checkpoints. Check the path")
    if len(data) < _HEADER.size + _FOOTER.size:
        raise _damaged(path, f"it ends after {len(data)} bytes")
    _, version, first, second, footer, count = _HEADER.unpack_from(data.data)
    if version != _VERSION:
        raise FileError(
            f"{path} is a checkpoint of onert's format {version}, and only {_VERSION} can be read. "
            "Export the model from onert, and train that"
        )
    if footer + _FOOTER.size != len(data):
        raise _damaged(path, f"it should have {footer + _FOOTER.size:,} bytes, but has {len(data):,}")
    if not second and first not in (0, footer):
        raise _damaged(path, "it has only one of Adam's two moments")
    edges = (_HEADER.size, first, second, footer) if second else (_HEADER.size, footer)
    weights, *moments = [_block(data, start, end, count, path) for start, end in pairwise(edges)]
    return OnertCheckpoint(weights, moments, _FOOTER.unpack_from(data.data, footer)[0])


def _block(data: Array, start: int, end: int, count: int, path: Path) -> list[Array]:
    first = start + count * _OFFSET.itemsize
    if not first <= end <= len(data) - _FOOTER.size:
        raise _damaged(path, f"{count:,} tensors cannot lie between its bytes {start:,} and {end:,}")
    edges = np.append(data[start:first].view(_OFFSET).astype(np.int64), end)
    if edges[0] != first or (np.diff(edges) < 0).any():
        raise _damaged(path, f"the offsets at byte {start:,} are out of order")
    return [data[low:high] for low, high in pairwise(edges.tolist())]


def _damaged(path: Path, cause: str) -> FileError:
    return FileError(f"{path} is a damaged checkpoint of onert's: {cause}. Use an earlier one")


def write_checkpoint(checkpoint: OnertCheckpoint, path: Path) -> None:
    blocks, count = [checkpoint.weights, *checkpoint.moments], len(checkpoint.weights)
    offsets, ends = [], [_HEADER.size]
    for block in blocks:
        *starts, end = accumulate((x.nbytes for x in block), initial=ends[-1] + count * _OFFSET.itemsize)
        offsets.append(starts)
        ends.append(end)
    if max(ends[-1], checkpoint.updates) >= _END_OF_COUNTS:
        raise UnsupportedError(
            f"onert's checkpoints count in 32 bits, which is too few for {ends[-1]:,} bytes after "
            f"{checkpoint.updates:,} updates. Save an ordinary checkpoint"
        )
    with replacing(path) as file:
        file.write(
            _HEADER.pack(_MAGIC, _VERSION, ends[1], ends[2] if checkpoint.moments else 0, ends[-1], count)
        )
        for starts, block in zip(offsets, blocks, strict=True):
            file.write(np.array(starts, _OFFSET).data)
            for array in block:
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.write(_FOOTER.pack(checkpoint.updates))
