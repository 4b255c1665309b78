"""The arena as a picture for the terminal. Each kind has a letter, so that it needs no colour."""

from __future__ import annotations

from itertools import groupby

import numpy as np

from onert_train.cli.display import coloured
from onert_train.ir import Array
from onert_train.ir.text import size
from onert_train.observers.arena import Kind, Layout

_COLUMNS, _ROWS, _MARGIN = 68, 12, 10
# The letter, and the number of a terminal's colour.
_MARKS = {
    Kind.ACTIVATION: ("#", 4),
    Kind.RECOMPUTED: ("R", 2),
    Kind.GRADIENT: ("g", 1),
    Kind.WEIGHT_GRADIENT: ("w", 3),
    Kind.SCRATCH: ("s", 5),
    Kind.PACKED: ("=", 6),
}
_LEAST_FILLED = 0.35


def show(layout: Layout) -> None:
    labels = {0: size(layout.nbytes), _ROWS - 1: "0"}
    for number, row in enumerate(_cells(layout)):
        runs = (_marked(kind, len(list(run))) for kind, run in groupby(row))
        print(f"{labels.get(number, ''):>{_MARGIN}} |{''.join(runs)}".rstrip())
    print(" " * _MARGIN, _time_axis(layout))
    print(" " * _MARGIN, "  ".join(f"{_marked(kind, 1)} {kind.value}" for kind in layout.kinds))


def _marked(kind: Kind | None, length: int) -> str:
    return " " * length if kind is None else coloured(_MARKS[kind][0] * length, _MARKS[kind][1])


def _cells(layout: Layout) -> list[list[Kind | None]]:
    """The kind that fills most of each cell, from the top row down."""
    kinds = list(Kind)
    filled = np.zeros((_ROWS, _COLUMNS, len(kinds)))
    for block in layout.blocks:
        rows = _overlaps(block.address / layout.nbytes, (block.address + block.nbytes) / layout.nbytes, _ROWS)
        filled[..., kinds.index(block.kind)] += np.outer(rows, _overlaps(block.start, block.stop, _COLUMNS))
    return [
        [kinds[cell.argmax()] if cell.sum() >= _LEAST_FILLED else None for cell in row]
        for row in filled[::-1]
    ]


def _overlaps(start: float, stop: float, cells: int) -> Array:
    """The share of each of so many equal parts of 0 to 1 that lies between `start` and `stop`."""
    return np.diff(np.clip(np.arange(cells + 1), start * cells, stop * cells))


def _time_axis(layout: Layout) -> str:
    axis = ""
    for name, _, stop in layout.sections:
        width = round(stop * _COLUMNS) - len(axis)
        # The last name may run past the picture.
        if len(name) + 3 <= width or stop == 1:
            axis += "+" + f" {name} ".center(width - 1, "-")
        elif width > 0:
            axis += "+".ljust(width, "-")
    return axis.rstrip()
