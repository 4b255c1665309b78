"""Turns tables' label columns into labels: one for each output, several values, or several classes at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from onert_train.data.classes import Labels, named_labels
from onert_train.data.matching import tensor_specs
from onert_train.data.naming import ClassIndex, column_key, folded, listed, natural_order
from onert_train.data.rows import Spool, joined, stretches, take
from onert_train.data.tables.label_files import MARKS
from onert_train.data.tables.labels import ColumnLabels, column_labels
from onert_train.data.tables.reader import Table
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import DataError
from onert_train.model.model import Model

_SEPARATORS = ";|,"


def table_labels(
    tables: Sequence[Table],
    origin: str,
    place: Callable[[int], str],
    model: Model | None,
    separator: str | None,
) -> list[Labels]:
    """Joins the tables' labels. A `separator` of None is found from them, and "none" says that there is none."""
    headings = tables[0].label_headings
    each_column = zip(*(table.label_columns for table in tables), strict=True)
    columns = [_joined(parts, origin, place) for parts in each_column]
    if len(columns) == 1:
        separator = separator or _separator(columns[0], model)
        return columns if separator == "none" else [_separated(columns[0], separator)]
    outputs = tensor_specs(model, "y") if model else []
    if len(outputs) < 2:
        return [_stacked(columns, headings)]
    keys, names = list(map(column_key, headings)), [column_key(each.name) for each in outputs]
    if sorted(keys) == sorted(names):
        return [columns[keys.index(name)] for name in names]
    widths = [1 if len(columns) == len(outputs) else prod(each.sample_shape) for each in outputs]
    if sum(widths) != len(columns):
        raise DataError(
            f"{origin} has {len(columns)} label columns, but the model's outputs hold {widths} values. "
            "Give `label_column` a column for each output, or one for each value."
        )
    parts = [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]
    found = [columns[at][0] if len(columns[at]) == 1 else _stacked(columns[at], ()) for at in parts]
    pairs = "; ".join(f"{listed(headings[at])} to {y.name!r}" for at, y in zip(parts, outputs, strict=True))
    caution = f"The label columns go to the outputs in order: {pairs}."
    return [replace(found[0], cautions=[*found[0].cautions, caution]), *found[1:]]


def _joined(parts: Sequence[ColumnLabels], origin: str, place: Callable[[int], str]) -> Labels:
    if len(parts) == 1:
        return column_labels(origin, parts[0], place)
    numbers = [each.numbers for each in parts if each.numbers is not None]
    if len(numbers) == len(parts):
        return Labels(origin, joined(numbers, np.float64), place)
    starts = accumulate((len(each.names) for each in parts), initial=0)
    coded = [
        (each.codes, start) for each, start in zip(parts, starts, strict=False) if each.codes is not None
    ]
    if len(coded) < len(parts):
        raise DataError(
            f"some tables in {origin} have words as labels, and others measurements. Label all alike."
        )
    codes = joined(
        (take(x, at, x.dtype) + start for x, start in coded for at in stretches(x.shape)), np.int32
    )
    return named_labels(origin, [name for each in parts for name in each.names], codes, place)


def _stacked(columns: Sequence[Labels], headings: Sequence[str]) -> Labels:
    """Sets columns of numbers side by side. If all are 0 or 1, their headings are classes."""
    first, stacked, are_marks = columns[0], Spool(FLOAT32), True
    for part in stretches((len(first.stored), len(columns))):
        chunk = np.stack([_numbers(each, part) for each in columns], axis=1)
        are_marks = are_marks and bool(np.isin(chunk, (0, 1)).all())
        stacked.append(chunk)
    stored = stacked.array().reshape(-1, len(columns))
    return Labels(first.origin, stored, first.place, headings=tuple(headings) if are_marks else ())


def _numbers(column: Labels, part: slice) -> Array:
    if column.names is None or column.values is not None:
        return take(column.stored if column.values is None else column.values, part, FLOAT32)
    codes = take(column.stored, part, column.stored.dtype)
    numbers = np.array([MARKS.get(name.lower(), np.nan) for name in column.names], FLOAT32)[codes]
    for row in np.flatnonzero(np.isnan(numbers))[:1]:
        raise DataError(
            f"{column.place(part.start + row)} has the label {column.names[codes[row]]!r}. Several label columns "
            "for one output must hold numbers, or 0 and 1 for classes. Correct it, or give `label_column` one."
        )
    return numbers


def _parts(name: str, separator: str) -> list[str]:
    return [part.strip() for part in name.split(separator) if part.strip()]


def _separator(labels: Labels, model: Model | None) -> str:
    """Takes `walk;talk` for two classes if both occur alone too, or are the model's."""
    names = labels.names if labels.names and labels.values is None else ()
    known = model.classes if model else ()
    classes, alone = ClassIndex(known), ClassIndex([*known, *names])
    for separator in _SEPARATORS:
        lists = (_parts(name, separator) for name in names if name not in classes)
        if any(len(parts) > 1 and all(part in alone for part in parts) for parts in lists):
            return separator
    return ";" if names and model and model.preprocessing.get("multi_label") else "none"


def _separated(labels: Labels, separator: str) -> Labels:
    lists = [_parts(name, separator) for name in labels.classes]
    spellings = {folded(part): part for parts in reversed(lists) for part in parts}
    if not spellings:
        raise DataError(f"{labels.origin} names no class in its label column. Check `label_column`.")
    classes = sorted(spellings.values(), key=natural_order)
    positions, marks = {folded(name): at for at, name in enumerate(classes)}, Spool(np.uint8)
    table, codes = np.zeros((len(lists), len(classes)), np.uint8), labels.codes()
    for code, parts in enumerate(lists):
        table[code, [positions[folded(part)] for part in parts]] = 1
    for part in stretches((len(codes), len(classes))):
        marks.append(table[codes[part]])
    return replace(
        labels,
        stored=marks.array().reshape(-1, len(classes)),
        names=None,
        values=None,
        headings=tuple(classes),
    )
