"""Fits a table's rows to a model's input, with the columns in the order that the model learnt them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.matching import ports, sized_for
from onert_train.data.naming import listed
from onert_train.data.part import Inputs, Part, require_one_input
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import SMALL_BYTES, FileRows, Rows, spooled, stretches, take
from onert_train.data.tables import Table, read_table
from onert_train.data.tables.columns import NoColumnError
from onert_train.data.view import SampleView
from onert_train.ir import FLOAT32, DType, Shape
from onert_train.ir.errors import DataError
from onert_train.ir.model import Model
from onert_train.ir.types import UNKNOWN, shown


class _Choice(NamedTuple):
    """Which columns are not inputs."""

    label_column: str | int | None
    ignore_columns: tuple[str | int, ...]
    has_labels: bool
    group_column: str | int | None = None


def table_part(
    path: Path,
    model: Model | None,
    given: Preprocessing,
    asked: Preprocessing,
    dialect: Mapping[str, Any],
    has_labels: bool,
) -> Part:
    """`given` is what the user chose, and `asked` includes what was saved with the model."""
    choices, failures, misfits = _choices(given, asked, has_labels), [], []
    for choice in choices:
        try:
            table = _respelt(read_table(path, **choice._asdict(), **dialect), asked.columns or ())
        except DataError as error:
            # With the label column found by name, another choice could only hide the fault.
            if isinstance(choice.label_column, str) and not _lacks_column(error) and choice == choices[0]:
                raise
            failures.append(error)
            continue
        if _fits(table, choice, given, asked.columns, model):
            return _part(path, table, choice)
        misfits.append((table, choice))
        others = [name for name in table.feature_names if name not in (asked.columns or ())]
        is_swap = len(others) == 1 and len(table.feature_names) == len(asked.columns or ())
        if is_swap and given.label_column is None and not _has_positions(choice.ignore_columns):
            # An input has taken the labels' position, and the one column that is left over has them.
            moved = choice._replace(label_column=others[0])
            choices += [] if moved in choices else [moved]
    if not misfits:
        raise min(failures, key=_lacks_column)  # That a remembered column is absent explains the least.
    table, choice = misfits[0]
    if _is_doubtful(table, choice, given, asked.columns):
        raise DataError(
            f"{path} has other columns than the training table, or another order, so positions may mislead. "
            "Give --label-column and --ignore-columns by name."
        )
    return _part(path, table, choice)


def _respelt(table: Table, columns: Sequence[str]) -> Table:
    """With `Accel X` as the model's `accel_x`, unless that would make two names one."""
    spellings = {_folded(name): name for name in columns}
    names = tuple(spellings.get(_folded(name), name) for name in table.feature_names)
    is_clear = len(spellings) == len(columns) and len(set(names)) == len(names)
    return replace(table, feature_names=names) if is_clear else table


def _folded(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").split())


def _has_positions(columns: Sequence[str | int]) -> bool:
    return any(isinstance(column, int) for column in columns)


def _lacks_column(error: DataError) -> bool:
    return isinstance(error, NoColumnError)


def _choices(given: Preprocessing, asked: Preprocessing, has_labels: bool) -> list[_Choice]:
    """The likeliest first. This file may lack columns that the model's training table had, such as labels."""
    label, ignored = asked.label_column, asked.ignore_columns or ()
    own = _Choice(given.label_column, given.ignore_columns or (), has_labels)
    choices = [_Choice(label, ignored, has_labels), own._replace(label_column=label)]
    if not _has_positions(ignored):  # Positions would shift without the labels.
        choices.append(own._replace(ignore_columns=ignored))
    choices.append(own)
    if not has_labels and label is None:
        choices.append(_Choice(None, ignored, has_labels=True))
    groups = [asked.group_column, given.group_column]
    return list(dict.fromkeys(each._replace(group_column=group) for each in choices for group in groups))


def _fits(
    table: Table, choice: _Choice, given: Preprocessing, columns: Sequence[str] | None, model: Model | None
) -> bool:
    if columns and set(columns) & set(table.feature_names):
        return set(columns) <= set(table.feature_names) and not _is_doubtful(table, choice, given, columns)
    return model is None or _sample_shape(model, table.features.shape[1]) is not None


def _is_doubtful(table: Table, choice: _Choice, given: Preprocessing, columns: Sequence[str] | None) -> bool:
    """Whether a remembered position could have taken the wrong column for the labels."""
    is_remembered = choice.has_labels and isinstance(choice.label_column, int) and given.label_column is None
    if not (is_remembered and columns and set(columns) <= set(table.feature_names)):
        return False
    has_spare = _has_positions(choice.ignore_columns) or len(table.feature_names) > len(columns)
    return has_spare and table.feature_names != tuple(columns)


def _part(path: Path, table: Table, choice: _Choice) -> Part:
    def place(row: int) -> str:
        return f"{path}, line {table.line_of(row)}"

    labels = []
    if table.numeric_labels is not None:
        labels = [Labels(path.name, table.numeric_labels, place)]
    elif table.labels is not None:
        labels = [Labels(path.name, table.labels, place, table.label_names)]
    return Part("line", partial(_inputs, path, table, choice), lambda: labels)


def _inputs(path: Path, table: Table, choice: _Choice, model: Model, asked: Preprocessing) -> Inputs:
    require_one_input(model, "a table")
    order, cautions = _column_order(path, table.feature_names, asked.columns or ())
    stored = _columns(table, order, str(path))
    width = stored.shape[1]
    if (shape := _sample_shape(model, width)) is None:
        raise DataError(
            f"{path} has {width:,} column(s) of inputs ({table.description}), but the model takes samples of "
            f"shape {shown(model.input_types[0].shape[1:])}. Each row must hold one sample's values: "
            "check --label-column and --ignore-columns."
        )
    [tensor] = ports(sized_for(model, [(len(stored), *shape)]), "x")
    if tensor.dtype.kind != "f":
        _check_whole(path, table, stored, tensor.dtype)
    is_named_as_saved = order is not None or not table.feature_names
    used = Preprocessing(
        scale=asked.scale,
        offset=asked.offset,
        mean=asked.mean,
        std=asked.std,
        columns=asked.columns if is_named_as_saved else table.feature_names,
        label_column=choice.label_column,
        ignore_columns=choice.ignore_columns or None,
        group_column=choice.group_column,
    )
    x = SampleView(stored, path.name, tensor.dtype, tensor.sample_shape)
    description = f"{len(x):,} row{'s' * (len(x) != 1)} of {width:,} ({table.description})"
    return Inputs([x], used, lambda row: str(table.line_of(row)), description, cautions, (), table.groups)


def _sample_shape(model: Model, width: int) -> Shape | None:
    """The shape of the first input that a row of this width fills, if there is exactly one."""
    pattern = model.input_types[0].shape[1:] if model.graph.inputs else ()
    if UNKNOWN not in pattern:
        shape = ports(model, "x")[0].sample_shape if model.graph.inputs else ()
    elif pattern.count(UNKNOWN) == 1:
        shape = tuple(width // abs(prod(pattern)) if size == UNKNOWN else size for size in pattern)
    else:
        return None
    return shape if prod(shape) == width else None


def _column_order(
    path: Path, names: Sequence[str], wanted: Sequence[str]
) -> tuple[list[int] | None, list[str]]:
    """Where the model's columns are, or None to take them as they come; and what the user should know."""
    if not names or not wanted or tuple(names) == tuple(wanted):
        return None, []
    at, known = {name: position for position, name in enumerate(names)}, set(wanted)
    if not known & at.keys():
        return None, [f"The columns are taken in order, though the model knows them as {listed(wanted, 6)}."]
    if missing := [name for name in wanted if name not in at]:
        raise DataError(
            f"{path} has no input column named {listed(missing)}, which the model was trained on. "
            f"Its input columns are {listed(names)}. Rename them, or check --label-column and --ignore-columns."
        )
    if len(at) < len(names) or len(known) < len(wanted):
        raise DataError(
            f"{path} has other columns than the model was trained on, and some names occur twice. "
            f"Give it these, in this order: {listed(wanted)}."
        )
    others = [name for name in names if name not in known]
    left_out = f", and {listed(others, 6)} left out" if others else ""
    return [at[name] for name in wanted], [f"The columns are matched to the model's by name{left_out}."]


def _columns(table: Table, order: list[int] | None, origin: str) -> Rows:
    """In a file that is read and not mapped, unless they are few and in order already."""
    features = table.features
    if order is None and features.nbytes <= SMALL_BYTES:
        return features
    columns = slice(None) if order is None else order
    chunks = (take(features, each, FLOAT32)[:, columns].tobytes() for each in stretches(features.shape))
    shape = (len(features), len(order or features[0]))
    with spooled(chunks, prod(shape) * FLOAT32.itemsize, origin) as file:
        return FileRows(file, 0, FLOAT32, shape, origin)


def _check_whole(path: Path, table: Table, stored: Rows, dtype: DType) -> None:
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # Beyond 2**24, the table's float32 has rounded them.
    low, high = max(limits[0], 1 - (1 << 24)), min(limits[1], (1 << 24) - 1)
    for each in stretches(stored.shape):
        chunk = take(stored, each, FLOAT32)
        if len(wrong := np.argwhere((chunk != np.floor(chunk)) | (chunk < low) | (chunk > high))):
            row, column = wrong[0]
            raise DataError(
                f"{path}, line {table.line_of(each.start + row)} holds {chunk[row, column]:g}, but the model's "
                f"{dtype.name} input takes a table's whole numbers from {low:,} to {high:,}. Correct that row."
            )
