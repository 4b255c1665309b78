"""The state that an exported C library trains, saves and loads: a header, then the bare tensors."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from struct import Struct
from typing import NamedTuple
from zlib import crc32

import numpy as np

from onert_train.files.snapshots import map_file
from onert_train.ir import Array
from onert_train.ir.errors import FileError
from onert_train.ir.types import round_up

VERSION = 1
_MAGIC = b"OTSTATE\0"
# As `struct state_header`: magic, version, CRC-32 of all that follows, two identities, steps, updates.
_HEADER = Struct("<8sII8s8sQQ")
_CHECKED_FROM = 16
_ALIGNMENT = 16


class StateLayout:
    """Where each tensor lies: the weights by name, then the optimizer's state by key."""

    def __init__(
        self, weights: Mapping[str, Array], optimizer: Mapping[str, Array], model: str, optimizer_name: str
    ) -> None:
        """Lays out the tensors. `model` and `optimizer_name` are any texts that tell them from others."""
        self._groups = weights, optimizer
        self.identities = _identity(model, weights), _identity(optimizer_name, optimizer)
        self.offsets: tuple[dict[str, int], dict[str, int]] = {}, {}
        self.nbytes = _HEADER.size
        for arrays, offsets in zip(self._groups, self.offsets, strict=True):
            for name in sorted(arrays):
                offsets[name] = self.nbytes
                self.nbytes += round_up(arrays[name].nbytes, _ALIGNMENT)

    def encode(self, steps: int, updates: int) -> bytearray:
        """Serialises the present values of the arrays."""
        content = bytearray(self.nbytes)
        for group, arrays in enumerate(self._groups):
            for name, view in self.views(np.frombuffer(content, np.uint8), group).items():
                view[...] = arrays[name]
        _HEADER.pack_into(content, 0, _MAGIC, VERSION, 0, *self.identities, steps, updates)
        checksum = crc32(memoryview(content)[_CHECKED_FROM:])
        _HEADER.pack_into(content, 0, _MAGIC, VERSION, checksum, *self.identities, steps, updates)
        return content

    def views(self, content: Array, group: int) -> dict[str, Array]:
        """Views the weights (0) or the optimizer's state (1). Raises `ValueError` if `content` is too short."""
        return {
            name: np.frombuffer(content.data, like.dtype, like.size, self.offsets[group][name]).reshape(
                like.shape
            )
            for name, like in self._groups[group].items()
        }


class SavedState(NamedTuple):
    content: Array
    identities: tuple[bytes, bytes]  # Of the model with its trainable weights, and of the optimizer.
    steps: int
    updates: int


def is_c_state(path: Path) -> bool:
    with suppress(FileError):
        return map_file(path)[: len(_MAGIC)].tobytes() == _MAGIC
    return False


def read_c_state(path: Path) -> SavedState:
    content = map_file(path)
    damaged = FileError(f"{path} is a damaged state of a C library. Copy or save it again")
    if len(content) < _HEADER.size:
        raise damaged
    _, version, checksum, weights, optimizer, steps, updates = _HEADER.unpack_from(content.data)
    if version != VERSION:
        raise FileError(
            f"{path} has state format {version}, and this release reads {VERSION}; upgrade onert_train"
        )
    if crc32(content[_CHECKED_FROM:].data) != checksum or max(steps, updates) >= 2**63:
        raise damaged
    return SavedState(content, (weights, optimizer), steps, updates)


def _identity(owner: str, arrays: Mapping[str, Array]) -> bytes:
    from hashlib import sha256

    described = [owner, *([name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays))]
    return sha256(json.dumps(described).encode()).digest()[:8]
