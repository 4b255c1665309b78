"""What a kind of data is asked, and what it returns. `source.KINDS` lists the kinds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from onert_train.data.classes import Labels
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.view import SampleView
from onert_train.ir import Array
from onert_train.ir.errors import DataError
from onert_train.model.model import Model

Data: TypeAlias = Any  # A path, a DataFrame or arrays (x, y); for labels also a Series, an array or a list.


class NoLabelError(DataError):
    """The data has no labels."""


class Request(NamedTuple):
    data: Data
    labels: Data | None
    model: Model | None
    reading: Mapping[str, Any]  # The user's keywords.
    given: Preprocessing  # Those of them that an export records.
    asked: Preprocessing  # With the model's settings where the user gave none.
    has_labels: bool
    prefers_held_out: bool
    label_table: Callable[[int], Labels] | None = (
        None  # If `labels` is a table: reads it for so many samples.
    )


class Inputs(NamedTuple):
    x: list[SampleView]  # Not yet scaled.
    preprocessing: Preprocessing  # What was asked for, completed by what the reader chose.
    name_of: Callable[[int], str] = str  # A sample's file, line or number.
    description: str = ""  # Of the files, where the stored type says too little.
    cautions: Sequence[str] = ()
    skipped: Sequence[str] = ()  # Lines that name what was left out. They are for the terminal, not a report.
    groups: Array | None = None  # A number for each sample. Equal ones are held out together.
    # Fields, such as boxes and their classes, that are targets as they stand, in place of a label for each output.
    targets: Mapping[str, SampleView] | None = None
    steps: Sequence[str] = ()  # What the reader did to the files, before any scaling.
    path_of: Callable[[int], str] | None = None  # Where an image can be read, which in a zip is not its name.


class Split(NamedTuple):
    """The training or the held-out samples. Nothing large is read until it is asked for."""

    kind: str  # What identifies a sample: "file", "line" or "sample".
    inputs: Callable[[Model, Preprocessing], Inputs]
    labels: Callable[[], list[Labels]]
    medium: str = ""  # Of files: "image" or "sound".


Splits: TypeAlias = tuple[Split, Split | None]  # The main one, and any held-out one that comes with it.


class Kind(NamedTuple):
    name: str  # In the plural.
    open: Callable[[Request], Splits | None]  # Returns None for data of another kind.
    options: Collection[str] = ()  # The keywords that only this kind takes.
    preprocessing: type[Preprocessing] = Preprocessing


def require_one_input(model: Model, what: str) -> None:
    if (count := len(model.graph.inputs)) != 1:
        raise DataError(
            f"{what} can feed one input, but the model has {count}. Save an array for each in an .npz."
        )
