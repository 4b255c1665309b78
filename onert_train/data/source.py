"""Tells what kind of data a path holds, and opens it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict

from onert_train.data import from_arrays, from_images, from_tables
from onert_train.data.part import Part
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.tables import is_table
from onert_train.ir.errors import FileError, OptionError
from onert_train.ir.model import Model

_FOR_IMAGES = ("resize", "size", "channel_order", "bit_depth")
_DIALECT = ("header", "decimal", "delimiter", "encoding")
_FOR_TABLES = ("label_column", "ignore_columns", "group_column", *_DIALECT)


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


class Source(NamedTuple):
    main: Part
    held_out: Part | None
    preprocessing: Preprocessing  # The user's choices, and the model's where the user made none.

    @property
    def classes(self) -> tuple[str, ...]:
        labels = self.main.labels()
        return labels[0].classes if len(labels) == 1 else ()


def open_source(
    path: Path,
    model: Model | None,
    reading: Reading,
    *,
    labels: Path | None = None,
    has_labels: bool = True,
    prefers_held_out: bool = False,
) -> Source:
    """Of the model, only the inputs, the outputs' names and the saved preprocessing matter."""
    if unknown := sorted(reading.keys() - Reading.__annotations__.keys()):
        raise OptionError(
            f"there is no option {unknown[0]!r}. Choose from {', '.join(Reading.__annotations__)}."
        )
    given = Preprocessing.parse(reading)
    asked = given.with_defaults(model.preprocessing if model else {})
    # Held-out data may be of another kind than the training data, whose options it is given.
    refuse = partial(_refuse, Reading() if prefers_held_out else reading)
    for each in filter(None, (path, labels)):
        _require_reachable(each)
    images = None if path.is_dir() and from_arrays.holds_arrays(path, model) else from_images.find(path)
    if images is not None:
        if labels is None:
            refuse(_FOR_TABLES, f"{path} holds images")
        main, held_out = from_images.parts(images, labels, has_labels, reading)
    elif path.is_file() and is_table(path):
        refuse(_FOR_IMAGES, f"{path} is a table")
        dialect = {name: reading.get(name) for name in _DIALECT}
        main = from_tables.table_part(path, model, given, asked, dialect, has_labels and labels is None)
        if labels is not None:
            found = from_arrays.labels_in(labels, model)
            main = main._replace(labels=lambda: found)
        held_out = None
    else:
        if has_labels:
            main, held_out = from_arrays.array_parts(path, model, labels, prefers_held_out)
        else:
            main, held_out = from_arrays.unlabelled_arrays(path, model), None
        refuse((*_FOR_IMAGES, *_FOR_TABLES), f"{path} holds arrays")
    return Source(held_out, None, asked) if prefers_held_out and held_out else Source(main, held_out, asked)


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
