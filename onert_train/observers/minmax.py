"""Records the range of each input and of each layer's output, in onert's two file formats."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterable, Iterator
from threading import Lock
from typing import NamedTuple, TypeAlias

import numpy as np

from onert_train.compiler.observer import Event, Observer
from onert_train.files.atomic import replacing
from onert_train.ir import Array, Graph
from onert_train.ir.errors import OptionError
from onert_train.ir.text import printable
from onert_train.observers.paths import absolute_path

_MAGIC, _VERSION = 0x4F4D4D44, 1
_RECORD = struct.Struct("<3I2f")  # Model, subgraph, index, min, max.
_HDF5_SUFFIXES = (".h5", ".hdf5")

Bounds: TypeAlias = dict[int, tuple[float, float]]


class Ranges(NamedTuple):
    """Pairs of (min, max), for floating-point tensors."""

    inputs: Bounds  # By the input's position.
    layers: Bounds  # By the operator's position in the file.


class MinMax(Observer):
    """Records each run's ranges. A NaN in a tensor makes its range NaN."""

    needs_values = True

    def __init__(self) -> None:
        self._runs: list[tuple[bytes, bytes]] = []  # Packed, at 20 bytes a tensor.
        self._present = Ranges({}, {})
        self._names: dict[str, str] = {}
        self._lock = Lock()

    def on_compile(self, stage: str, graph: Graph) -> None:
        if stage == "model":
            layers = {operation.origin for operation in graph.operations if operation.origin.position >= 0}
            self._names = {f"op_{layer.position}": layer.name for layer in layers}
            self._names |= {f"input_{at}": graph.operands[x].name for at, x in enumerate(graph.inputs)}

    def before_run(self, kind: str, inputs: list[Array]) -> None:
        self._present = Ranges({}, {})
        for position, array in enumerate(inputs):
            self._include(self._present.inputs, position, array)

    def after_layer(self, event: Event) -> None:
        if event.results:
            values = event.values()
            for at in event.results:
                self._include(self._present.layers, event.layer.position, values[at])

    def after_run(self) -> None:
        self._runs.append((_packed(self._present.inputs), _packed(self._present.layers)))

    def _include(self, bounds: Bounds, index: int, array: Array) -> None:
        if array.dtype.kind == "f" and array.size:
            extremes = array.min(), array.max()
            with self._lock:
                _widen(bounds, index, extremes)

    @property
    def runs(self) -> list[Ranges]:
        return [Ranges(*map(_unpacked, run)) for run in self._runs]

    @property
    def overall(self) -> Ranges:
        """Returns the ranges over all invocations."""
        overall = Ranges({}, {})
        for run in self._runs:
            for bounds, packed in zip(overall, run, strict=True):
                for index, extremes in _unpacked(packed).items():
                    _widen(bounds, index, extremes)
        return overall

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes HDF5 if the name ends in .h5 or .hdf5, and otherwise the format of minmax.bin."""
        target = absolute_path(path)
        with replacing(target) as file:
            file.writelines([self._hdf5()] if target.suffix.lower() in _HDF5_SUFFIXES else self._binary())

    def _binary(self) -> Iterator[bytes]:
        yield struct.pack("<3I", _MAGIC, _VERSION, len(self._runs))
        for inputs, layers in self._runs:
            counts = struct.pack("<2I", len(layers) // _RECORD.size, len(inputs) // _RECORD.size)
            yield counts + layers + inputs

    def _hdf5(self) -> bytes:
        try:
            import h5py
        except ImportError:
            raise OptionError(
                "writing HDF5 needs h5py: pip install 'onert-train[hdf5]', or name a .bin file"
            ) from None
        # In memory, because h5py reads back what it writes, and does not survive a failed write.
        image = io.BytesIO()
        with h5py.File(image, "w") as file:
            values = file.create_group("value")
            for number, run in enumerate(self._runs):
                group = values.create_group(f"run_{number}/model_0/subg_0")
                for prefix, packed in zip(("input", "op"), run, strict=True):
                    for index, extremes in _unpacked(packed).items():
                        group[f"{prefix}_{index}"] = np.array(extremes, ">f4")
            names = file.create_group("name/model_0/subg_0")
            names.attrs.update({key: printable(name) for key, name in self._names.items()})
        return image.getvalue()


def _widen(bounds: Bounds, index: int, extremes: Iterable[float]) -> None:
    # A float64 beyond float32's range is recorded as infinite.
    with np.errstate(over="ignore"):
        values = np.array([*extremes, *bounds.get(index, ())], np.float32)
    bounds[index] = float(values.min()), float(values.max())


def _packed(bounds: Bounds) -> bytes:
    return b"".join(_RECORD.pack(0, 0, index, *bounds[index]) for index in sorted(bounds))


def _unpacked(records: bytes) -> Bounds:
    return {index: (low, high) for _, _, index, low, high in _RECORD.iter_unpack(records)}
