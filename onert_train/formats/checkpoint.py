"""Checkpoints: a trainer's state, in a safetensors file with a format version."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from onert_train.formats.files import map_file, replacing
from onert_train.ir import Array
from onert_train.ir.errors import FileError

_FORMAT = "onert_train.checkpoint"
VERSION = 1
_COUNTS = ("steps", "epochs", "updates", "pending")
_LENGTH_BYTES = 8
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Checkpoint:
    tensors: Mapping[str, Array]  # "weights/<name>", "optimizer/<key>" and "pending/<name>".
    optimizer: str
    steps: int  # Batches.
    epochs: int
    updates: int
    pending: int  # The batches whose gradients are summed in "pending/<name>".


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Tensor by tensor. The library's writer would first copy them all, which a memory budget has no room for."""
    metadata = {
        "format": _FORMAT,
        "version": str(VERSION),
        "optimizer": checkpoint.optimizer,
        **{name: str(getattr(checkpoint, name)) for name in _COUNTS},
    }
    # The widest elements first, so that every tensor is aligned.
    tensors = sorted(checkpoint.tensors.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, object] = {"__metadata__": metadata}
    for (name, array), end in zip(tensors, accumulate(array.nbytes for _, array in tensors), strict=True):
        header[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": (end - array.nbytes, end),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with replacing(path) as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for _, array in tensors:
            file.write(array.reshape(-1).view(np.uint8).data)


def _mapped_tensors(data: Array) -> dict[str, Array]:
    """Views of a file whose header the library has checked."""
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    header, names = (
        json.loads(data[_LENGTH_BYTES:start].tobytes()),
        {code: name for name, code in _CODES.items()},
    )
    return {
        name: data[start:][slice(*entry["data_offsets"])].view(names[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in header.items()
        if name != "__metadata__"
    }


def read_checkpoint(path: Path) -> Checkpoint:
    from safetensors import SafetensorError, safe_open

    data = map_file(path)
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise FileError(f"{path} is a safetensors file, but not one that save_checkpoint wrote")
            if metadata["version"] != str(VERSION):
                raise FileError(
                    f"{path} has checkpoint format {metadata['version']!r}, and this release reads format "
                    f"{VERSION}; upgrade onert_train"
                )
        counts = {name: int(metadata[name]) for name in _COUNTS}
        if not all(0 <= count < 2**63 for count in counts.values()):
            raise ValueError("a count is out of range")
        return Checkpoint(_mapped_tensors(data), metadata["optimizer"], **counts)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise FileError(f"{path} is damaged or not a checkpoint ({error}); use an earlier one") from None
