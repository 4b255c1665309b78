"""Cuts a table of time steps into windows, none of which crosses a recording's end or a change of class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple
from zlib import crc32

import numpy as np

from onert_train.data.classes import Labels
from onert_train.data.kinds import Inputs
from onert_train.data.matching import tensor_specs
from onert_train.data.rows import Rows, Windows, picked, stretches, take, value_range
from onert_train.data.tables.reader import Table
from onert_train.ir import FLOAT32, Array, Shape
from onert_train.ir.errors import DataError, OptionError
from onert_train.ir.text import count
from onert_train.ir.types import UNKNOWN, fits, shown
from onert_train.model.model import Model
from onert_train.ops.movement import Reshape

LAYOUTS = ("steps-first", "channels-first")
# Without recordings to hold out, a class is cut into at least so many blocks, each at most so many windows long.
_BLOCKS, _BLOCK_LENGTH = 8, 10


class Cuts(NamedTuple):
    """Where the windows lie among the rows of all the tables."""

    starts: Array
    window: int
    hop: int
    runs: Array  # The first row of each unbroken run, and then the number of rows.

    def labels(self, of_rows: Labels) -> Labels:
        """Gives each window the label of its last step, which is the latest that an application could know."""
        last = self.starts + self.window - 1
        return replace(
            of_rows,
            stored=picked(of_rows.stored, last),
            values=None if of_rows.values is None else picked(of_rows.values, last),
            place=lambda sample: of_rows.place(int(last[sample])),
        )

    @property
    def cautions(self) -> list[str]:
        lengths = np.diff(self.runs)
        if not len(short := lengths[lengths < self.window]):
            return []
        return [f"Left out {short.sum():,} row(s), in {len(short):,} run(s) shorter than a window."]


def cut(
    tables: Sequence[Table], labels: Sequence[Labels], model: Model | None, window: int, hop: int, origin: str
) -> Cuts:
    """Finds the windows. A run ends with its file or group, at a skipped row, and where its class changes."""
    breaks, total = [], 0
    for table in tables:
        gaps = np.searchsorted(table.lines, table.bad_lines)
        breaks += [total + gaps, [total], [] if table.groups is None else total + _changes(table.groups)]
        total += len(table.lines)
    for at, each in enumerate(labels):
        if len(each.stored) != total:
            raise DataError(
                f"{origin} has {total:,} rows, but {each.origin} has {len(each.stored):,} labels. "
                "With `window`, each row needs a label."
            )
        if _are_classes(each, model, at, window):
            breaks.append(_changes(each.stored))
    runs = np.unique(np.concatenate([*breaks, [total]])).astype(np.int64)
    lengths = np.diff(runs)
    if lengths.max() < window:
        raise DataError(
            f"{origin} has no {window:,} rows in a row with the same file, group and class; the longest run has "
            f"{lengths.max():,}. Each row must be one time step, sorted by recording and then by time."
        )
    long = zip(runs[:-1][lengths >= window], runs[1:][lengths >= window], strict=True)
    return Cuts(np.concatenate([np.arange(a, b - window + 1, hop) for a, b in long]), window, hop, runs)


def _are_classes(labels: Labels, model: Model | None, output: int, window: int) -> bool:
    """Tells classes from a measurement, which may change at every step even if it is a whole number."""
    if labels.names is not None and labels.values is None:
        return True
    if not labels.classes:
        return False
    outputs = tensor_specs(model, "y")[output:] if model else []
    if labels.headings or (labels.names is None and outputs and prod(outputs[0].sample_shape) > 1):
        return True
    lengths = np.diff(_changes(labels.stored), prepend=0, append=len(labels.stored))
    is_binary = labels.names is None and value_range(labels.stored) == (0, 1)
    return is_binary or bool(2 * lengths[lengths >= window].sum() > lengths.sum())


def _changes(values: Rows) -> Array:
    """Finds the rows that differ from the one before."""
    found = []
    for part in stretches(values.shape):
        chunk = take(values, slice(part.start, part.stop + 1), values.dtype)
        chunk = chunk.reshape(len(chunk), -1)
        found.append(part.start + 1 + np.flatnonzero((chunk[1:] != chunk[:-1]).any(1)))
    return np.concatenate(found)


def window_shapes(model: Model, window: int, channels: int) -> dict[str, Shape]:
    """Gives the model's sample shape under each layout in which such a window fills it."""
    pattern = model.input_types[0].shape[1:] if model.graph.inputs else ()
    if pattern and UNKNOWN not in pattern:
        pattern = tensor_specs(model, "x")[0].sample_shape
    axes, found = [size for size in pattern if size != 1], {}
    for layout, sizes in zip(LAYOUTS, ((window, channels), (channels, window)), strict=True):
        wanted = [window * channels] if len(axes) == 1 else list(sizes)
        if fits(tuple(wanted), tuple(axes)):
            found[layout] = tuple(1 if size == 1 else wanted.pop(0) for size in pattern)
    return found


def choose_layout(model: Model, window: int, channels: int, asked: str | None) -> str:
    """Chooses among `window_shapes`, of which there must be some."""
    possible, pattern = list(window_shapes(model, window, channels)), shown(model.input_types[0].shape[1:])
    if asked and asked not in possible:
        raise OptionError(f"the model takes {pattern}, so `window_layout` cannot be {asked}. Leave it out.")
    if asked or len(possible) == 1 or 1 in (window, channels):
        return asked or possible[0]
    # A model that takes a flat row may show its order by unfolding it.
    graph = model.graph
    readers = [each for each in graph.operations if graph.inputs[0] in each.inputs]
    if window != channels and len(readers) == 1 and isinstance(readers[0].op, Reshape):
        unfolded = tuple(size for size in graph.operands[readers[0].outputs[0]].type.shape[1:] if size != 1)
        if unfolded in ((window, channels), (channels, window)):
            return LAYOUTS[unfolded[0] == channels]
    raise OptionError(
        f"the model takes {pattern}, which does not show how {window:,} steps of {channels:,} channels are laid out. "
        "Say what your application does: `window_layout='steps-first'` for x y z x y z, "
        "or `window_layout='channels-first'` for x x y y z z."
    )


def windowed(steps: Inputs, cuts: Cuts, labels: Sequence[Labels], files: Mapping[int, str]) -> Inputs:
    """Views the rows as windows. `files` are named by their first rows."""
    [rows], layout = steps.x, steps.preprocessing.as_json()["window_layout"]
    stored = Windows(rows.stored, cuts.starts, cuts.window, layout == "channels-first")
    if steps.groups is None:
        numbers = np.array([crc32(name.encode(errors="replace")) for name in files.values()])
        recordings = numbers[np.searchsorted(list(files), cuts.starts, "right") - 1]
    else:
        recordings = picked(steps.groups, cuts.starts)
    units = _held_out_units(stored, cuts, recordings, labels, are_named=steps.groups is not None)
    return steps._replace(
        x=[replace(rows, stored=stored)],
        name_of=lambda sample: steps.name_of(int(cuts.starts[sample])),
        description=f"{count(len(stored), 'window')} of {cuts.window:,} steps, one every {cuts.hop:,}, "
        f"{layout.replace('-', ' ')}, from {steps.description}",
        cautions=[*steps.cautions, *cuts.cautions],
        groups=units,
    )


def _held_out_units(
    windows: Windows, cuts: Cuts, recordings: Array, labels: Sequence[Labels], are_named: bool
) -> Array:
    """Numbers what is held out together: recordings, or blocks of time where there are none to spare.

    `recordings` has a number for each window. Those that the user has named are cut up only as a last resort.
    """
    classes = np.zeros(len(windows), np.int64)
    if len(labels) == 1 and labels[0].stored.shape[1:] == () and labels[0].classes:
        # Whole numbers that change within a run are measurements.
        codes = labels[0].codes()
        if np.isin(cuts.starts[_changes(codes)], cuts.runs).all():
            classes = codes
    units = recordings.copy()
    members = [np.flatnonzero(classes == each) for each in np.unique(classes)]
    alone = [rows for rows in members if len(np.unique(units[rows])) == 1]
    runs = np.searchsorted(cuts.runs, cuts.starts, "right")
    firsts = np.searchsorted(runs, runs)
    for rows in () if are_named and len(alone) < len(members) else alone:
        size = max(1, min(len(rows) // _BLOCKS, _BLOCK_LENGTH * cuts.window // cuts.hop))
        heads, blocks = np.unique(rows - (rows - firsts[rows]) % size, return_inverse=True)
        # By content, as groups are, so that added recordings move no block to the other side.
        hashes = [crc32(take(windows, slice(head, head + 1), FLOAT32).data) for head in heads.tolist()]
        units[rows] = np.array(hashes)[blocks]
    return units
