"""Reads from a header such as `ax_0,ay_0,ax_1,ay_1` in which order a row holds a window's values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import numpy as np

from onert_train.ir import Shape


def grid_of(names: Sequence[str]) -> tuple[int, int] | None:
    """Gives the sizes of the slow and the fast axis, if the names pair every channel with every step."""
    pieces = [re.split(r"([0-9]+)", name) for name in names]
    for field in range(1, min(map(len, pieces), default=0), 2):
        steps = [each[field] for each in pieces]
        channels = ["#".join(each[:field] + each[field + 1 :]) for each in pieces]
        for slow, fast in ((steps, channels), (channels, steps)):
            outer, inner = dict.fromkeys(slow), dict.fromkeys(fast)
            is_full = min(len(outer), len(inner)) > 1 and len(outer) * len(inner) == len(names)
            if is_full and list(zip(slow, fast, strict=True)) == [(a, b) for a in outer for b in inner]:
                return len(outer), len(inner)
    return None


def window_order(names: Sequence[str], shape: Shape) -> tuple[list[int] | None, list[str]]:
    """Returns the columns in the order of a sample of this shape, or None if they have it; and what to say."""
    leading = set(accumulate([size for size in shape if size != 1][:-1], mul))
    if not leading or not (grid := grid_of(names)):
        return None, []
    if grid[0] == grid[1] and grid[0] in leading:
        return None, [
            f"The model's input is square, so it is assumed to start with {names[0]!r}, {names[1]!r}."
        ]
    if grid[0] in leading or grid[1] not in leading:
        return None, []
    order: list[int] = np.arange(len(names)).reshape(grid).T.ravel().tolist()
    start = f"{names[order[0]]!r}, {names[order[1]]!r}"
    return order, [
        f"The columns are transposed to the model's order of axes, {list(shape)}: {start} and so on."
    ]
