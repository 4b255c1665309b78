"""Fits a table's rows to a model's input, with the columns in the order that the model learnt them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from math import prod
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, TypeVar

import numpy as np

from onert_train.data.classes import Labels, named_labels
from onert_train.data.kinds import Inputs, NoLabelError, Request, Split, require_one_input
from onert_train.data.matching import sized_for, tensor_specs
from onert_train.data.naming import column_key, listed
from onert_train.data.preprocessing import Preprocessing, setting, several, text, whole
from onert_train.data.rows import FileRows, Rows, joined, small_table_bytes, stretches, take
from onert_train.data.tables import windows
from onert_train.data.tables.columns import Choice, Known, NoColumnError, as_one_text, window_order
from onert_train.data.tables.formats import open_table
from onert_train.data.tables.label_columns import table_labels
from onert_train.data.tables.label_files import read_labels
from onert_train.data.tables.reader import Dialect, Table, read
from onert_train.data.tables.text import EncodingError, TextFile
from onert_train.data.view import SampleView
from onert_train.files.scratch import ScratchFile
from onert_train.ir import FLOAT32, DType, Shape
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.types import UNKNOWN, shown
from onert_train.model.model import Model

T = TypeVar("T")
_LISTED_FAULTS = 5


class TableOptions(TypedDict, total=False):
    label_column: str | int | Sequence[str | int] | None
    ignore_columns: Sequence[str | int] | None
    group_column: str | int | None
    label_separator: str | None
    window: int | None
    hop: int | None
    window_layout: str | None
    header: bool | None
    decimal: str | None
    delimiter: str | None
    encoding: str | None
    sheet: str | None


def _column(value: Any) -> str | int:
    return int(value) if isinstance(value, Integral) else text(value)


def _columns(value: Any) -> str | int:
    return as_one_text(map(_column, value)) if isinstance(value, list | tuple) else _column(value)


@dataclass(frozen=True)
class TablePreprocessing(Preprocessing):
    columns: tuple[str, ...] | None = setting(
        partial(several, text), "a list of names"
    )  # In the model's order.
    label_column: str | int | None = setting(_columns, "a column's name or position, or several")
    label_separator: str | None = setting(text, "what is between the classes in a cell")
    ignore_columns: tuple[str | int, ...] | None = setting(
        partial(several, _column), "a list of names or positions"
    )
    group_column: str | int | None = setting(_column, "a column's name or position")
    encoding: str | None = setting(text, "the name of a text encoding")  # Of tables that are not Unicode.
    window: int | None = setting(partial(whole, 1, 1 << 31), "a whole number above 0")
    hop: int | None = setting(partial(whole, 1, 1 << 31), "a whole number above 0")
    window_layout: str | None = setting(partial(text, choices=windows.LAYOUTS), " or ".join(windows.LAYOUTS))


class Sheet(NamedTuple):
    """A table, and how it was read."""

    file: TextFile
    table: Table
    choice: Choice
    fits: bool


@dataclass(frozen=True)
class Tables:
    """Reads tables for a model."""

    model: Model | None
    given: TablePreprocessing  # What the user chose.
    asked: TablePreprocessing  # With what was saved with the model.
    reading: Mapping[str, Any]

    @staticmethod
    def of(request: Request) -> Tables:
        given, asked = map(TablePreprocessing.of, (request.given, request.asked))
        if not asked.window and (given.hop or given.window_layout):
            raise OptionError("`hop` and `window_layout` need `window`, the number of rows in a sample.")
        return Tables(request.model, given, asked, request.reading)

    @property
    def _dialect(self) -> Dialect:
        return Dialect(*map(self.reading.get, Dialect._fields))

    def sheet(self, source: Any, has_labels: bool) -> Sheet:
        """Takes a path or a DataFrame."""
        return self._decoded(source, self.reading.get("sheet"), partial(self._choose, has_labels))

    def with_labels(self, source: Any, labels: Any) -> Split:
        """Reads a table of inputs, and a table of their labels, which is where any label column is."""
        given, asked = (replace(each, label_column=None) for each in (self.given, self.asked))
        sheet = replace(self, given=given, asked=asked).sheet(source, has_labels=False)
        return self.split([sheet], sheet.file.name, labels=lambda: [self.labels(labels, sheet)])

    def split(
        self,
        sheets: Sequence[Sheet],
        origin: str,
        classes: Sequence[str] = (),
        labels: Callable[[], list[Labels]] | None = None,
    ) -> Split:
        """Joins the tables' rows. Their labels may be elsewhere: a class for each table, or `labels` for each row."""
        tables, window = [sheet.table for sheet in sheets], self.asked.window
        starts = [0, *accumulate(len(table.lines) for table in tables)]

        def place(row: int) -> str:
            at = bisect_right(starts, row) - 1
            return sheets[at].file.place(tables[at].line_of(row - starts[at]))

        def own_labels() -> list[Labels]:
            if classes:
                codes = joined((np.broadcast_to(at, len(x.lines)) for at, x in enumerate(tables)), np.int32)
                is_flat = len({Path(sheet.file.path).parent for sheet in sheets}) == 1
                return [replace(named_labels(origin, classes, codes, place), are_file_names=is_flat)]
            separator = self.asked.label_separator
            return (
                table_labels(tables, origin, place, self.model, separator) if tables[0].label_columns else []
            )

        of_rows = cache(labels or own_labels)
        name_of = place if len(sheets) > 1 else lambda row: str(tables[0].line_of(row))
        rows = partial(_inputs, sheets, origin, name_of)
        if not window:
            return Split("line", rows, of_rows)
        hop = self.asked.hop or max(1, window // 2)
        cuts = cache(lambda: windows.cut(tables, of_rows(), self.model, window, hop, origin))
        of_windows = cache(lambda: list(map(cuts().labels, of_rows())))

        def inputs(model: Model, asked: Preprocessing) -> Inputs:
            steps = rows(model, replace(TablePreprocessing.of(asked), window=window, hop=hop))
            files = [str(Path(*Path(sheet.file.path).parts[-2:])) for sheet in sheets]
            return windows.windowed(steps, cuts(), of_windows(), dict(zip(starts, files, strict=False)))

        return Split("line", inputs, of_windows)

    def labels(self, source: Any, samples: int | Sheet) -> Labels:
        rows = samples if isinstance(samples, int) else samples[:2]
        return self._decoded(
            source, None, lambda file: read_labels(file, self._dialect, self.given.label_column, rows)
        )

    def _decoded(self, source: Any, sheet: str | None, use: Callable[[TextFile], T]) -> T:
        """Applies the model's encoding, which was the training table's, only to a table that is not Unicode."""
        opened = partial(open_table, source, sheet=sheet, decimal=self._dialect.decimal)
        if (
            self.model
            and self.asked.encoding
            and self.asked.encoding == self.model.preprocessing.get("encoding")
        ):
            with suppress(EncodingError):
                return use(opened())
        return use(opened(self.asked.encoding))

    def _takes_y(self, misfits: Sequence[Sheet]) -> bool:
        """Tells whether a column y was taken for the labels, though it is the input that the model lacks."""
        widths = [
            x.table.features.shape[1] + 1
            for x in misfits
            if [*map(str.lower, x.table.label_headings)] == ["y"]
        ]
        return any(_takes(self.model, width, self.asked.window) for width in widths)

    def _choose(self, has_labels: bool, file: TextFile) -> Sheet:
        given, columns, model = self.given, self.asked.columns or (), self.model
        if model and given.group_column == model.preprocessing.get("group_column"):
            given = replace(given, group_column=None)  # Held-out data may lack it.
        known = Known(columns, model.classes if model else ())
        choices, failures, misfits = _choices(given, self.asked, has_labels), [], []
        for choice in choices:
            try:
                table = _respelt(read(file, self._dialect, choice, known), columns)
            except DataError as error:
                # With the label column found by name, another choice could only hide the fault.
                if isinstance(choice.label_column, str) and not _lacks_column(error) and choice == choices[0]:
                    raise
                failures.append(error.with_traceback(None))  # Or it would hold this frame, in a cycle.
                continue
            if _fits(table, choice, given, columns, model, self.asked.window):
                return Sheet(file, table, choice, True)
            misfits.append(Sheet(file, table, choice, False))
            further = [choice._replace(drops_counters=True)] if table.counters else []
            others = set(table.feature_names) - set(columns)
            is_swap = len(others) == 1 and len(table.feature_names) == len(columns)
            if is_swap and given.label_column is None and not _has_positions(choice.ignore_columns):
                # An input has taken the labels' position, and the one column that is left over has them.
                further.append(choice._replace(label_column=others.pop()))
            choices += [each for each in further if each not in choices]
        if has_labels and self.asked.label_column is None and self._takes_y(misfits):
            raise NoLabelError(
                f"{file.path} has only the model's inputs, and no labels. Add a column of them."
            )
        if not misfits:
            # That a remembered column is absent explains the least.
            raise failures.pop(failures.index(min(failures, key=_lacks_column)))
        if _is_doubtful(misfits[0].table, misfits[0].choice, given, columns):
            raise DataError(
                f"{file.path} has other columns than the training table, or another order, so positions may mislead. "
                "Give `label_column` and `ignore_columns` by name."
            )
        return misfits[0]


def _respelt(table: Table, columns: Sequence[str]) -> Table:
    """Renames `Accel X` to the model's `accel_x`, unless that would make two names one."""
    spellings = {column_key(name): name for name in columns}
    names = tuple(spellings.get(column_key(name), name) for name in table.feature_names)
    is_clear = len(spellings) == len(columns) and len(set(names)) == len(names)
    return replace(table, feature_names=names) if is_clear else table


def _has_positions(columns: Sequence[str | int]) -> bool:
    return any(isinstance(column, int) for column in columns)


def _lacks_column(error: DataError) -> bool:
    return isinstance(error, NoColumnError)


def _choices(given: TablePreprocessing, asked: TablePreprocessing, has_labels: bool) -> list[Choice]:
    """Lists choices of columns, the likeliest first. This file may lack some of the training table's."""
    label, ignored = asked.label_column, asked.ignore_columns or ()
    own = Choice(given.label_column, given.ignore_columns or (), has_labels=has_labels)
    own = own._replace(lists_classes=asked.label_separator not in (None, "none"))
    choices = [own._replace(label_column=label, ignore_columns=ignored), own._replace(label_column=label)]
    if not _has_positions(ignored):  # Positions would shift without the labels.
        choices.append(own._replace(ignore_columns=ignored))
    choices.append(own)
    if not has_labels and label is None:
        choices.append(own._replace(ignore_columns=ignored, finds_label=True))
    groups = [asked.group_column, given.group_column]
    return list(dict.fromkeys(each._replace(group_column=group) for each in choices for group in groups))


def _fits(
    table: Table,
    choice: Choice,
    given: TablePreprocessing,
    columns: Sequence[str] | None,
    model: Model | None,
    window: int | None,
) -> bool:
    if columns and set(columns) & set(table.feature_names):
        return set(columns) <= set(table.feature_names) and not _is_doubtful(table, choice, given, columns)
    return _takes(model, table.features.shape[1], window)


def _takes(model: Model | None, width: int, window: int | None) -> bool:
    if model and window:
        return bool(windows.window_shapes(model, window, width))
    return model is None or _sample_shape(model, width) is not None


def _is_doubtful(
    table: Table, choice: Choice, given: TablePreprocessing, columns: Sequence[str] | None
) -> bool:
    """Tells whether a remembered position could have taken the wrong column for the labels."""
    is_remembered = choice.has_labels and isinstance(choice.label_column, int) and given.label_column is None
    if not (is_remembered and columns and set(columns) <= set(table.feature_names)):
        return False
    has_spare = _has_positions(choice.ignore_columns) or len(table.feature_names) > len(columns)
    return has_spare and table.feature_names != tuple(columns)


def _inputs(
    sheets: Sequence[Sheet], origin: str, name_of: Callable[[int], str], model: Model, settings: Preprocessing
) -> Inputs:
    asked = TablePreprocessing.of(settings)
    require_one_input(model, "a table")
    file, table, choice, _ = sheets[0]
    order, cautions = _column_order(file.path, table.feature_names, asked.columns or ())
    width = len(order or table.features[0])
    # Its labels' merged spellings get lines of their own.
    found = table.description.removesuffix("".join(f"; {note}" for note in table.merges))
    layout = None
    if asked.window and (shapes := windows.window_shapes(model, asked.window, width)):
        layout = windows.choose_layout(model, asked.window, width, asked.window_layout)
        shape = shapes[layout]
    elif not asked.window and (whole_row := _sample_shape(model, width)) is not None:
        shape = whole_row
    else:
        counters = f" {' and '.join(table.counters)} may only count the rows." if table.counters else ""
        raise DataError(
            f"{file.path} has {width:,} column(s) of inputs ({found}), but the model takes samples of "
            f"shape {shown(model.input_types[0].shape[1:])}. {_misfit(model, width, asked.window)}{counters}"
        )
    columns = asked.columns
    if order is None and table.feature_names and table.feature_names != columns:
        order, notes = window_order(table.feature_names, () if layout else shape)
        columns = tuple(table.feature_names[at] for at in order or range(width))
        cautions += notes
    cautions += [
        f"The model gets {each}, which seems only to count rows or time. Check that."
        for each in table.counters
    ]
    orders = [order, *(_order_like(each, sheets[0], columns or (), width) for each in sheets[1:])]
    stored = _joined([each.table for each in sheets], orders, origin)
    [tensor] = tensor_specs(sized_for(model, [(len(stored), *shape)]), "x")
    if tensor.dtype.kind != "f":
        _check_whole(
            stored, tensor.dtype, name_of if sheets[1:] else lambda row: file.place(table.line_of(row))
        )
    used = replace(
        asked,
        columns=columns,
        label_column=choice.label_column,
        ignore_columns=tuple(choice.ignore_columns) or None,
        group_column=choice.group_column,
        window_layout=layout,
        others={},
    )
    x = SampleView(stored, origin, tensor.dtype, tensor.sample_shape)
    among = f" in {len(sheets):,} tables" if sheets[1:] else ""
    description = f"{len(x):,} row{'s' * (len(x) != 1)} of {width:,}{among} ({found})"
    groups = [each.table.groups for each in sheets if each.table.groups is not None]
    grouping = joined(groups, np.int64) if len(groups) == len(sheets) else None
    return Inputs([x], used, name_of, description, cautions, _skipped(sheets), grouping)


def _misfit(model: Model, width: int, window: int | None) -> str:
    """Says how a table of this width could fill the model's input."""
    sizes = [size for size in model.input_types[0].shape[1:] if size > 1]
    lengths = [size for size in (*sizes, prod(sizes) // width) if windows.window_shapes(model, size, width)]
    hint = f" If the rows are time steps, give `window={lengths[0]}`." if lengths and lengths[0] > 1 else ""
    if not (hint or window) and len(sizes) == 2 and min(sizes) < width < max(sizes):
        hint = (
            f" If the rows are time steps of {min(sizes)} channels, give `window={max(sizes)}`, and name a column "
            "of recordings as `group_column`."
        )
    if window:
        return (
            f"Windows of {window:,} rows do not fill that: check `group_column` and `ignore_columns`.{hint}"
        )
    return f"Each row must hold one sample's values: check `label_column` and `ignore_columns`.{hint}"


def _skipped(sheets: Sequence[Sheet]) -> list[str]:
    count = sum(len(each.table.bad_lines) for each in sheets)
    faults = [f"  {fault}" for each in sheets for fault in each.table.faults][:_LISTED_FAULTS]
    return [f"Skipped {count:,} bad row(s){', first' * (count > len(faults))}:", *faults] if count else []


def _order_like(sheet: Sheet, first: Sheet, columns: Sequence[str], width: int) -> list[int] | None:
    names = _respelt(sheet.table, columns).feature_names
    order, doubts = _column_order(sheet.file.path, names, columns)
    is_like = not doubts and bool(names) == bool(first.table.feature_names)
    if order is None and not (is_like and sheet.table.features.shape[1] == width):
        raise DataError(
            f"{sheet.file.path} has other columns than {first.file.path}. Give all tables the same."
        )
    return order


def _sample_shape(model: Model, width: int) -> Shape | None:
    """Returns the shape of the first input that a row of this width fills, if there is exactly one."""
    pattern = model.input_types[0].shape[1:] if model.graph.inputs else ()
    if UNKNOWN not in pattern:
        shape = tensor_specs(model, "x")[0].sample_shape if model.graph.inputs else ()
    elif pattern.count(UNKNOWN) == 1:
        shape = tuple(width // abs(prod(pattern)) if size == UNKNOWN else size for size in pattern)
    else:
        return None
    return shape if prod(shape) == width else None


def _column_order(
    path: object, names: Sequence[str], wanted: Sequence[str]
) -> tuple[list[int] | None, list[str]]:
    """Returns where the model's columns are, or None to take them as they come, and any cautions."""
    if not names or not wanted or tuple(names) == tuple(wanted):
        return None, []
    at, known = {name: position for position, name in enumerate(names)}, set(wanted)
    if not known & at.keys():
        return None, [f"The columns are taken in order, though the model knows them as {listed(wanted, 6)}."]
    if missing := [name for name in wanted if name not in at]:
        raise DataError(
            f"{path} has no input column named {listed(missing)}, which the model was trained on. "
            f"Its input columns are {listed(names)}. Rename them, or check `label_column` and `ignore_columns`."
        )
    if len(at) < len(names) or len(known) < len(wanted):
        raise DataError(
            f"{path} has other columns than the model was trained on, and some names occur twice. "
            f"Give it these, in this order: {listed(wanted)}."
        )
    others = [name for name in names if name not in known]
    left_out = f", and {listed(others, 6)} left out" if others else ""
    return [at[name] for name in wanted], [f"The columns are matched to the model's by name{left_out}."]


def _joined(tables: Sequence[Table], orders: Sequence[list[int] | None], origin: str) -> Rows:
    """Gives a file that is read and not mapped, unless the rows are few and in order already."""
    features = tables[0].features
    if list(orders) == [None] and features.nbytes <= small_table_bytes():
        return features

    def chunks() -> Iterator[bytes]:
        for table, order in zip(tables, orders, strict=True):
            for each in stretches(table.features.shape):
                yield take(table.features, each, FLOAT32)[:, order or slice(None)].tobytes()

    shape = (sum(len(table.features) for table in tables), len(orders[0] or features[0]))
    file = ScratchFile(origin, prod(shape) * FLOAT32.itemsize).extend(chunks())
    return FileRows(file, 0, FLOAT32, shape, origin)


def _check_whole(stored: Rows, dtype: DType, place: Callable[[int], str]) -> None:
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # Beyond 2**24, the table's float32 has rounded them.
    low, high = max(limits[0], 1 - (1 << 24)), min(limits[1], (1 << 24) - 1)
    for each in stretches(stored.shape):
        chunk = take(stored, each, FLOAT32)
        if len(wrong := np.argwhere((chunk != np.floor(chunk)) | (chunk < low) | (chunk > high))):
            row, column = wrong[0]
            raise DataError(
                f"{place(each.start + row)} holds {chunk[row, column]:g}, but the model's "
                f"{dtype.name} input takes a table's whole numbers from {low:,} to {high:,}. Correct that row."
            )
