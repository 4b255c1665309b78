"""Exports a model with trained weights, each in a type that is precise enough to keep what it has learned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from warnings import warn

import numpy as np

from onert_train.files.pages import evict_pages
from onert_train.formats.gguf.file import GgufFile, Tensor
from onert_train.formats.gguf.writer import entry_of, write
from onert_train.ir import Array
from onert_train.ir.errors import NonFiniteError, OptionError
from onert_train.ir.text import size
from onert_train.ops.storage_types import STORAGE_TYPES

_PIECE = 2**17  # Elements.
# Rounding to 8 bits may be this large beside what training changed, by their norms. Beyond it, 16 bits are used.
_MOST_ROUNDING = 0.25


def export(file: GgufFile, weights: Mapping[str, Array], path: Path, metadata: Mapping[str, bytes]) -> None:
    if path.suffix.lower() != ".gguf":
        raise OptionError(f"cannot write {path}: a GGUF model is exported as GGUF. End the name in .gguf")
    if unknown := [name for name in weights if name not in file.tensors]:
        raise OptionError(f"cannot write {path}: the model has no tensor {unknown[0]!r}")
    entries = {key: entry for key, entry in file.metadata.entries.items() if key not in metadata}
    entries |= {key: entry_of(content) for key, content in metadata.items() if content}
    if any(file.tensors[name].storage not in ("F32", "F16") for name in weights):
        entries.pop("general.file_type", None)  # It names a mix of types that no longer holds.
    widened = Counter[str]()

    def content(name: str) -> tuple[str, Iterable[Array]]:
        tensor = file.tensors[name]
        if name in weights:
            values = np.reshape(weights[name], (len(tensor.data), tensor.shape[-1]))
            if storage := _storage_for(name, tensor, values):
                widened.update([storage] if storage != tensor.storage else [])
                return storage, (STORAGE_TYPES[storage].encode(values[rows]) for rows in _pieces(tensor))
        return tensor.storage, (tensor.data[rows] for rows in _pieces(tensor))

    write(path, entries, {name: x.shape for name, x in file.tensors.items()}, content, file.alignment)
    if widened:
        types = " and ".join(f"{count} as {storage}" for storage, count in widened.items())
        warn(
            f"{path.name} stores tuned tensors more precisely than {file.path.name} does ({types}), so that rounding "
            f"does not undo the tuning. It takes {size(path.stat().st_size)}; the original and an adapter take less",
            stacklevel=2,
        )


def _pieces(tensor: Tensor) -> Iterator[slice]:
    """Cuts the rows into ranges, and lets go of the mapped pages after each."""
    step = max(_PIECE // tensor.shape[-1], 1)
    for start in range(0, len(tensor.data), step):
        yield slice(start, start + step)
        evict_pages([tensor.data])


def _storage_for(name: str, tensor: Tensor, values: Array) -> str | None:
    """Returns the narrowest type that keeps the change, or None if there is no change."""
    own, eight_bits = STORAGE_TYPES[tensor.storage], STORAGE_TYPES["Q8_0"]
    change = rounding = largest = 0.0
    for rows in _pieces(tensor):
        if not np.isfinite(new := values[rows]).all():
            raise NonFiniteError(f"nothing was exported: {name!r} is infinite or NaN")
        change += _squared_distance(new, own.decode(tensor.data[rows]))
        largest = max(largest, float(np.abs(new).max()))
        if own.block_size > 1:
            rounding += _squared_distance(new, eight_bits.decode(eight_bits.encode(new)))
    if not change:
        return None
    if own.block_size > 1 and rounding <= _MOST_ROUNDING**2 * change:
        return eight_bits.name
    return "F32" if own.name == "F32" or values.shape[0] == 1 or largest > np.finfo(np.float16).max else "F16"


def _squared_distance(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.square(a - b, dtype=np.float64).sum())
