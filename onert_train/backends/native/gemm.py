"""Plans the GEMM kernel's tiles and blocks, and lowers matmuls to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from onert_train.backends.native.commands import (
    Command,
    Level,
    Site,
    Tensor,
    integers,
    loop,
    lowers,
    merged,
    strides,
)
from onert_train.backends.native.fused import LatePack, Order, Pack, StridedMatMul
from onert_train.backends.native.library import Isa
from onert_train.ir import Op, Shape, TensorType
from onert_train.ir.types import ceil_div
from onert_train.ops.convolution import Conv2D
from onert_train.ops.matmul import MatMul

# These follow gemm.h.
IN_PLACE, STAGED, PACKED = range(3)
BY_BATCH, BY_ROWS, BY_COLUMNS = range(3)
MAX_BLOCK_ROWS, MAX_BLOCK_DEPTH, SPILL_ROWS = 384, 256, 48
PANEL_SIZE, STAGED_A_SIZE, TILE_ROWS_MULTIPLE = 6144, 18432, 24

# In floats: a block of a and the output fit in a small L2 cache, and a larger b is not expected there.
BLOCK_SIZE = 131072
CACHED_SIZE = 65536
# With fewer rows, rearranging b costs more than it saves; likewise for a.
MANY_ROWS = 48
MANY_PANELS = 6
# With this many, packing b for a single GEMM is a small part of it.
ROWS_FOR_LATE_PACKING = 256
# A staged block of a is shallow, so that it has enough rows to pay for staging b.
STAGED_A_DEPTH = 128
# Steps of this many floats leave half of the cache's sets unused.
LONG_STRIDE = 32
MULTIPLY_ADDS_PER_MOVE = 8


def _count(levels: Sequence[Level]) -> int:
    return prod([level[0] for level in levels])


def panel_width(columns: int, isa: Isa) -> int:
    """Chooses the widest tile but one, which has the most rows, unless that would leave a lone vector."""
    vectors, usual = ceil_div(columns, isa.lanes), isa.tile_vectors - 1
    if vectors % isa.tile_vectors == 0 and vectors % usual:
        return isa.tile_vectors * isa.lanes
    return min(vectors, usual) * isa.lanes


def packing(op: Op, inputs: tuple[TensorType, ...], isa: Isa) -> Pack | None:
    """Returns how to pack the second input of `op`, if its columns lie apart and it is worth it."""
    if type(op) is Conv2D:
        return Pack(op.groups, panel_width(inputs[1].shape[0] // op.groups, isa))
    if type(op) is MatMul and op.transpose_b and inputs[1].rank == 2:
        columns, depth = inputs[1].shape
        if inputs[0].size // depth >= MANY_ROWS:
            return Pack(1, panel_width(columns, isa))
    return None


@lowers(Pack, LatePack)
def pack(op: Pack, site: Site) -> Iterator[Command]:
    parameters = integers(op.groups, site.shapes[0][0] // op.groups, site.out_shape[2], op.width)
    yield Command("pack", [(site.out, 0), *site.whole_inputs()], parameters, 4 * prod(site.out_shape))


def _cost(rows: Sequence[Level], columns: Sequence[Level], depth: int, operand: int, isa: Isa) -> float:
    """Estimates the cycles for a GEMM whose columns come from this operand: 2 for a, 3 for b."""
    height, width = _count(rows), _count(columns)
    vectors = ceil_div(width, isa.lanes)
    cycles = depth * vectors * max(height, 8 / min(vectors, 2)) * (0.5 if vectors > 1 else 0.6)
    inner = merged((level[0], 0, 0, level[operand]) for level in columns)[-1]
    if inner[3] != 1 or (inner[0] < width and inner[0] % isa.lanes):
        cycles += depth * vectors * isa.lanes
    if merged((level[0], level[1], 0, 0) for level in columns)[-1][1] != 1:
        cycles += 1.5 * height * width * ceil_div(depth, MAX_BLOCK_DEPTH)
    return cycles


def _exchanged(levels: Sequence[Level]) -> list[Level]:
    return [(size, out, b, a) for size, out, a, b in levels]


class Blocking(NamedTuple):
    """The start of a `struct gemm_parameters`."""

    width: int
    block_rows: int
    block_depth: int
    source: int
    stages_a: bool
    prefetches: bool


def _blocking(
    rows: Sequence[Level], columns: Sequence[Level], depth: Sequence[Level], site: Site
) -> Blocking:
    height, breadth, length = _count(rows), _count(columns), _count(depth)
    _, _, a_step, b_step = merged(depth)[-1]
    # As in the gradient of a weight, where both factors are read across their rows.
    a_is_transposed = merged((size, 0, a, 0) for size, _, a, _ in rows) == [(height, 0, 1, 0)]
    width, widest = panel_width(breadth, site.isa), site.isa.tile_vectors * site.isa.lanes
    if a_is_transposed and not site.packed and breadth % widest == 0:
        width = widest
    # Rows that lie far apart fall into few sets of the cache, and evict each other.
    stages_a = a_is_transposed and a_step >= LONG_STRIDE and breadth >= MANY_PANELS * width
    stages_a &= not site.isa.has_small_stack
    source = PACKED if site.packed else IN_PLACE
    if not site.packed and height >= MANY_ROWS and abs(b_step) > 4 * width:
        source = STAGED
    deepest = min(STAGED_A_DEPTH if stages_a else MAX_BLOCK_DEPTH, PANEL_SIZE // width)
    block_depth = max(1, ceil_div(length, ceil_div(length, deepest) or 1))
    block_rows = MAX_BLOCK_ROWS
    if stages_a:
        block_rows = STAGED_A_SIZE // block_depth // TILE_ROWS_MULTIPLE * TILE_ROWS_MULTIPLE
    elif source != STAGED:
        block_rows = max(BLOCK_SIZE // (block_depth + breadth) // SPILL_ROWS, 1) * SPILL_ROWS
    b_is_rows = site.packed or merged((size, 0, 0, b) for size, _, _, b in columns) == [(breadth, 0, 0, 1)]
    prefetches = b_is_rows and length * breadth >= CACHED_SIZE
    return Blocking(width, min(block_rows, MAX_BLOCK_ROWS), block_depth, source, stages_a, prefetches)


def gemm(
    site: Site,
    a: Tensor,
    b: Tensor,
    loops: tuple[Sequence[Level], Sequence[Level], Sequence[Level], Sequence[Level]],
    *,
    at: int = 0,
    bias_step: int = 0,
    reversible: bool = False,
) -> Command:
    """Makes a GEMM over `loops`: the batch, rows, columns and depth. The output is dense along the columns.

    If `reversible`, the rows have one stride in the output, so that a and b may change places.
    """
    batch, rows, columns, depth = loops
    length, isa = _count(depth), site.isa
    transposed = reversible and _cost(columns, rows, length, 2, isa) < _cost(rows, columns, length, 3, isa)
    if transposed:
        a, b = b, a
        batch, columns, rows, depth = map(_exchanged, loops)
    batches, height, breadth = _count(batch), _count(rows), _count(columns)
    blocking = _blocking(rows, columns, depth, site)
    split = _split(site.threads, batches, height, breadth, blocking.width)
    parameters = integers(*blocking, split, transposed, bias_step)
    return Command(
        "gemm",
        site.with_post_ops(a, b, at),
        b"".join([site.post_ops, parameters, loop(batch), loop(rows), loop(columns), loop(depth)]),
        batches * height * breadth * (1 + length // MULTIPLY_ADDS_PER_MOVE),
    )


def _split(threads: int, batches: int, height: int, breadth: int, width: int) -> int:
    """Chooses the loop to share: the one that leaves the busiest thread least to compute and to read."""
    if threads == 1:
        return BY_BATCH

    def load(batches: int, rows: int, columns: int) -> int:
        return batches * (rows * columns + 4 * (rows + columns))

    loads = [
        load(ceil_div(batches, threads), height, breadth),
        load(batches, min(height, ceil_div(height, 4 * threads) * 4), breadth),
        load(batches, height, min(breadth, ceil_div(breadth, width * threads) * width)),
    ]
    return loads.index(min(loads))


def _view(shape: Shape, order: Order, rank: int) -> tuple[list[int], list[int]]:
    """Returns the shape of a dense tensor transposed by `order`, and its strides broadcast to `rank` axes."""
    axes, steps = order or range(len(shape)), strides(shape)
    return [shape[axis] for axis in axes], [0] * (rank - len(shape)) + [steps[axis] for axis in axes]


@lowers(MatMul)
def multiply(op: MatMul, site: Site) -> Iterator[Command]:
    return multiply_strided(StridedMatMul(op, None, None, None), site)


@lowers(StridedMatMul)
def multiply_strided(strided: StridedMatMul, site: Site) -> Iterator[Command]:
    op, rank = strided.matmul, len(site.out_shape)
    out_order = strided.out_order or range(rank)
    shape, out = _view(site.out_shape, tuple(map(out_order.index, range(rank))), rank)
    a_shape, a = _view(site.shapes[0], strided.a_order, rank)
    _, b = _view(site.shapes[1], strided.b_order, rank)
    a_row, a_depth = a[:-3:-1] if op.transpose_a else a[-2:]
    b_depth, b_column = b[:-3:-1] if op.transpose_b else b[-2:]
    batch = list(zip(shape, out, a, b, strict=True))[:-2]
    rows: list[Level] = [(shape[-2], out[-2], a_row, 0)]
    shared_b = len(site.shapes[1]) == 2 and len(batch) > 0
    if shared_b:
        batch, rows = [], batch + rows
    columns: list[Level] = [(shape[-1], out[-1], 0, b_column)]
    depth: list[Level] = [(a_shape[-2 if op.transpose_a else -1], 0, a_depth, b_depth)]
    left, right = site.whole_inputs()
    if out_order[-1] != rank - 1:
        # The transpose of a matmul is the matmul of the transposes, the other way round.
        left, right = right, left
        batch, columns, rows, depth = map(_exchanged, (batch, rows, columns, depth))
    yield gemm(site, left, right, (batch, rows, columns, depth), reversible=not site.packed)
