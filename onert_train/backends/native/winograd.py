"""Plans and lowers the three passes of a convolution by Winograd's method, where it is faster than a GEMM."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from onert_train.backends.native.blocking import panel_width
from onert_train.backends.native.commands import CACHE_LINE, Command, Site, integers
from onert_train.backends.native.gemm import add_partial_sums
from onert_train.backends.native.library import Isa
from onert_train.ir import Op, Shape
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops.convolution import Conv2D, Conv2DFilterGradient, Conv2DInputGradient

# These follow winograd.h.
POINTS, PLANES, TILE_ROWS = 6, 36, 6
SIZES = ((3, 3), (5, 5))
# The tiles in a band, and the depth of a block.
BANDS, BLOCK_DEPTHS = (6, 12, 24, 54), (16, 32, 64)
# In floats: the scratch that each thread may add to twice the filter's size, and all of it on a small device.
MAX_PART_SIZE, SMALL_SCRATCH = 153600, 49152
# A filter that is not packed, and whose rows are this long, is read along them: down a panel, each tap would be in
# another page. A span has about so many floats in each plane.
LONG_ROW, SPAN_SIZE = 256, 2048
# Cycles to take a vector of a tile or of a filter to its planes, and back.
TILE_CYCLES, FILTER_CYCLES = (160, 230), (90, 150)
RAGGED_CYCLES = 120  # More, for a vector that the channels do not fill.
# Starting and ending a tile of products costs as much as this many steps of its depth.
TILE_STEPS = 5
# The share of the peak that a GEMM reaches with one vector of columns, and with more.
DIRECT_EFFICIENCY = (0.6, 0.9)
# What planes as large as the L2 cache cost by crowding it.
SIZE_PENALTY = 0.1
# With fewer, a GEMM fills its vectors and the transforms do not.
MIN_CHANNELS = 8


class Problem(NamedTuple):
    """A pass in the kernel's terms. The first image has `depth` channels, and the second has `columns`."""

    op: Conv2D | Conv2DInputGradient | Conv2DFilterGradient
    first: Shape
    second: Shape

    @property
    def is_filter_gradient(self) -> bool:
        return isinstance(self.op, Conv2DFilterGradient)

    @property
    def size(self) -> int:
        return self.op.window.size[0]

    @property
    def depth(self) -> int:
        return self.first[3]

    @property
    def columns(self) -> int:
        return self.second[3]

    @property
    def filter_size(self) -> int:
        return self.size**2 * self.depth * self.columns

    @property
    def tiled(self) -> Shape:
        """Returns the image that the tiles cover without overlap."""
        return self.first if self.is_filter_gradient else self.second

    @property
    def grid(self) -> tuple[int, int, int]:
        images, height, width, _ = self.tiled
        side = POINTS + 1 - self.size
        return images, ceil_div(height, side), ceil_div(width, side)


class Winograd(NamedTuple):
    problem: Problem
    band: int  # The tiles that go through the planes at once.
    block_depth: int
    width: int  # Of a panel.
    span: int  # The panels that take each block of the depth in turn.
    keeps: bool  # Whether the whole filter's planes stay from one band to the next.
    tile_parts: int  # Each thread takes a part of the tiles, and a part of the columns.
    column_parts: int

    @property
    def own_columns(self) -> int:
        return ceil_div(self.problem.columns, self.width * self.column_parts) * self.width

    @property
    def planes(self) -> tuple[int, int, int]:
        """Returns the floats in a plane of each kind: an odd number of lines, to spread them over the cache."""
        rows = round_up(self.band, 2)
        sizes = rows * self.block_depth, rows * self.width, self.block_depth * self.width
        deep, panel, taps = ((ceil_div(size, CACHE_LINE) | 1) * CACHE_LINE for size in sizes)
        return deep, panel, taps

    @property
    def part_size(self) -> int:
        (deep, panel, taps), blocks = self.planes, ceil_div(self.problem.depth, self.block_depth)
        kept = blocks * self.own_columns // self.width if self.keeps else 1
        return PLANES * (blocks * deep + self.span * panel + kept * taps)

    @property
    def partials(self) -> range:
        """Returns where the later parts' gradients of the filter lie in the scratch."""
        start, size = self.tile_parts * self.column_parts * self.part_size, self.problem.filter_size
        return range(start, start + (self.tile_parts - 1) * size * self.problem.is_filter_gradient, size)

    @property
    def scratch_size(self) -> int:
        return self.partials.stop

    def cycles(self, lanes: int) -> float:
        """Estimates the time of the busiest thread, at two multiply-adds of a vector each cycle."""
        problem, is_gradient = self.problem, self.problem.is_filter_gradient
        tiles = ceil_div(prod(problem.grid), self.tile_parts)
        bands, vectors = ceil_div(tiles, self.band), ceil_div(min(self.own_columns, problem.columns), lanes)
        steps = self.band if is_gradient else min(self.block_depth, problem.depth)
        products = PLANES * (tiles + (bands if self.keeps else 0) + tiles % 2) / 2 * (1 + TILE_STEPS / steps)
        taps = FILTER_CYCLES[is_gradient] * (1 if self.keeps else bands) + 9 * len(self.partials)
        images = TILE_CYCLES[0] * ceil_div(problem.depth, lanes) + TILE_CYCLES[not is_gradient] * vectors
        images += RAGGED_CYCLES * sum(channels % lanes > 0 for channels in (problem.depth, problem.columns))
        return (products + taps) * problem.depth * vectors + tiles * images

    def commands(self, site: Site) -> Iterator[Command]:
        assert site.scratch is not None
        problem, (a, b) = self.problem, site.whole_inputs()
        size, depth, columns = problem.size, problem.depth, problem.columns
        (top, _), (left, _) = problem.op.window.padding
        if isinstance(problem.op, Conv2D):
            kernel, origins = "winograd", [(-top, -left), (0, 0)]
            taps = self.width, depth * self.width, size**2 * depth * self.width  # As `Pack` left them.
        elif isinstance(problem.op, Conv2DInputGradient):
            kernel, origins = "winograd", [(top + 1 - size, left + 1 - size), (0, 0)]
            taps, b = (size**2 * columns, -columns, self.width), (b[0], (size**2 - 1) * columns)
        else:
            kernel, origins = "winograd_filter_gradient", [(0, 0), (-top, -left)]
            taps, a, b = (size**2 * columns, columns, self.width), b, a
        words: list[int] = []
        for shape, origin in zip((problem.first, problem.second), origins, strict=True):
            words += *shape[1:3], prod(shape[1:]), prod(shape[2:]), shape[3], *origin
        words += size, *problem.grid[1:], prod(problem.grid), depth, columns, *taps
        parameters = site.post_ops + integers(*words, *self[1:], *self.planes, self.part_size)
        work = PLANES * prod(problem.grid) * (depth + columns)
        yield Command(kernel, [(site.scratch, 0), *site.with_post_ops(a, b)], parameters, work, writes=2)
        if partials := self.partials:
            yield add_partial_sums(
                (site.out, 0), (site.scratch, partials.start), partials.step, len(partials)
            )


def _plans(problem: Problem, isa: Isa, threads: int) -> Iterator[Winograd]:
    tiles, width = prod(problem.grid), panel_width(problem.columns, isa)
    is_wide = problem.columns >= LONG_ROW and not isinstance(problem.op, Conv2D)
    for sharing in range(1, min(threads, ceil_div(problem.columns, width)) + 1):
        tile_parts = min(threads // sharing, tiles)
        own = ceil_div(tiles, tile_parts)
        for band, depth in product(BANDS, BLOCK_DEPTHS):
            blocks = ceil_div(problem.depth, depth)
            depth = round_up(ceil_div(problem.depth, blocks), isa.lanes)
            band = min(round_up(ceil_div(own, ceil_div(own, band)), TILE_ROWS), own)
            span = (
                min(ceil_div(problem.columns, width * sharing), SPAN_SIZE // (band * width)) if is_wide else 1
            )
            for keeps in {False, band < own}:
                yield Winograd(problem, band, depth, width, max(span, 1), keeps, tile_parts, sharing)


@lru_cache(256)
def plan(
    op: Op, inputs: tuple[Shape, ...], output: Shape, isa: Isa, threads: int, direct_scratch: int
) -> Winograd | None:
    """Returns the fastest plan for `op`, if the method applies and pays."""
    assert isinstance(op, Conv2D | Conv2DInputGradient | Conv2DFilterGradient)
    window = op.window
    if (op.groups, window.stride, window.dilation) != (1, (1, 1), (1, 1)) or window.size not in SIZES:
        return None
    problem = Problem(op, *(inputs[::-1] if isinstance(op, Conv2DFilterGradient) else (inputs[0], output)))
    channels = min(problem.depth, problem.columns) if problem.is_filter_gradient else problem.depth
    if channels < MIN_CHANNELS or not prod(problem.first) * prod(problem.second):
        return None

    def fits(each: Winograd) -> bool:
        if isa.has_small_stack:
            return each.scratch_size <= min(direct_scratch, SMALL_SCRATCH)
        return each.scratch_size <= threads * MAX_PART_SIZE + 2 * problem.filter_size

    def cost(each: Winograd) -> float:
        return each.cycles(isa.lanes) * (1 + SIZE_PENALTY * min(each.part_size / isa.l2_size, 1))

    best = min(filter(fits, _plans(problem, isa, threads)), key=cost, default=None)
    vectors = ceil_div(problem.columns, isa.lanes)
    products = prod(problem.tiled[:3]) * problem.size**2 * problem.depth * vectors
    return best if best and cost(best) < products / 2 / threads / DIRECT_EFFICIENCY[vectors > 1] else None
