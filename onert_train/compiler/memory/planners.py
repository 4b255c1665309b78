"""Planners: each gives every block an offset, so that blocks that are live together do not overlap."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from math import inf
from typing import TypeAlias

import numpy as np

from onert_train.compiler.liveness import Block, live_bytes

_MOST_ROUNDS, _MOST_PLACEMENTS = 100, 20_000


Planner: TypeAlias = Callable[[Sequence[Block]], list[int]]


def bump(blocks: Sequence[Block]) -> list[int]:
    """Never reuses memory: the plan to compare others with."""
    return list(accumulate((block.size for block in blocks), initial=0))[:-1]


def first_fit(blocks: Sequence[Block]) -> list[int]:
    """Places the blocks in the order of their first use, each in the lowest gap among the live ones."""
    return _lowest_fit(blocks, sorted(range(len(blocks)), key=lambda index: blocks[index].first))


def weighted_interval_colouring(blocks: Sequence[Block]) -> list[int]:
    """Places the largest blocks first, each as low as its placed neighbours allow."""
    return _lowest_fit(blocks, sorted(range(len(blocks)), key=lambda index: -blocks[index].size))


def squeeze(blocks: Sequence[Block]) -> list[int]:
    """Starts as WIC does, and then again and again gives the block that ends highest an earlier turn.

    It takes up to a hundred times as long, and mostly reaches the peak of live bytes.
    """
    from random import Random

    live = live_bytes(blocks, max((block.last for block in blocks), default=0) + 1)
    order = sorted(range(len(blocks)), key=lambda index: -blocks[index].size)
    best, least, chance = list[int](), inf, Random(0)
    for _ in range(min(_MOST_ROUNDS, 1 + _MOST_PLACEMENTS // len(blocks)) if blocks else 0):
        offsets = _lowest_fit(blocks, order)
        top = max(order, key=lambda index: offsets[index] + blocks[index].size)
        if (end := offsets[top] + blocks[top].size) < least:
            best, least = offsets, end
        if least == live.max():
            break
        turn = order.index(top)
        order.insert(chance.randrange(turn + 1), order.pop(turn))  # A fixed rule would go round in circles.
    return best


def _lowest_fit(blocks: Sequence[Block], order: Iterable[int]) -> list[int]:
    offsets = [0] * len(blocks)
    # The placed blocks by rising offset, as rows of start, end, first and last.
    placed = np.empty((4, len(blocks)), np.int64)
    for count, index in enumerate(order):
        size, first, last = blocks[index]
        starts, ends, firsts, lasts = placed[:, :count]
        neighbours = ((firsts <= last) & (lasts >= first)).nonzero()[0]
        floors = np.concatenate(([0], np.maximum.accumulate(ends[neighbours])))
        gaps = (starts[neighbours] - floors[:-1] >= size).nonzero()[0]
        offset = offsets[index] = int(floors[gaps[0] if len(gaps) else -1])
        at = starts.searchsorted(offset)
        placed[:, at + 1 : count + 1] = placed[:, at:count]
        placed[:, at] = offset, offset + size, first, last
    return offsets


PLANNERS: dict[str, Planner] = {
    "wic": weighted_interval_colouring,
    "firstfit": first_fit,
    "bump": bump,
    "squeeze": squeeze,
}
