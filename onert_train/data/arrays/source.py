"""Finds a model's inputs and labels among the arrays of an .npz, of a folder, or beside a file."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from onert_train.data.arrays.files import StoredArray, is_array_file, list_arrays, stored_array
from onert_train.data.batching import one_array_each
from onert_train.data.classes import Labels
from onert_train.data.files import innermost, visible
from onert_train.data.kinds import Data, Inputs, NoLabelError, Request, Split, Splits
from onert_train.data.matching import as_input, sized_for, tensor_specs
from onert_train.data.naming import Catalogue, Role, SplitName, listed
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import value_range
from onert_train.data.view import SampleView
from onert_train.files.failures import reading
from onert_train.ir.errors import DataError
from onert_train.model.model import Model

_ROLES: tuple[Role, ...] = ("x", "y")
_FOR_TRAINING: tuple[SplitName, ...] = ("train", "", "validation", "test")
_HELD_OUT: tuple[SplitName, ...] = ("validation", "test")
_PIXEL_STD, _NORMALISED = 8, 4  # ImageNet's std is 57 levels, and takes pixels to within 2.7 of 0.


def open_known(request: Request) -> Splits | None:
    """Opens a pair of arrays in memory, or a folder in which an array is named as an input."""
    if isinstance(request.data, tuple):
        return _open_pair(request)
    if not (isinstance(request.data, Path) and request.data.is_dir()):
        return None
    folder, model = innermost(request.data), request.model
    inputs = [each.name for each in tensor_specs(model, "x")] if model else []
    meanings = Catalogue(_list_folder(folder), inputs, []).meanings
    has_input = any(each.role == "x" and is_array_file(folder / name) for name, each in meanings.items())
    return open_arrays(request) if has_input else None


def _open_pair(request: Request) -> Splits:
    """Opens arrays in memory: (x, y), each side as `Trainer.fit` takes it."""

    def side(role: Role, given: Data) -> list[StoredArray]:
        names = [each.name for each in tensor_specs(request.model, role)] if request.model else [str(role)]
        arrays = [np.atleast_1d(each) for each in one_array_each(names, given)]
        if not all(map(len, arrays)):
            raise DataError(f"{role} has no samples")
        origins = [f"{role}[{at}]" if names[1:] else role for at in range(len(names))]
        return [StoredArray(origin, Path(), x.view) for origin, x in zip(origins, arrays, strict=True)]

    return _split(side("x", request.data[0]), side("y", request.data[1]) if request.has_labels else []), None


def open_arrays(request: Request) -> Splits:
    path, labels, model, table = request.data, request.labels, request.model, request.label_table
    arrays = _Arrays(innermost(path) if path.is_dir() else path, model)
    if table or not request.has_labels:
        x = arrays.inputs(_FOR_TRAINING)[1]
        return _split(x, [])._replace(labels=cache(lambda: [table(len(x[0].read()))] if table else [])), None
    split, x = arrays.inputs(
        (*_HELD_OUT, "", "train") if request.prefers_held_out and not labels else _FOR_TRAINING
    )
    y, held_out = arrays.find("y", split), arrays.held_out(split)
    if labels is not None:
        given = _Arrays(labels, model).labels(split)
        # Other labels may mean other classes, which the test set's labels would not share.
        if y is None or [array.identity for array in y] != [array.identity for array in given]:
            held_out = None
        y = given
    if y is None:
        raise arrays.missing("y", "Or name a file of labels with `labels`.")
    return _split(x, y), None if held_out is None else _split(*held_out)


def labels_in(path: Path, model: Model | None) -> list[Labels]:
    return _labels(_Arrays(path, model).labels(""))


def _split(x: list[StoredArray], y: list[StoredArray]) -> Split:
    return Split("sample", partial(_inputs, x), cache(partial(_labels, y)))


def _inputs(stored: list[StoredArray], model: Model, asked: Preprocessing) -> Inputs:
    arrays = [each.read() for each in stored]
    tensors = tensor_specs(sized_for(model, [array.shape for array in arrays]), "x")
    triples = zip(arrays, stored, tensors, strict=True)
    x = [as_input(array, each.origin, tensor, asked.changes_values) for array, each, tensor in triples]
    if asked.scales_like(model.preprocessing):
        for each in x:
            _refuse_normalised(each, asked)
    return Inputs(x, asked)


def _refuse_normalised(x: SampleView, saved: Preprocessing) -> None:
    """Keeps a model's own mean and std, which are for pixels of 0 to 255, off floats that have had them."""
    if (
        x.stored.dtype.kind == "f"
        and x.layout
        and len(x.sample_shape) > 2
        and min(saved.std or [1]) / abs(saved.scale or 1) > _PIXEL_STD
    ):
        low, high = value_range(x.stored)
        if max(-low, high) < _NORMALISED:
            raise DataError(
                f"the model normalises pixels of 0 to 255, but {x.origin} holds {low:.3g} to {high:.3g}. If that is "
                "what the model takes, add `scale=1`. Otherwise give the `scale` and `offset` that make it so."
            )


def _labels(stored: list[StoredArray]) -> list[Labels]:
    return [Labels.of(each.origin, each.read()) for each in stored]


class _Arrays:
    """The arrays of an .npz, of a folder, or of one file and the files beside it."""

    def __init__(self, path: Path, model: Model | None) -> None:
        self._path = path
        self._tensors = {
            role: [each.name for each in tensor_specs(model, role)] if model else [role] for role in _ROLES
        }
        self._arrays = _list_folder(path) if path.is_dir() else list_arrays(path)
        # An array that the user singles out is taken whatever its name.
        self._chosen = next(iter(self._arrays)) if len(self._arrays) == 1 and not path.is_dir() else None
        if self._chosen == path.name:
            self._arrays = _list_folder(path.parent) | self._arrays
        self._catalogue = Catalogue(self._arrays, self._tensors["x"], self._tensors["y"])
        self._family: str | None = None  # That of the inputs, once they are known.

    def inputs(self, splits: Sequence[SplitName]) -> tuple[SplitName, list[StoredArray]]:
        if self._chosen is None:
            meaning = self._catalogue.first_input(splits)
        else:
            meaning = self._catalogue.meanings.get(self._chosen)
        split: SplitName = ""
        if meaning is not None and meaning.role == "x":
            split, self._family = meaning.split, meaning.family
        return split, self._chosen_or_found("x", split)

    def labels(self, split: SplitName) -> list[StoredArray]:
        self._family = ""
        return self._chosen_or_found("y", split if self.find("y", split) else "")

    def find(self, role: Role, split: SplitName) -> list[StoredArray] | None:
        names = None if self._family is None else self._catalogue.find(role, split, self._family)
        return None if names is None else [self._arrays[name] for name in names]

    def held_out(self, trained: SplitName) -> tuple[list[StoredArray], list[StoredArray]] | None:
        for split in () if trained in _HELD_OUT else _HELD_OUT:
            if (x := self.find("x", split)) and (y := self.find("y", split)):
                return x, y
        return None

    def missing(self, role: Role, advice: str = "") -> DataError:
        count = len(self._tensors[role])
        keys = role if count == 1 else ", ".join(f"{role}{position}" for position in range(count))
        holds = "one array" if self._chosen else listed(self._catalogue.names) or "nothing"
        return (NoLabelError if role == "y" else DataError)(
            f"cannot find the {'inputs' if role == 'x' else 'labels'} in {self._path}, which holds {holds}. "
            f"In an .npz or a folder, name them {keys}, or as the model does: "
            f"{', '.join(map(repr, self._tensors[role]))}. {advice}".rstrip()
        )

    def _chosen_or_found(self, role: Role, split: SplitName) -> list[StoredArray]:
        if self._chosen is not None and len(self._tensors[role]) == 1:
            return [self._arrays[self._chosen]]
        if found := self.find(role, split):
            return found
        raise self.missing(role, "Images and tables are read too, but there are none." * self._path.is_dir())


def _list_folder(folder: Path) -> dict[str, StoredArray]:
    with reading(folder):
        return {path.name: stored_array(path) for path in visible(folder) if path.is_file()}
