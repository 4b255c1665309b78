"""Finds a model's inputs and labels in a user's files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onert_train.data.array_files import StoredArray, list_arrays, stored_array
from onert_train.data.batching import Port, port
from onert_train.data.matching import as_input, as_labels, sized_for
from onert_train.data.naming import Catalogue, Part, Role
from onert_train.data.view import SampleView
from onert_train.ir import Array
from onert_train.ir.errors import DataError, FileError, OptionError
from onert_train.ir.model import Model
from onert_train.ops.batching import samples_per_run

_ROLES: tuple[Role, ...] = ("x", "y")
_FOR_TRAINING: tuple[Part, ...] = ("train", "", "validation", "test")
_HELD_OUT: tuple[Part, ...] = ("validation", "test")
_NAMES_SHOWN = 12


class Dataset(NamedTuple):
    """Samples for each of a model's inputs, and labels for each of its outputs."""

    x: list[SampleView]
    y: list[SampleView]

    @property
    def size(self) -> int:
        return len(self.x[0])

    def split(self, fraction: float, seed: int = 0) -> tuple[Dataset, Dataset]:
        """The rest, and a random `fraction` of the samples: at least one."""
        held = max(1, round(self.size * fraction))
        if not 0 < fraction < 1 or held >= self.size:
            raise OptionError(
                f"cannot hold out {fraction:g} of {self.size} sample(s) and train on the rest. "
                "Choose a smaller fraction, above 0, or give more samples."
            )
        order = np.random.default_rng(seed).permutation(self.size)
        return self.subset(np.sort(order[held:])), self.subset(np.sort(order[:held]))

    def subset(self, rows: Array) -> Dataset:
        return Dataset([x.subset(rows) for x in self.x], [y.subset(rows) for y in self.y])


def load_data(
    path: str | Path,
    model: Model,
    *,
    labels: str | Path | None = None,
    scale: float = 1.0,
    offset: float = 0.0,
) -> tuple[Dataset, Dataset | None]:
    """The training data at `path`, a file or folder, and the validation or test set that comes with it.

    Inputs become `stored * scale + offset`. If only some float inputs are stored as integers, as pixels
    beside measurements are, only those are scaled.
    """
    source = _Source(Path(path), model)
    part, x = source.inputs(_FOR_TRAINING)
    y = source.find("y", part)
    held_out = source.held_out(part)
    if labels is not None:
        given = _Source(Path(labels), model).labels(part)
        # Other labels may mean other classes, which the test set's labels would not share.
        if y is None or [array.identity for array in y] != [array.identity for array in given]:
            held_out = None
        y = given
    if y is None:
        raise source.missing("y", "Or name a file of labels with --labels.")
    train = _assemble(model, x, y, scale, offset)
    return train, None if held_out is None else _assemble(model, *held_out, scale, offset)


def load_validation(path: str | Path, model: Model, *, scale: float = 1.0, offset: float = 0.0) -> Dataset:
    """The data at `path`, taking its validation or test set if it has several parts."""
    source = _Source(Path(path), model)
    part, x = source.inputs((*_HELD_OUT, "", "train"))
    y = source.find("y", part)
    if y is None:
        raise source.missing("y")
    return _assemble(model, x, y, scale, offset)


def load_inputs(
    path: str | Path, model: Model, *, scale: float = 1.0, offset: float = 0.0
) -> list[SampleView]:
    """The inputs at `path`, which need no labels."""
    return _scaled_inputs(model, _Source(Path(path), model).inputs(_FOR_TRAINING)[1], scale, offset)


class _Source:
    """The arrays of an .npz, of a folder, or of one file and the files beside it."""

    def __init__(self, path: Path, model: Model) -> None:
        self._path = path
        self._tensors = {role: [each.name for each in _ports(model, role)] for role in _ROLES}
        self._arrays = _list_folder(path) if path.is_dir() else list_arrays(path)
        # An array that the user singles out is taken whatever its name.
        self._chosen = next(iter(self._arrays)) if len(self._arrays) == 1 and not path.is_dir() else None
        if self._chosen == path.name:
            self._arrays = _list_folder(path.parent) | self._arrays
        self._catalogue = Catalogue(self._arrays, self._tensors["x"], self._tensors["y"])
        self._family: str | None = None  # That of the inputs, once they are known.

    def inputs(self, parts: Sequence[Part]) -> tuple[Part, list[StoredArray]]:
        if self._chosen is None:
            meaning = self._catalogue.first_input(parts)
        else:
            meaning = self._catalogue.meanings.get(self._chosen)
        part: Part = ""
        if meaning is not None and meaning.role == "x":
            part, self._family = meaning.part, meaning.family
        return part, self._chosen_or_found("x", part)

    def labels(self, part: Part) -> list[StoredArray]:
        self._family = ""
        return self._chosen_or_found("y", part if self.find("y", part) else "")

    def find(self, role: Role, part: Part) -> list[StoredArray] | None:
        names = None if self._family is None else self._catalogue.find(role, part, self._family)
        return None if names is None else [self._arrays[name] for name in names]

    def held_out(self, trained: Part) -> tuple[list[StoredArray], list[StoredArray]] | None:
        for part in () if trained in _HELD_OUT else _HELD_OUT:
            if (x := self.find("x", part)) and (y := self.find("y", part)):
                return x, y
        return None

    def missing(self, role: Role, advice: str = "") -> DataError:
        count = len(self._tensors[role])
        keys = role if count == 1 else ", ".join(f"{role}{position}" for position in range(count))
        names = self._catalogue.names
        listing = ", ".join(map(repr, names[:_NAMES_SHOWN])) + (", ..." if len(names) > _NAMES_SHOWN else "")
        holds = "one array" if self._chosen else listing or "nothing"
        return DataError(
            f"cannot find the {'inputs' if role == 'x' else 'labels'} in {self._path}, which holds {holds}. "
            f"In an .npz or a folder, name them {keys}, or as the model does: "
            f"{', '.join(map(repr, self._tensors[role]))}. {advice}".rstrip()
        )

    def _chosen_or_found(self, role: Role, part: Part) -> list[StoredArray]:
        if self._chosen is not None and len(self._tensors[role]) == 1:
            return [self._arrays[self._chosen]]
        if found := self.find(role, part):
            return found
        raise self.missing(role)


def _ports(model: Model, role: Role) -> list[Port]:
    graph = model.graph
    side, operands = ("input", graph.inputs) if role == "x" else ("output", graph.outputs)
    tensors = [graph.operands[operand] for operand in operands]
    return [port(side, x.name, x.type, samples_per_run(graph), x.quantization) for x in tensors]


def _list_folder(folder: Path) -> dict[str, StoredArray]:
    try:
        files = [path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file()]
    except OSError as error:
        raise FileError(f"cannot list {folder}: {error.strerror}") from None
    return {path.name: stored_array(path) for path in files}


def _assemble(
    model: Model, inputs: list[StoredArray], labels: list[StoredArray], scale: float, offset: float
) -> Dataset:
    x = _scaled_inputs(model, inputs, scale, offset)
    ports = _ports(sized_for(model, [each.shape for each in x]), "y")
    y = [as_labels(a.read(), a.origin, each) for a, each in zip(labels, ports, strict=True)]
    for samples in x + y:
        if len(samples) != len(x[0]):
            raise DataError(
                f"{x[0].origin} has {len(x[0]):,} samples, but {samples.origin} has {len(samples):,}. "
                "Inputs and labels must pair up one to one."
            )
    return Dataset(x, y)


def _scaled_inputs(model: Model, inputs: list[StoredArray], scale: float, offset: float) -> list[SampleView]:
    arrays = [each.read() for each in inputs]
    ports = _ports(sized_for(model, [array.shape for array in arrays]), "x")
    x = list(map(as_input, arrays, [each.origin for each in inputs], ports))
    floats = [samples for samples in x if samples.dtype.kind == "f"]
    scaled = [samples for samples in floats if samples.stored.dtype.kind in "iu"] or floats
    if not scaled and (scale, offset) != (1, 0):
        raise OptionError("a scale or offset applies to float inputs, and this model has none. Leave it out.")
    return [replace(s, scale=scale, offset=offset) if s in scaled else s for s in x]
