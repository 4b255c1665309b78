"""What every kind of data has in common, before it is matched to a model's outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onert_train.data.classes import Labels
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.view import SampleView
from onert_train.ir import Array
from onert_train.ir.errors import DataError
from onert_train.model.model import Model


class Inputs(NamedTuple):
    x: list[SampleView]  # Not yet scaled.
    preprocessing: Preprocessing  # What was asked for, completed by what the reader chose.
    name_of: Callable[[int], str] = str  # A sample's file, line or number.
    description: str = ""  # Of the files, where the stored type says too little.
    cautions: Sequence[str] = ()
    skipped: Sequence[str] = ()  # Lines that name what was left out. They are for the terminal, not a report.
    groups: Array | None = None  # A number for each sample. Equal ones are held out together.


class Split(NamedTuple):
    """The training or the held-out samples. Nothing large is read until it is asked for."""

    kind: str  # What identifies a sample: "file", "line" or "sample".
    inputs: Callable[[Model, Preprocessing], Inputs]
    labels: Callable[[], list[Labels]]


def require_one_input(model: Model, what: str) -> None:
    if (count := len(model.graph.inputs)) != 1:
        raise DataError(
            f"{what} can feed one input, but the model has {count}. Save an array for each in an .npz."
        )
