"""The flags that name a command's data, and the lines that say how it was understood."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

import onert_train as ot
from onert_train.cli import options
from onert_train.cli.display import caution, field
from onert_train.data import Dataset, SampleView
from onert_train.data import source as sources
from onert_train.data.augmentation import KINDS, parse_kinds
from onert_train.data.dataset import assemble, assemble_like, augmented
from onert_train.data.part import Inputs
from onert_train.data.preprocessing import RESIZES, Preprocessing
from onert_train.data.rows import value_range
from onert_train.ir.errors import OptionError
from onert_train.observers.text import count, shortened

_DEFAULT_SPLIT = 0.1
_CLASSES_SHOWN = 20
_RESIZED = {"stretch": "stretched", "crop": "cropped", "pad": "padded"}


def add_arguments(parser: argparse.ArgumentParser, training: bool) -> None:
    group = add_input_arguments(parser, "a folder with a folder of images for each class")
    group.add_argument(
        "--labels", type=Path, metavar="FILE", help="(default: found in the data, or beside it)"
    )
    if not training:
        return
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


def add_input_arguments(parser: argparse.ArgumentParser, images: str) -> argparse._ArgumentGroup:
    """The flags that `reading` looks at, and --data. Returns the group of --data."""
    data = parser.add_argument_group("data")
    data.add_argument(
        "--data",
        type=Path,
        required=True,
        metavar="FILE",
        help=f"{images}; a CSV or TSV table; an .npz, .npy or IDX file, or a folder of .npy or IDX files",
    )
    group = parser.add_argument_group("preprocessing (default: as saved with the model, or else none)")
    group.add_argument(
        "--scale", type=options.positive, metavar="X", help="multiply inputs by this, such as 1/255"
    )
    group.add_argument("--offset", type=options.number, metavar="X", help="then add this")
    group.add_argument(
        "--mean", type=_numbers, metavar="X,...", help="then subtract this, or one for each channel"
    )
    group.add_argument(
        "--std", type=_numbers, metavar="X,...", help="then divide by this, or one for each channel"
    )
    group.add_argument(
        "--resize", choices=RESIZES, help="how images get the model's shape (default: stretch)"
    )
    group.add_argument(
        "--image-size", dest="size", type=_size, metavar="HxW", help="for a model that leaves it open"
    )
    group = parser.add_argument_group("tables (default: found from the file)")
    group.add_argument(
        "--label-column", type=_column, metavar="WHICH", help="its name, or its position from 0"
    )
    group.add_argument(
        "--ignore-columns",
        type=_columns,
        metavar="WHICH",
        help="names or positions to leave out, with commas",
    )
    group.add_argument(
        "--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns"
    )
    group.add_argument(
        "--delimiter", type=_delimiter, metavar="CHAR", help="between cells, such as ';' or tab"
    )
    group.add_argument("--decimal", choices=(".", ","), metavar="CHAR", help="the decimal mark, '.' or ','")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252")
    return data


def _numbers(text: str) -> list[float]:
    return list(map(options.number, options.names(text)))


def _size(text: str) -> list[int]:
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size such as 224, or a height and width as in 96x128"
        )
    return list(map(int, sides))


def _column(text: str) -> str | int:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _columns(text: str) -> list[str | int]:
    return [_column(name) for name in options.names(text) if name]


def _delimiter(text: str) -> str:
    return "\t" if text in ("tab", "\\t") else text


def _augmentations(text: str) -> tuple[str, ...]:
    try:
        return parse_kinds(text)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def reading(arguments: argparse.Namespace) -> sources.Reading:
    given = {name: getattr(arguments, name) for name in sources.Reading.__annotations__}
    return cast(sources.Reading, given)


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
        for text in inputs.cautions:
            caution(text)
        _show_mixed_types(data, validation)
        return data, validation

    def for_evaluation(self, model: ot.Model) -> Dataset:
        data, inputs = assemble(self._opened.main, model, self._opened.preprocessing)
        show_inputs(inputs, model, self._arguments)
        for labels in self._opened.main.labels():
            if self._opened.main.kind == "sample" or self._arguments.labels:
                field("Labels", f"{labels.origin}: {_type(labels.stored.dtype, labels.stored.shape)}")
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


def show_inputs(inputs: Inputs, model: ot.Model, arguments: argparse.Namespace) -> None:
    used = inputs.preprocessing
    for x in inputs.x:
        stored = inputs.description or _type(x.stored.dtype, x.stored.shape)
        field("Inputs", f"{x.origin}: {stored}{_reshaping(x)}")
    for text in inputs.cautions:
        caution(text)
    is_given = Preprocessing.parse(reading(arguments)).has_scaling
    is_saved = not is_given and Preprocessing().with_defaults(model.preprocessing).has_scaling
    reason = "saved with the model" if is_saved else "the scaling fills the quantized input's range"
    steps = _steps(used, has_images=bool(inputs.description and used.resize))
    if steps:
        field("Preprocess", ", ".join(steps), reason if used.changes_values and not is_given else "")
    for x in inputs.x if not is_given else ():
        # A model that remembers its preprocessing, and no scaling, was trained on the values as they are.
        if (
            not (used.has_scaling or model.preprocessing)
            and x.stored.dtype.kind in "iu"
            and x.dtype.kind == "f"
        ):
            _show_unscaled(x)
        elif x.scale < 1 and x.stored.dtype.kind == "f" and value_range(x.stored)[1] <= 1:
            caution(f"The values of {x.origin} are at most 1. If they are scaled already, add --scale 1.")


def _show_unscaled(x: SampleView) -> None:
    low, high = value_range(x.stored)
    if high > 1:
        caution(f"The model gets these values as they are, {low} to {high}.")
        caution(f"If it expects 0 to 1, add --scale 1/{max(high, 255)}. If this is right, --scale 1 says so.")


def _steps(used: Preprocessing, has_images: bool) -> list[str]:
    steps = []
    if has_images and used.size and used.resize:
        colours = "RGB" if used.channels == 3 else "grey"
        steps.append(f"{colours}, {_RESIZED[used.resize]} to {used.size[0]}x{used.size[1]}")
    if used.scale and used.scale != 1:
        steps.append(f"divided by {1 / used.scale:g}" if used.scale < 1 else f"times {used.scale:g}")
    if used.offset:
        steps.append(f"{'plus' if used.offset > 0 else 'minus'} {abs(used.offset):g}")
    for action, values in (("minus the mean", used.mean), ("divided by the std", used.std)):
        if values:
            steps.append(f"{action} {shortened(','.join(f'{value:g}' for value in values))}")
    return steps


def _reshaping(x: SampleView) -> str:
    ours, theirs = (sum(size > 1 for size in shape) for shape in (x.stored.shape[1:], x.sample_shape))
    if ours == theirs:
        return ""
    return (
        ", flattened row by row" if ours > theirs else f"; each row fills {list(x.sample_shape)} in row order"
    )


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


def _type(dtype: np.dtype[np.generic], shape: Sequence[int]) -> str:
    return f"{dtype.name}{list(shape)}"
