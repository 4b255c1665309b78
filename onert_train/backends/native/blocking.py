"""Cuts a GEMM into parts for the threads, and each part into blocks for the caches."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import NamedTuple

from onert_train.backends.native.commands import CACHE_LINE, Level, merged
from onert_train.backends.native.library import Isa
from onert_train.ir.types import ceil_div, round_up

# These follow gemm.h.
IN_PLACE, STAGED, PACKED = range(3)
NEXT_A, NEXT_B, NEXT_OUT, NEXT_PANEL = 1, 2, 4, 8
MAX_BLOCK_ROWS, TILE_ROWS_MULTIPLE = 384, 24
MAX_BLOCK_DEPTH, STAGING_SIZE = 512, 21504
SMALL_BLOCK_DEPTH, SMALL_STAGING_SIZE = 256, 6144
TINY_BLOCK_ROWS, TINY_BLOCK_DEPTH = 48, 64

# In a shallower block, reading and writing the output shows.
MIN_BLOCK_DEPTH = 64
# Factors that are read across their rows crowd each other out of the L1 cache in a deeper block.
STRIDED_DEPTH = 144
# With fewer rows, reading b takes much of the time. With as many as TALL, staging it is a small part.
SHORT, TALL = 64, 160
# For a smaller output, setting up a block takes as long as a shallow one runs.
TINY_OUTPUT = 1024
# A way of the L1 cache is a page, so rows that are so many floats apart fall into the same set.
WAY_SIZE = 1024
CROWDED = 256
# Whole tiles, and an odd number of lines, so that the steps of a staged a fall into all the sets.
STAGED_ROWS = 144


def count(levels: Sequence[Level]) -> int:
    return prod([level[0] for level in levels])


def even(count: int, most: int) -> int:
    """Returns the size of the fewest equal parts that are no larger than `most`."""
    return max(1, ceil_div(count, ceil_div(count, most) or 1))


def panel_width(columns: int, isa: Isa) -> int:
    """Chooses the widest tile but one, which has the most rows, unless that would leave a lone vector."""
    vectors, usual = ceil_div(columns, isa.lanes), isa.tile_vectors - 1
    if vectors % isa.tile_vectors == 0 and vectors % usual:
        return isa.tile_vectors * isa.lanes
    return min(vectors, usual) * isa.lanes


class Parts(NamedTuple):
    """Into how many parts each loop is cut, for the threads."""

    batch: int
    rows: int
    columns: int
    depth: int


def depth_parts(rows: int, columns: int, depth: int, threads: int) -> int:
    """Chooses how to cut the depth of a weight's gradient, so that each thread reads only its own samples.

    Every further part takes an output of scratch, so these must be small beside the factors.
    """
    return max(
        parts
        for parts in _divisors(threads)
        if parts == 1
        or (depth >= parts * MIN_BLOCK_DEPTH and 4 * parts * rows * columns <= depth * (rows + columns))
    )


def _divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


def output_parts(threads: int, batches: int, height: int, breadth: int, grain: int) -> tuple[int, int, int]:
    """Cuts the batch, rows and columns so that the busiest thread has least to compute and to read."""

    def load(parts: tuple[int, int, int]) -> int:
        rows = min(height, ceil_div(height, 4 * parts[1]) * 4)
        columns = min(breadth, ceil_div(breadth, grain * parts[2]) * grain)
        return ceil_div(batches, parts[0]) * (rows * columns + 4 * (rows + columns))

    ways = [(threads // x // y, x, y) for y in _divisors(threads) for x in _divisors(threads // y)]
    return min(ways, key=load)


class Blocking(NamedTuple):
    """The start of a `struct gemm_parameters`."""

    width: int
    block_rows: int
    block_depth: int
    source: int
    fetches: int
    a_pitch: int = 0


class _Part(NamedTuple):
    """One thread's share of a GEMM."""

    height: int
    breadth: int
    length: int
    run: int  # The innermost level of the depth: its size, and its stride in each factor.
    a_step: int
    b_step: int
    a_is_even: bool  # It has one stride along all of the depth.
    b_is_rows: bool  # Its columns are consecutive.
    isa: Isa

    @property
    def b_is_large(self) -> bool:
        return self.length * self.breadth >= self.isa.l2_size // 8

    @property
    def keeps_output(self) -> bool:
        """Tells whether this is like the gradient of a small weight, which stays in the cache."""
        return self.a_step > 1 and self.height * self.breadth <= self.isa.l2_size // 2

    @property
    def rows_in_l1(self) -> int:
        """Counts the rows of b that fill the sets of the L1 cache that a panel falls into."""
        return self.isa.l1_size // max(gcd(self.b_step, WAY_SIZE), CACHE_LINE)

    def fetches(self, is_packed: bool) -> int:
        if self.keeps_output and self.b_is_rows and self.length >= 4 * STRIDED_DEPTH and not is_packed:
            return NEXT_A | NEXT_B
        if self.b_is_large and (is_packed or (self.b_is_rows and self.breadth > 2 * CACHE_LINE)):
            return NEXT_PANEL
        has_room = TALL * self.breadth <= self.isa.l2_size // 2
        return NEXT_A | NEXT_OUT if self.length < MIN_BLOCK_DEPTH and has_room else NEXT_A

    def unpacked_width(self, fetches: int) -> int:
        """Takes the widest tile, which reads a least often, unless whole lines of b or the output matter more."""
        widest = self.isa.tile_vectors * self.isa.lanes
        is_bound = fetches == NEXT_PANEL and (self.height < SHORT or self.length < MIN_BLOCK_DEPTH // 2)
        if self.breadth < 2 * widest or (is_bound and widest % CACHE_LINE):
            return panel_width(self.breadth, self.isa)
        return widest

    def block_depth(self, width: int, fetches: int, is_packed: bool) -> int:
        # Between many rows, a staged panel may outgrow the L1 cache: that saves passes over the output.
        quarters = 5 if self.height > MAX_BLOCK_ROWS // 2 and not is_packed else 3
        most, room = (
            (SMALL_BLOCK_DEPTH, SMALL_STAGING_SIZE)
            if self.isa.has_small_stack
            else (MAX_BLOCK_DEPTH, STAGING_SIZE)
        )
        if self.isa.has_tiny_stack:
            return even(self.length, TINY_BLOCK_DEPTH)
        most = min(most, room // width, max(self.isa.l1_size * quarters // 4 // width, 2 * MIN_BLOCK_DEPTH))
        if not is_packed and (
            self.height * self.breadth <= TINY_OUTPUT or (self.run < MIN_BLOCK_DEPTH and not self.a_is_even)
        ):
            return even(self.length, most)
        if self.keeps_output and not is_packed:
            most = min(most, STRIDED_DEPTH)
        if self.height < (SHORT if fetches & NEXT_B else SHORT // 2) and self.b_is_rows and not is_packed:
            most = min(most, max(MIN_BLOCK_DEPTH, self.rows_in_l1 // 2))
        if fetches & NEXT_B:
            most = min(most, max(MIN_BLOCK_DEPTH, self.isa.l2_size // 3 // (self.height + self.breadth)))
        # Blocks that lie within a run need no tables.
        sizes = range(most, MIN_BLOCK_DEPTH - 1, -1) if self.run < self.length else ()
        return next((size for size in sizes if self.run % size == 0), even(self.length, most))

    def should_stage_a(self, width: int) -> bool:
        is_crowded = self.a_step % CROWDED == 0 and self.length > 2 * self.isa.l1_size // WAY_SIZE
        return is_crowded and self.breadth >= 5 * width and not self.isa.has_small_stack

    def should_stage(self, width: int, block_depth: int) -> bool:
        if self.a_is_even and self.run < block_depth:
            return self.height >= SHORT // 2  # The gradient of a filter then needs no tables.
        is_evicted = 2 * block_depth > self.rows_in_l1
        return abs(self.b_step) > 2 * width and self.height >= (SHORT if is_evicted else TALL)


def blocking(
    rows: Sequence[Level],
    columns: Sequence[Level],
    depth: Sequence[Level],
    parts: Parts,
    is_packed: bool,
    isa: Isa,
) -> Blocking:
    """Keeps a panel of b in the L1 cache, and a block of a in the L2 cache with what is fetched for the next."""
    height, breadth, length = map(ceil_div, map(count, (rows, columns, depth)), parts[1:])
    run, _, a_step, b_step = merged(depth)[-1]
    b_is_rows = merged((size, 0, 0, b) for size, _, _, b in columns) == [(count(columns), 0, 0, 1)]
    a_is_even = len(merged((size, 0, a, 0) for size, _, a, _ in depth)) == 1
    part = _Part(height, breadth, length, run, a_step, b_step, a_is_even, b_is_rows, isa)
    fetches = part.fetches(is_packed)
    width = panel_width(count(columns), isa) if is_packed else part.unpacked_width(fetches)
    a_is_rows = merged((size, 0, a, 0) for size, _, a, _ in rows) == [(count(rows), 0, 1, 0)]
    if a_is_rows and part.should_stage_a(width) and not is_packed:
        block_depth = even(length, STAGING_SIZE // (STAGED_ROWS + width))
        block_rows = round_up(even(height, STAGED_ROWS), TILE_ROWS_MULTIPLE)
        return Blocking(width, block_rows, block_depth, STAGED, fetches, STAGED_ROWS)
    block_depth = part.block_depth(width, fetches, is_packed)
    source = PACKED if is_packed else STAGED if part.should_stage(width, block_depth) else IN_PLACE
    row_size = block_depth * (2 if fetches == NEXT_A and source != STAGED else 1)
    if fetches & NEXT_OUT or (
        source == IN_PLACE and length < MIN_BLOCK_DEPTH and SHORT * breadth < isa.l2_size
    ):
        row_size += breadth
    most = min(
        max(isa.l2_size // 2 // row_size // TILE_ROWS_MULTIPLE, 2) * TILE_ROWS_MULTIPLE,
        TINY_BLOCK_ROWS if isa.has_tiny_stack else MAX_BLOCK_ROWS,
    )
    return Blocking(width, round_up(even(height, most), TILE_ROWS_MULTIPLE), block_depth, source, fetches)
