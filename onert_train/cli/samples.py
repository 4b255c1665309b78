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
from onert_train.data.dataset import assemble, assemble_like, augmented
from onert_train.data.images.augmentation import KINDS, parse_kinds
from onert_train.data.split import digests
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count, shortened
from onert_train.training.answers import class_order
from onert_train.training.checkpoints.provenance import was_trained_on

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
        "--split-in-order",
        action="store_true",
        help="hold out the last samples of each class, not random ones",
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
            return _split(data, split, self._arguments)
        validation, inputs = assemble_like(data, part, model)
        field("Validation", f"{validation.x[0].origin}: {count(validation.size, 'sample')}", reason)
        show_cautions(inputs)
        _show_mixed_types(data, validation)
        return data, _without_copies(validation, data)

    def for_evaluation(self, model: ot.Model) -> Dataset:
        data, inputs = assemble(self._opened.main, model, self._opened.preprocessing)
        is_unnamed = bool(data.classes) and data.classes != model.classes and data.class_numbers() is not None
        order = class_order(model, data, options.resources(self._arguments)) if is_unnamed else None
        if order is not None:
            data = assemble(self._opened.main, model.with_classes(order), self._opened.preprocessing)[0]
        show_inputs(inputs, model, self._arguments)
        for labels in self._opened.main.labels():
            if self._opened.main.kind == "sample" or (self._arguments.labels and not labels.names):
                field("Labels", f"{labels.origin}: {shown_type(labels.stored.dtype, labels.stored.shape)}")
            elif self._opened.main.kind == "file" and labels.origin == data.x[0].origin:
                field("Labels", "the folders' names")
            else:
                field("Labels", f"{labels.origin}: a column of {'names' if labels.names else 'numbers'}")
        _show_classes(data, is_unnamed, is_assumed=order is None)
        return data


def _without_copies(validation: Dataset, train: Dataset) -> Dataset:
    """Leave out the held-out samples that are trained on too, since they would flatter the scores."""
    is_copy = np.isin(digests(validation.x), digests(train.x))
    if is_copy.all():
        caution("All of them are in the training data too, so their scores say nothing of new samples.")
    elif is_copy.any():
        caution(f"{np.count_nonzero(is_copy):,} of them are in the training data too, and are left out.")
        return validation.subset(np.flatnonzero(~is_copy))
    return validation


def _for_validation(given: sources.Reading, train: Dataset) -> sources.Reading:
    """A position that meant one column in the training table may mean another here, so names take over."""
    if "columns" in train.preprocessing:
        given["label_column"] = given["ignore_columns"] = None
    return given


def _split(
    data: Dataset, fraction: float | None, arguments: argparse.Namespace
) -> tuple[Dataset, Dataset | None]:
    numbers, seed, in_order = data.class_numbers(), arguments.seed, arguments.split_in_order
    if fraction is None and numbers is not None and len(np.unique(numbers)) == data.size:
        field("Validation", "none", "each class has only one sample")
        return data, None
    if fraction == 0:
        field("Validation", "none")
        return data, None
    try:
        train, held = data.split(fraction or _DEFAULT_SPLIT, seed, in_order=in_order)
    except OptionError as error:
        if fraction is not None:
            raise
        field("Validation", "none")
        caution(f"The result cannot be checked: {error}")
        return data, None
    resumed = arguments.checkpoint if arguments.resume is True else arguments.resume
    if resumed and (seen := was_trained_on(resumed, held.x)).any() and 2 * seen.sum() < held.size:
        # The ends of recordings shift as data is added. More than that is another split, which `fit` refuses.
        rows = np.arange(len(data.x[0].stored)) if data.x[0].rows is None else data.x[0].rows
        is_held = np.isin(rows, np.asarray(held.x[0].rows)[~seen])
        train, held = data.subset(np.flatnonzero(~is_held)), held.subset(np.flatnonzero(~seen))
    how = "from the end" if in_order else "at random"
    kept = (
        "in whole groups"
        if data.groups is not None
        else "with their copies"
        if in_order
        else "with their neighbours"
    )
    field(
        "Validation",
        f"{count(held.size, 'sample')} {how}, {kept}, leaving {train.size:,} to train on",
        "" if fraction else "the data has no test set; --validation-split changes it",
    )
    return train, held


def _show_classes(data: Dataset, is_unnamed: bool, is_assumed: bool) -> None:
    numbers = data.class_numbers()
    if numbers is None:
        return
    counts = np.bincount(numbers, minlength=len(data.classes))
    present = np.flatnonzero(counts).tolist()
    names = data.classes or list(map(str, range(len(counts))))
    shown = [
        f"{f'{number} = ' if is_unnamed else ''}{shortened(names[number])} ({counts[number]:,})"
        for number in present
    ]
    field("Classes", _first(shown))
    if is_unnamed:
        source = "is assumed" if is_assumed else "comes from its answers"
        caution(f"The model does not name its classes, so this order {source}. --class-names changes it.")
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
