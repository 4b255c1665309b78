"""Turns labels, which may be names, into what a model's output is compared with."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

import numpy as np

from onert_train.data.batching import TensorSpec, distinct_texts
from onert_train.data.matching import NEW_CLASSES, as_labels, counting_from_one
from onert_train.data.naming import ClassIndex, folded, listed, natural_order
from onert_train.data.rows import Rows, Spool, joined, stretches, take
from onert_train.data.view import SampleView
from onert_train.ir import FLOAT32, FLOAT64, INT32, Array
from onert_train.ir.errors import DataError
from onert_train.ops.outputs import without_axis

_LISTED_MERGES = 5


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels for one output, as the files have them."""

    origin: str
    stored: Rows  # Positions in `names`, or else the labels themselves.
    place: Callable[[int], str]  # Where a sample is, for messages.
    names: tuple[str, ...] | None = None
    values: Rows | None = None  # Names such as 1.5 as numbers, for an output that takes values.
    cautions: Sequence[str] = ()
    headings: tuple[
        str, ...
    ] = ()  # The class of each column of 0 and 1. A sample may have any number of them.
    are_file_names: bool = False  # The names are only those of one folder's tables.

    @staticmethod
    def of(origin: str, stored: Rows) -> Labels:
        """Takes an array of numbers, or of one text for each sample."""
        place = partial("{}: sample {}".format, origin)
        if stored.dtype.kind in "biuf":
            return Labels(origin, stored, place)
        if prod(stored.shape[1:]) != 1:
            raise DataError(f"{origin} has several texts for each sample. Give each sample one class.")
        return named_labels(origin, *distinct_texts(stored[:], origin), place)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """Returns the names, or whole numbers or one-hot columns as text. It is empty for other values."""
        if self.names is not None or self.headings:
            return self.names or self.headings
        width = prod(self.stored.shape[1:])
        numbers: set[float] = set()
        for each in stretches(self.stored.shape):
            chunk = take(self.stored, each, FLOAT64).reshape(-1, width)
            if not (np.isfinite(chunk) & (chunk == np.floor(chunk))).all():
                return ()
            if width > 1 and not ((chunk >= 0).all() and (chunk.sum(axis=1) == 1).all()):
                return ()
            numbers.update(np.unique(chunk).tolist() if width == 1 else range(width))
        return tuple(str(int(number)) for number in sorted(numbers))

    @cached_property
    def is_multi_label(self) -> bool:
        """Tells whether some sample has several classes, or none."""
        chunks = (take(self.stored, each, FLOAT32) for each in stretches(self.stored.shape))
        return bool(self.headings) and any((chunk.sum(axis=1) != 1).any() for chunk in chunks)

    def codes(self) -> Array:
        """Returns each sample's position in `classes`."""
        if self.names is not None:
            return self.stored[:]
        return np.searchsorted(np.array(self.classes, FLOAT64), self.stored[:].reshape(-1))


def named_labels(origin: str, texts: Sequence[str], codes: Array, place: Callable[[int], str]) -> Labels:
    """Merges the spellings of each class under the commonest. `codes` are positions in `texts`."""
    counts, spellings = np.zeros(len(texts), np.int64), dict[str, str]()
    for each in stretches(codes.shape):
        counts += np.bincount(take(codes, each, codes.dtype), minlength=len(texts))
    for code in np.argsort(-counts, kind="stable").tolist():
        spellings.setdefault(folded(texts[code]), texts[code].strip())
    names = sorted(spellings.values(), key=natural_order)
    ranks = {folded(name): rank for rank, name in enumerate(names)}
    merged = [text for text in dict.fromkeys(texts) if text.strip() != spellings[folded(text)]]
    cautions = [
        f"Read the label {text!r} as {spellings[folded(text)]!r}." for text in merged[:_LISTED_MERGES]
    ]
    ranked = np.array([ranks[folded(text)] for text in texts], INT32)
    stored = joined((ranked[take(codes, each, codes.dtype)] for each in stretches(codes.shape)), INT32)
    return Labels(origin, stored, place, tuple(names), cautions=cautions)


def class_count(output: TensorSpec) -> int:
    """Counts the classes of an output: a single unit has two. Returns 0 if it is not one row of scores."""
    units = prod(output.sample_shape)
    return max(units, 2) if output.sample_shape[output.class_axis :][:1] in ((), (units,)) else 0


def match_labels(
    labels: Labels, output: TensorSpec, known: Sequence[str], advice: str = NEW_CLASSES
) -> tuple[SampleView, tuple[str, ...]]:
    """Returns the labels for this output, and the names of its classes if they have any. `known` are the model's."""
    if labels.headings:
        return _match_marks(labels, output, tuple(known), advice)
    count = class_count(output)
    known = tuple(known) if len(known) == count else ()
    takes_values = prod(output.sample_shape) == 1 or not count
    if (
        labels.values is not None
        and takes_values
        and not all(map(ClassIndex(known).__contains__, labels.classes))
    ):
        labels = replace(labels, stored=labels.values, names=None)
    if labels.names is None and not (known and prod(labels.stored.shape[1:]) == 1 and labels.classes):
        return as_labels(labels.stored, labels.origin, output, labels.place), known
    names = labels.classes
    if not count:
        raise DataError(
            f"{labels.origin} gives each sample one class, but the model's output {output.name!r} has the "
            f"shape {list(output.sample_shape)}. Choose a row of class scores with `outputs`."
        )
    if not known and not all(0 <= _number(name) < count for name in names):
        if len(names) != count:
            raise DataError(
                f"{labels.origin} has {len(names):,} class(es), {listed(names)}, but the model has {count:,} "
                f"and no names for them. {advice}"
            )
        known = names
    numbers = np.array(class_numbers(labels, known, count, advice), INT32)[labels.codes()]
    if prod(output.sample_shape) == 1:
        return SampleView(numbers, labels.origin, FLOAT32, output.sample_shape), known
    return SampleView(
        numbers, labels.origin, INT32, without_axis(output.sample_shape, output.class_axis)
    ), known


def _match_marks(
    labels: Labels, output: TensorSpec, known: tuple[str, ...], advice: str
) -> tuple[SampleView, tuple[str, ...]]:
    """Puts columns of 0 and 1 in the order of the model's classes."""
    units, names = prod(output.sample_shape), labels.headings
    known = known if len(known) == units else names
    positions = [ClassIndex(known).find(name, labels.origin) for name in names]
    if len(known) != units or min(positions) < 0:
        has = listed(known) if len(known) == units else f"{units:,} and no names for them"
        raise DataError(f"{labels.origin} has the classes {listed(names)}, but the model has {has}. {advice}")
    marks = Spool(np.uint8)
    for each in stretches((len(labels.stored), units)):
        chunk = take(labels.stored, each, labels.stored.dtype)
        ordered = np.zeros((len(chunk), units), np.uint8)
        ordered[:, positions] = chunk
        marks.append(ordered)
    return SampleView(marks.array().reshape(-1, units), labels.origin, FLOAT32, output.sample_shape), known


def class_numbers(labels: Labels, known: tuple[str, ...], count: int, advice: str) -> list[int]:
    """Returns the class number for each of the labels' classes."""
    index = ClassIndex(known)
    # Among classes called 3, 5 and 8, the label 1 is a mistake and not the second class.
    takes_numbers = all(_number(name) in (-1, number) for number, name in enumerate(known))
    found = [index.find(name, labels.origin) for name in labels.classes]
    numbers = [
        _number(name) if at < 0 and takes_numbers else at
        for name, at in zip(labels.classes, found, strict=True)
    ]
    if unknown := [code for code, number in enumerate(numbers) if not 0 <= number < count]:
        codes = labels.codes()
        row = int(np.isin(codes, unknown).argmax())
        if min(numbers) >= 1 and max(numbers) == count:
            advice = f"{counting_from_one(count)} {advice}"
        raise DataError(
            f"{labels.place(row)} has the class {labels.classes[codes[row]]!r}, "
            f"but the model's classes are {listed(known)}. {advice}"
        )
    return numbers


def require_binary(labels: Labels) -> None:
    """Checks the labels of a single sigmoid, whose two classes R and MATLAB would number 1 and 2."""
    if labels.names is None and (others := [name for name in labels.classes if name not in ("0", "1")]):
        row = int((labels.codes() == labels.classes.index(others[0])).argmax())
        advice = f"Name its two classes in order, as in `class_names={list(labels.classes)}`."
        advice = counting_from_one(2) if labels.classes == ("1", "2") else advice
        raise DataError(
            f"{labels.place(row)} has the label {others[0]}, but the model's sigmoid needs 0 or 1. "
            f"{advice if len(labels.classes) == 2 else NEW_CLASSES}"
        )


def _number(name: str) -> int:
    return int(name) if re.fullmatch(r"[0-9]{1,9}", name) else -1
