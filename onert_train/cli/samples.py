"""A command's training and held-out samples."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import onert_train as ot
from onert_train.cli import options
from onert_train.cli.data import reading
from onert_train.cli.display import caution, field
from onert_train.cli.inputs import show_cautions, show_inputs, shown_type
from onert_train.data import Dataset
from onert_train.data import source as sources
from onert_train.data.augmentation import KINDS, parse_kinds
from onert_train.data.dataset import assemble, assemble_like, augmented
from onert_train.ir.errors import OptionError
from onert_train.observers.text import count, shortened

_DEFAULT_SPLIT = 0.1
_CLASSES_SHOWN = 20


def add_arguments(group: argparse._ArgumentGroup) -> None:
    held_out = group.add_mutually_exclusive_group()
    held_out.add_argument(
        "--validation",
        type=Path,
        metavar="FILE",
        help="data to measure on (default: the data's own validation or test set, or else a tenth of it)",
    )
    held_out.add_argument(
        "--validation-split",
        type=options.fraction,
        metavar="F",
        help="hold out this fraction of the training data instead; 0 for none",
    )
    group.add_argument(
        "--augment",
        type=_augmentations,
        default=(),
        metavar="KINDS",
        help=f"change training pictures at random: any of {', '.join(KINDS)}, with commas",
    )


def _augmentations(text: str) -> tuple[str, ...]:
    try:
        return parse_kinds(text)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def open_source(arguments: argparse.Namespace, model: ot.Model) -> Source:
    """Reads or lists the files once. The model may be given another head afterwards."""
    is_for_training = hasattr(arguments, "validation")
    opened = sources.open_source(
        arguments.data,
        model,
        reading(arguments),
        labels=arguments.labels,
        prefers_held_out=not is_for_training,
    )
    return Source(opened, arguments)


class Source:
    """A command's data, before it is matched to a model's outputs."""

    def __init__(self, opened: sources.Source, arguments: argparse.Namespace) -> None:
        self._opened, self._arguments = opened, arguments

    @property
    def classes(self) -> tuple[str, ...]:
        """The names in the data, with class numbers as text. Empty for real values."""
        return self._opened.classes

    def for_training(self, model: ot.Model) -> tuple[Dataset, Dataset | None]:
        data = augmented(self.for_evaluation(model), self._arguments.augment)
        if self._arguments.augment:
            field("Augment", ", ".join(self._arguments.augment), "training samples only, anew in each epoch")
        split, part = self._arguments.validation_split, self._opened.held_out
        reason = "found with the data; --validation changes it"
        if path := self._arguments.validation:
            like = replace(model, preprocessing=data.preprocessing)
            given = _for_validation(reading(self._arguments), data)
            part, reason = sources.open_source(path, like, given, prefers_held_out=True).main, ""
        if split is not None or part is None:
            return _split(data, split, self._arguments.seed)
        validation, inputs = assemble_like(data, part, model)
        field("Validation", f"{validation.x[0].origin}: {count(validation.size, 'sample')}", reason)
        show_cautions(inputs)
        _show_mixed_types(data, validation)
        return data, validation

    def for_evaluation(self, model: ot.Model) -> Dataset:
        data, inputs = assemble(self._opened.main, model, self._opened.preprocessing)
        show_inputs(inputs, model, self._arguments)
        for labels in self._opened.main.labels():
            if self._opened.main.kind == "sample" or self._arguments.labels:
                field("Labels", f"{labels.origin}: {shown_type(labels.stored.dtype, labels.stored.shape)}")
            elif self._opened.main.kind == "file":
                field("Labels", "the folders' names")
            else:
                field("Labels", f"{labels.origin}: a column of {'names' if labels.names else 'numbers'}")
        _show_classes(data, is_assumed=data.classes != model.classes)
        return data


def _for_validation(given: sources.Reading, train: Dataset) -> sources.Reading:
    """A position that meant one column in the training table may mean another here, so names take over."""
    if "columns" in train.preprocessing:
        given["label_column"] = given["ignore_columns"] = None
    return given


def _split(data: Dataset, fraction: float | None, seed: int) -> tuple[Dataset, Dataset | None]:
    reason = ""
    if fraction is None:
        fraction, reason = _DEFAULT_SPLIT, "the data has no test set; --validation-split changes it"
        if (numbers := data.class_numbers()) is not None:
            # A tenth of a small set would miss some classes altogether.
            fraction = max(fraction, np.count_nonzero(np.bincount(numbers) > 1) / data.size)
            if len(np.unique(numbers)) == data.size:
                fraction, reason = 0, "each class has only one sample"
    if not fraction:
        field("Validation", "none", reason)
        return data, None
    train, held = data.split(fraction, seed)
    field(
        "Validation",
        f"{count(held.size, 'sample')} chosen at random, leaving {train.size:,} to train on",
        reason,
    )
    return train, held


def _show_classes(data: Dataset, is_assumed: bool) -> None:
    numbers = data.class_numbers()
    if numbers is None:
        return
    counts = np.bincount(numbers, minlength=len(data.classes))
    present = np.flatnonzero(counts).tolist()
    names = data.classes or list(map(str, range(len(counts))))
    is_assumed = is_assumed and bool(data.classes)
    shown = [
        f"{f'{number} = ' if is_assumed else ''}{shortened(names[number])} ({counts[number]:,})"
        for number in present
    ]
    field("Classes", _first(shown))
    if is_assumed:
        caution("The model does not name its classes, so this order is assumed. Check it, or use --new-head.")
    if absent := [shortened(name) for name, found in zip(data.classes, counts, strict=False) if not found]:
        caution(f"The data has no samples of {_first(absent)}.")


def _first(items: Sequence[str]) -> str:
    rest = len(items) - _CLASSES_SHOWN
    return ", ".join(items[:_CLASSES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _show_mixed_types(train: Dataset, validation: Dataset) -> None:
    """Floats beside integers have often been scaled already."""
    for ours, theirs in zip(train.x, validation.x, strict=True):
        if (ours.stored.dtype.kind == "f") != (theirs.stored.dtype.kind == "f"):
            types = (f"{x.origin} is {x.stored.dtype.name}" for x in (theirs, ours))
            caution(f"{' and '.join(types)}. Check that their values have the same range.")
