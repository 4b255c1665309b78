"""A user's files as a model's inputs and labels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple, Unpack

import numpy as np

from onert_train.data.audio import augmentation as sounds
from onert_train.data.audio.front_ends import FrontEnd
from onert_train.data.classes import Labels, match_labels, require_binary
from onert_train.data.images import augmentation as images
from onert_train.data.kinds import Data, Inputs, Split
from onert_train.data.matching import NEW_CLASSES, lost_levels, sized_for, tensor_specs
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import Windows
from onert_train.data.source import Reading, open_source
from onert_train.data.split import choose_held_out
from onert_train.data.view import SampleView
from onert_train.ir import Array
from onert_train.ir.errors import DataError, OptionError
from onert_train.model.model import Model
from onert_train.ops.outputs import describe_output


class _Pair(NamedTuple):
    x: list[SampleView]
    y: list[SampleView]


class Dataset(_Pair):
    """The pair (x, y): samples for each of a model's inputs, and its targets, which may be any number of fields."""

    classes: tuple[str, ...] = ()  # In the order of the output. Empty if the classes have only numbers.
    preprocessing: Mapping[str, Any] = MappingProxyType({})  # What a `Model` needs to repeat it.
    groups: Array | None = None  # A number for each sample. `split` keeps equal ones together.
    fields: tuple[str, ...] = ()  # The names of the targets, unless there is one for each output.

    @property
    def targets(self) -> dict[str, SampleView]:
        """Returns the targets that have names."""
        return dict(zip(self.fields, self.y, strict=False))

    @property
    def size(self) -> int:
        return len(self.x[0])

    def class_numbers(self) -> Array | None:
        """Returns each sample's class, if it has exactly one."""
        if len(self.y) != 1 or self.fields:
            return None
        if (width := prod(self.y[0].sample_shape)) != 1:
            return _hot_columns(self.y[0]) if self.y[0].sample_shape[-1] == width else None
        labels = self.y[0][:].reshape(-1)
        return (
            labels.astype(np.int32, copy=False)
            if labels.dtype.kind == "i" or np.isin(labels, (0, 1)).all()
            else None
        )

    def split(self, fraction: float, seed: int = 0, *, in_order: bool = False) -> tuple[Dataset, Dataset]:
        """Returns the rest, and a `fraction` of the samples: random ones, or with `in_order` the last."""
        is_held = choose_held_out(self.x, self.class_numbers(), fraction, seed, self.groups, in_order)
        held = np.flatnonzero(is_held)
        # One NaN would spoil every score. Among the training samples it is refused or skipped, as the user chose.
        spoilt = np.concatenate([held[_not_finite(each.subset(held))] for each in self.x + self.y])
        is_held[spoilt] = False
        if not is_held.any():
            raise DataError(f"{self.x[0].origin} holds NaN or infinity, as in sample {held[0]}. Correct it.")
        plain = self.with_views(*([replace(view, augment=()) for view in side] for side in self))
        return self.apart_from(is_held), plain.subset(np.flatnonzero(is_held))

    def apart_from(self, is_held: Array) -> Dataset:
        """Returns the other samples, without windows that share time steps with the held-out ones."""
        rest, x = np.flatnonzero(~is_held), self.x[0]
        if isinstance(x.stored, Windows):
            rows = np.arange(self.size) if x.rows is None else x.rows
            rest = rest[~x.stored.overlap(rows[rest], rows[is_held])]
            if not len(rest):
                raise OptionError("every window overlaps the held-out ones. Give longer recordings, or more.")
        return self.subset(rest)

    def subset(self, rows: Array) -> Dataset:
        other = self.with_views([x.subset(rows) for x in self.x], [y.subset(rows) for y in self.y])
        other.groups = None if self.groups is None else self.groups[rows]
        return other

    def with_views(self, x: list[SampleView], y: list[SampleView]) -> Dataset:
        """Returns a copy with other views of the samples."""
        other = Dataset(x, y)
        vars(other).update(vars(self))
        return other


def load_data(
    path: Data,
    model: Model,
    *,
    labels: Data | None = None,
    augment: str | Iterable[str] = (),
    **reading: Unpack[Reading],
) -> tuple[Dataset, Dataset | None]:
    """Reads the training data in a file, a folder or a DataFrame, and any validation or test set that comes with it.

    Inputs become `(stored * scale + offset - mean) / std`. What is not given comes from `model.preprocessing`.
    """
    kinds = parse_kinds(augment)
    source = open_source(path, model, reading, labels=labels)
    train = augmented(assemble(source.main, model, source.preprocessing)[0], kinds)
    return train, source.held_out and assemble_like(train, source.held_out, model)[0]


def load_validation(path: Data, model: Model, **reading: Unpack[Reading]) -> Dataset:
    """Reads the data at `path`, taking its validation or test set if it has several splits."""
    source = open_source(path, model, reading, prefers_held_out=True)
    return assemble(source.main, model, source.preprocessing)[0]


def load_inputs(path: Data, model: Model, **reading: Unpack[Reading]) -> list[SampleView]:
    """Reads the inputs at `path`, which need no labels."""
    source = open_source(path, model, reading, has_labels=False)
    return scaled_inputs(source.main, model, source.preprocessing).x


def find_classes(
    path: Data,
    model: Model | None = None,
    *,
    labels: Data | None = None,
    **reading: Unpack[Reading],
) -> tuple[str, ...]:
    """Returns the classes of the training data at `path`, in natural order, with numbers as text."""
    source = open_source(path, model, reading, labels=labels)
    if not source.classes:
        raise DataError(
            f"{source.main.labels()[0].origin}: the labels are not classes. Give each sample a name or whole number."
        )
    return source.classes


def scaled_inputs(split: Split, model: Model, asked: Preprocessing) -> Inputs:
    inputs = split.inputs(model, asked)
    return inputs._replace(x=inputs.preprocessing.scaled(inputs.x))


def assemble(
    split: Split, model: Model, asked: Preprocessing, advice: str = NEW_CLASSES
) -> tuple[Dataset, Inputs]:
    """Returns the split as this model takes it, and what its reader has to say."""
    inputs, labels = scaled_inputs(split, model, asked), split.labels()
    if fault := lost_levels(inputs.x, inputs.preprocessing, model):
        raise OptionError(fault)
    if inputs.targets:
        data = Dataset(inputs.x, list(inputs.targets.values()))
        data.fields, data.classes = tuple(inputs.targets), model.classes
    else:
        data = _labelled(inputs.x, labels, model, advice)
    data.preprocessing, data.groups = inputs.preprocessing.as_json(), inputs.groups
    inputs = inputs._replace(
        cautions=[*inputs.cautions, *(text for each in labels for text in each.cautions)]
    )
    for samples in data.x + data.y:
        if len(samples) != data.size:
            raise DataError(
                f"{data.x[0].origin} has {data.size:,} samples, but {samples.origin} has {len(samples):,}. "
                "Inputs and labels must pair up one to one."
            )
    return data, inputs


def _labelled(x: list[SampleView], labels: list[Labels], model: Model, advice: str) -> Dataset:
    outputs = tensor_specs(sized_for(model, [each.shape for each in x]), "y")
    if len(labels) != len(outputs):
        raise DataError(
            f"{labels[0].origin} has labels for one output, but the model has {len(outputs)}. "
            "Choose one with `outputs` (Model.with_outputs), or give a table's `label_column` a column for each."
        )
    known = model.classes if len(outputs) == 1 else ()
    if len(outputs) == 1 and not known and _is_one_sigmoid(model):
        require_binary(labels[0])
    matched = [
        match_labels(each, output, known, advice) for each, output in zip(labels, outputs, strict=True)
    ]
    data = Dataset(x, [y for y, _ in matched])
    data.classes = matched[0][1]
    return data


def assemble_like(train: Dataset, split: Split, model: Model) -> tuple[Dataset, Inputs]:
    """Returns held-out data, with the classes and preprocessing of the training data."""
    advice = "Held-out data must have no class that the training data lacks: correct it, or remove it."
    data, inputs = assemble(
        split, replace(model, classes=train.classes), Preprocessing.parse(train.preprocessing), advice
    )
    if data.classes != train.classes:
        raise DataError(
            f"{data.y[0].origin} has names for classes that the training data only numbers. Label both alike."
        )
    for samples in data.x + data.y:
        if len(rows := _not_finite(samples)):
            raise DataError(
                f"{samples.origin}: sample {rows[0]} holds NaN or infinity, as {len(rows):,} in all do, "
                "so no score could be measured. Correct or remove them."
            )
    return data, inputs


def parse_kinds(given: str | Iterable[str]) -> tuple[str, ...]:
    words = given.split(",") if isinstance(given, str) else list(given)
    words = [str(word).strip().lower().replace("color", "colour") for word in words if word]
    known = dict.fromkeys((*images.KINDS, *sounds.KINDS))
    for word in () if words == ["none"] else words:
        if word not in known:
            raise OptionError(f"there is no augmentation {word!r}. Choose any of {', '.join(known)}.")
    return tuple(kind for kind in known if kind in words)


def augmented(data: Dataset, kinds: tuple[str, ...]) -> Dataset:
    is_sound = isinstance(data.x[0].transform, FrontEnd)
    medium, known = ("sounds", sounds.KINDS) if is_sound else ("images", images.KINDS)
    if others := [kind for kind in kinds if kind not in known]:
        raise OptionError(
            f"the augmentation {others[0]} is not for {medium}. Choose any of {', '.join(known)}."
        )
    if kinds and is_sound:
        return data.with_views([replace(data.x[0], augment=(partial(sounds.augment, kinds),))], data.y)
    if kinds and not any(map(_is_image, data.x)):
        raise OptionError(f"augmentation is for images, and {data.x[0].origin} holds none. Leave it out.")
    moves = [kind for kind in kinds if kind in images.MOVES]
    if moves and any(sum(size > 1 for size in y.sample_shape) > 1 and not y.follows for y in data.y):
        raise OptionError(
            f"{moves[0]} would move the images but not their labels, which have several axes. "
            "Use only brightness and colour."
        )
    x = [
        replace(x, augment=(partial(images.augment, x.layout, kinds),))
        if kinds and x.layout and _is_image(x)
        else x
        for x in data.x
    ]
    y = [
        replace(y, augment=(partial(y.follows, layout, kinds),))
        if moves and y.follows and (layout := x[0].layout)
        else y
        for y in data.y
    ]
    return data.with_views(x, y)


def _hot_columns(labels: SampleView) -> Array | None:
    """Gives the class of each one-hot row, or None for any other labels."""
    numbers = [np.empty(0, np.int32)]
    for chunk in labels.chunks():
        rows = chunk.reshape(len(chunk), -1)
        if rows.dtype.kind != "f" or not (np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all()):
            return None
        numbers.append(rows.argmax(axis=1).astype(np.int32))
    return np.concatenate(numbers)


def _not_finite(samples: SampleView) -> Array:
    """Finds the samples that hold NaN or infinity."""
    chunks = samples.chunks() if samples.stored.dtype.kind == "f" else ()
    flags = [~np.isfinite(chunk).reshape(len(chunk), -1).all(axis=1) for chunk in chunks]
    return np.flatnonzero(np.hstack(flags) if flags else [])


def _is_one_sigmoid(model: Model) -> bool:
    is_one = prod(tensor_specs(model, "y")[0].sample_shape) == 1
    return is_one and describe_output(model.graph, model.graph.outputs[0]).activation == "sigmoid"


def _is_image(x: SampleView) -> bool:
    # Rows of a table may fill an input of an image's shape.
    return x.layout is not None and len(x.stored.shape) > 2 and min(x.layout[:2]) > 1
