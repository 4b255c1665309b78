"""Tells what kind of data a path holds, and opens it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from onert_train.data.arrays import source as from_arrays
from onert_train.data.classes import Labels
from onert_train.data.files import Unpacked, contents, innermost
from onert_train.data.images import source as from_images
from onert_train.data.part import Inputs, Split
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.tables import folders as table_folders
from onert_train.data.tables.formats import is_table, is_text
from onert_train.data.tables.source import Tables, table_part
from onert_train.ir.errors import Error, FileError, OptionError
from onert_train.model.model import Model

Data: TypeAlias = Any  # A path or a DataFrame; for labels also a Series, an array or a list.

_FOR_IMAGES = ("resize", "size", "channel_order", "bit_depth")
_FOR_TABLES = (
    "label_column",
    "ignore_columns",
    "group_column",
    "header",
    "decimal",
    "delimiter",
    "encoding",
    "sheet",
)


class Reading(TypedDict, total=False):
    """The keywords that say how to read files. docs/data.md describes them."""

    scale: float | None
    offset: float | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    resize: str | None
    size: int | Sequence[int] | None
    channel_order: str | None
    bit_depth: int | None
    skip_bad: bool | None
    label_column: str | int | None
    ignore_columns: Sequence[str | int] | None
    group_column: str | int | None
    header: bool | None
    decimal: str | None
    delimiter: str | None
    encoding: str | None
    sheet: str | None


class Source(NamedTuple):
    main: Split
    held_out: Split | None
    preprocessing: Preprocessing  # The user's choices, and the model's where the user made none.

    @property
    def classes(self) -> tuple[str, ...]:
        labels = self.main.labels()
        return labels[0].classes if len(labels) == 1 else ()


def open_source(
    data: Data,
    model: Model | None,
    reading: Reading,
    *,
    labels: Data | None = None,
    has_labels: bool = True,
    prefers_held_out: bool = False,
) -> Source:
    """Of the model, only the inputs, the outputs' names and what was saved with it matter."""
    if unknown := sorted(reading.keys() - Reading.__annotations__.keys()):
        raise OptionError(
            f"there is no option {unknown[0]!r}. Choose from {', '.join(Reading.__annotations__)}."
        )
    data, labels = (Path(each) if isinstance(each, str | PathLike) else each for each in (data, labels))
    for each in (data, labels):
        if isinstance(each, Path):
            _require_reachable(each)
    if isinstance(data, Path) and data.suffix.lower() == ".zip" and data.is_file():
        return _unzipped(
            data,
            partial(
                open_source,
                model=model,
                reading=reading,
                labels=labels,
                has_labels=has_labels,
                prefers_held_out=prefers_held_out,
            ),
        )
    given = Preprocessing.parse(reading)
    asked = given.with_defaults(model.preprocessing if model else {})
    # Held-out data may be of another kind than the training data, whose options it is given.
    refuse = partial(_refuse, Reading() if prefers_held_out else reading)
    tables = Tables(model, given, asked, reading)
    if _is_table(data):
        refuse(_FOR_IMAGES, "the data is a table")
        main, held_out = _table(data, labels, tables, has_labels), None
    elif not isinstance(data, Path) or not isinstance(labels, Path | None):
        raise OptionError("the data must be a path or a DataFrame. Give arrays straight to Trainer.fit.")
    else:
        main, held_out = _files(data, labels, tables, refuse, has_labels, prefers_held_out)
    return Source(held_out, None, asked) if prefers_held_out and held_out else Source(main, held_out, asked)


def _files(
    path: Path,
    labels: Path | None,
    tables: Tables,
    refuse: Callable[[Sequence[str], str], None],
    has_labels: bool,
    prefers_held_out: bool,
) -> tuple[Split, Split | None]:
    model = tables.model
    folder = innermost(path) if path.is_dir() else None
    has_arrays = folder and from_arrays.holds_arrays(folder, model)
    if not has_arrays and (images := from_images.find(path)) is not None:
        if labels is None:
            refuse(_FOR_TABLES, f"{path} holds images")
        return from_images.parts(images, labels, has_labels, tables.reading)
    if folder and not has_arrays and (paths := table_folders.find(folder)):
        refuse(_FOR_IMAGES, f"{path} holds tables")
        if labels is None:
            return table_folders.parts(folder, paths, tables, has_labels)
        if len(inputs := [each for each in paths if not each.samefile(labels)]) != 1:
            raise OptionError(
                f"--labels goes with one table, but {path} holds {len(inputs)}. Name it with --data."
            )
        return _table(inputs[0], labels, tables, has_labels), None
    is_labelled_by_table = _is_table(labels)
    if has_labels and not is_labelled_by_table:
        parts = from_arrays.array_parts(folder or path, model, labels, prefers_held_out)
    else:
        read = partial(tables.labels, labels) if is_labelled_by_table else None
        parts = from_arrays.unlabelled_arrays(folder or path, model, read), None
    refuse(_FOR_IMAGES if is_labelled_by_table else (*_FOR_IMAGES, *_FOR_TABLES), f"{path} holds arrays")
    return parts


def _is_table(data: Data | None) -> bool:
    if not isinstance(data, Path):
        return hasattr(data, "itertuples")
    return data.is_file() and (is_table(data) or (from_images.find(data) is None and is_text(data)))


def _table(data: Data, labels: Data | None, tables: Tables, has_labels: bool) -> Split:
    if labels is not None and hasattr(labels, "to_frame"):
        labels = labels.to_frame("label")
    if _is_table(labels):
        return tables.with_labels(data, labels)
    sheet = tables.sheet(data, has_labels and labels is None)
    part = table_part([sheet], sheet.file.name)
    if labels is None:
        return part
    is_file = isinstance(labels, Path)
    found = (
        from_arrays.labels_in(labels, tables.model)
        if is_file
        else [Labels.of("the labels", np.atleast_1d(labels))]
    )
    return part._replace(labels=lambda: found)


def _unzipped(path: Path, opened: Callable[[Path], Source]) -> Source:
    """Opens what a zip holds, under the zip's name. The parts keep the unpacked files for as long as they last."""
    unpacked = Unpacked(path)
    shown = unpacked.shown

    @contextmanager
    def naming_the_zip() -> Iterator[None]:
        try:
            yield
        except Error as error:
            error.args = (shown(str(error)),)
            raise

    def renamed(part: Split) -> Split:
        @naming_the_zip()
        def inputs(model: Model, asked: Preprocessing) -> Inputs:
            found = part.inputs(model, asked)
            return found._replace(
                x=[replace(x, origin=shown(x.origin)) for x in found.x],
                name_of=lambda row: shown(found.name_of(row)),
                description=shown(found.description),
                cautions=list(map(shown, found.cautions)),
                skipped=list(map(shown, found.skipped)),
            )

        def of(labels: Labels) -> Labels:
            return replace(labels, origin=shown(labels.origin), place=lambda row: shown(labels.place(row)))

        return part._replace(inputs=inputs, labels=naming_the_zip()(lambda: list(map(of, part.labels()))))

    with naming_the_zip():
        inside = contents(folder := innermost(unpacked.folder))
        is_one = len(inside) == 1 and inside[0].suffix.lower() != ".zip"
        main, held_out, asked = opened(inside[0] if is_one else folder)
    return Source(renamed(main), held_out and renamed(held_out), asked)


def _require_reachable(path: Path) -> None:
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None


def _refuse(reading: Reading, names: Sequence[str], fact: str) -> None:
    for name in names:
        if reading.get(name) not in (None, (), []):
            flag = "--image-size" if name == "size" else f"--{name.replace('_', '-')}"
            kind = "image files" if name in _FOR_IMAGES else "tables"
            raise OptionError(f"{flag} ({name}=) applies to {kind}, but {fact}. Leave it out.")
