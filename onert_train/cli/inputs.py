"""The lines that say how a command's inputs were understood."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

import onert_train as ot
from onert_train.cli.data import reading
from onert_train.cli.display import caution, coloured, field
from onert_train.data import SampleView
from onert_train.data.images.source import ImagePreprocessing
from onert_train.data.kinds import Inputs
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import value_range
from onert_train.ir.errors import FileError
from onert_train.ir.text import shortened
from onert_train.model.metadata import is_same, normalization

_RESIZED = {"stretch": "stretched", "crop": "cropped", "pad": "padded"}
_INDENT, _YELLOW = " " * 12, 3


def show_inputs(inputs: Inputs, model: ot.Model, arguments: argparse.Namespace) -> None:
    used = ImagePreprocessing.of(inputs.preprocessing)
    for x in inputs.x:
        stored = inputs.description or shown_type(x.stored.dtype, x.stored.shape)
        field("Inputs", f"{x.origin}: {stored}{_reshaping(x)}")
    show_cautions(inputs)
    is_given = Preprocessing.parse(reading(arguments)).has_scaling
    steps = _steps(used, has_images=bool(inputs.description and used.resize))
    if steps:
        field(
            "Preprocess",
            ", ".join(steps),
            _scaling_source(model) if used.changes_values and not is_given else "",
        )
    for x in inputs.x if not is_given else ():
        # An export that records no scaling has chosen none: only --scale 1 does that.
        if not used.has_scaling and x.dtype.kind == "f" and (x.stored.dtype.kind in "iu" or used.resize):
            _show_unscaled(x)
        elif x.scale < 1 and x.stored.dtype.kind == "f" and not used.resize and value_range(x.stored)[1] <= 1:
            caution(f"The values of {x.origin} are at most 1. If they are scaled already, add --scale 1.")


def _scaling_source(model: ot.Model) -> str:
    if (own := normalization(model.preprocessing)) is None:
        return "the scaling fills the quantized input's range"
    with suppress(FileError):
        stated = normalization(model.file.convention.read().preprocessing) if model.file.convention else None
        if stated is not None and is_same(own, stated):
            return "from the model's metadata"
    return "saved with the model"


def show_cautions(inputs: Inputs) -> None:
    for text in inputs.cautions:
        caution(text)
    for text in inputs.skipped:  # A caution would be recorded for the report.
        print(_INDENT + coloured(text, _YELLOW))


def _show_unscaled(x: SampleView) -> None:
    low, high = value_range(x.stored)
    if high > 1:
        caution(f"The model gets these values as they are, {low:.10g} to {high:.10g}.")
        caution(
            f"If it expects 0 to 1, add --scale 1/{max(round(high), 255)}. If this is right, --scale 1 says so."
        )


def _steps(used: ImagePreprocessing, has_images: bool) -> list[str]:
    steps = []
    if has_images and used.size and used.resize:
        colours = (used.channel_order or "rgb").upper() if used.channels == 3 else "grey"
        steps.append(f"{colours}, {_RESIZED[used.resize]} to {used.size[0]}x{used.size[1]}")
        if used.bit_depth:
            steps.append(f"16-bit values from 0 to {(1 << used.bit_depth) - 1:,} as 0 to 255")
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


def shown_type(dtype: np.dtype[np.generic], shape: Sequence[int]) -> str:
    return f"{dtype.name}{list(shape)}"
