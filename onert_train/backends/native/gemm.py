"""Plans the GEMM kernel's tiles and blocks, and lowers matmuls to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd, prod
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
from onert_train.backends.native.fused import Accumulated, LatePack, Order, Pack, StridedMatMul
from onert_train.backends.native.library import Isa
from onert_train.ir import Graph, Op, Operation, Shape, TensorType
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops.convolution import Conv2D, Conv2DFilterGradient
from onert_train.ops.matmul import MatMul

# These follow gemm.h.
IN_PLACE, STAGED, PACKED = range(3)
NEXT_A, NEXT_B, NEXT_OUT, NEXT_PANEL = 1, 2, 4, 8
MAX_BLOCK_ROWS, TILE_ROWS_MULTIPLE, CACHE_LINE = 384, 24, 16
MAX_BLOCK_DEPTH, PANEL_SIZE = 512, 12288  # A small stack has half of each.

# In floats: a larger weight is not expected in the cache.
CACHED_SIZE = 65536
# With fewer rows, rearranging b costs more than it saves.
MANY_ROWS = 48
# With this many, packing b for a single GEMM is a small part of it.
ROWS_FOR_LATE_PACKING = 256
# In a shallower block, reading and writing the output shows.
MIN_BLOCK_DEPTH = 64
# A block of factors that stream past, and the next one, lie in the cache together.
STREAMED_DEPTH = 160
# With so many rows, staging b always pays.
TALL = 160
# A way of the L1 cache is a page, so rows that are so many floats apart fall into the same set.
WAY_SIZE = 1024
# In a shorter dot product, adding up the lanes costs more than a transpose.
MIN_DOT_VECTORS = 8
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


def partial_sums_size(op: Op, inputs: Sequence[Shape], output: Shape, threads: int) -> int:
    """Counts the elements of scratch for cutting the depth of an operation with no post-op but Accumulate."""
    if type(op) is MatMul and op.transpose_a and len(output) == 2:
        rows, columns, depth = *output, inputs[0][0]
    elif type(op) is Conv2DFilterGradient:
        rows, columns, depth = output[0] // op.groups, prod(output[1:]), prod(inputs[1][:3])
    else:
        return 0
    return (depth_parts(rows, columns, depth, threads) - 1) * prod(output)


def _divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


def _parts(threads: int, batches: int, height: int, breadth: int, grain: int) -> tuple[int, int, int]:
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


def _even(count: int, most: int) -> int:
    """Returns the size of the fewest equal parts that are no larger than `most`."""
    return max(1, ceil_div(count, ceil_div(count, most) or 1))


def _rows_in_l1(stride: int, isa: Isa) -> int:
    """Counts the lines, `stride` floats apart, that fill the sets of the L1 cache that they fall into."""
    return isa.l1_size // max(gcd(stride, WAY_SIZE), CACHE_LINE)


def _blocking(
    rows: Sequence[Level], columns: Sequence[Level], depth: Sequence[Level], parts: Parts, site: Site
) -> Blocking:
    """Keeps a panel of b in the L1 cache, and a block of a and of the output in the L2 cache."""
    height, breadth, length = map(ceil_div, map(_count, (rows, columns, depth)), parts[1:])
    isa = site.isa
    run, _, a_step, b_step = merged(depth)[-1]
    b_is_rows = merged((size, 0, 0, b) for size, _, _, b in columns) == [(_count(columns), 0, 0, 1)]
    is_short, is_large = height < 2 * MANY_ROWS + CACHE_LINE, length * breadth >= isa.l2_size // 8
    # As in the gradient of a small weight, which stays in the cache while both factors stream past.
    streams = b_is_rows and a_step > 1 and length > STREAMED_DEPTH and height * breadth <= isa.l2_size // 3
    streams &= breadth <= height or height < 2 * MANY_ROWS
    width, widest = (
        panel_width(_count(columns) if site.packed else breadth, isa),
        isa.tile_vectors * isa.lanes,
    )
    # The widest tile reads a least often. Where b or the output come from afar, whole lines matter more.
    is_far = is_large and not streams and (is_short or length < MIN_BLOCK_DEPTH // 2)
    if not site.packed and breadth >= 2 * widest and not (is_far and widest % CACHE_LINE):
        width = widest
    # Staging a deeper panel than the L1 cache holds still pays, as it saves passes over the output.
    stack, panel_size = 1 + isa.has_small_stack, isa.l1_size * (3 if site.packed or is_short else 5) // 4
    deepest = min(MAX_BLOCK_DEPTH // stack, min(PANEL_SIZE // stack, panel_size) // width)
    fetches = NEXT_A | NEXT_OUT if length < MIN_BLOCK_DEPTH else NEXT_A
    if streams:
        fetches = NEXT_A | NEXT_B
        fitting = min(
            isa.l2_size // 3 // (height + breadth + 1), _rows_in_l1(b_step, isa) // (2 if is_short else 1)
        )
        if run >= MIN_BLOCK_DEPTH or height > MANY_ROWS:
            deepest = min(deepest, STREAMED_DEPTH, max(MIN_BLOCK_DEPTH, fitting))
    elif is_large and (site.packed or (b_is_rows and breadth > 2 * width)):
        fetches = NEXT_PANEL
    block_depth = _even(length, deepest)
    if MIN_BLOCK_DEPTH <= run < length:
        # Blocks that lie within a run need no tables.
        sizes = (size for size in range(deepest, MIN_BLOCK_DEPTH - 1, -1) if run % size == 0)
        block_depth = next(sizes, block_depth)
    is_evicted = 2 * block_depth > _rows_in_l1(b_step, isa) and height >= TILE_ROWS_MULTIPLE
    source = STAGED if abs(b_step) > 2 * width and (is_evicted or height >= TALL) else IN_PLACE
    source = PACKED if site.packed else source
    kept = block_depth + (
        breadth if fetches & NEXT_OUT or (source == IN_PLACE and length < MIN_BLOCK_DEPTH) else 0
    )
    most = min(max(isa.l2_size // 2 // kept // TILE_ROWS_MULTIPLE, 2) * TILE_ROWS_MULTIPLE, MAX_BLOCK_ROWS)
    return Blocking(width, round_up(_even(height, most), TILE_ROWS_MULTIPLE), block_depth, source, fetches)


def gemm(
    site: Site,
    a: Tensor,
    b: Tensor,
    loops: tuple[Sequence[Level], Sequence[Level], Sequence[Level], Sequence[Level]],
    *,
    at: int = 0,
    bias_step: int = 0,
    reversible: bool = False,
    partial_sums: Tensor | None = None,
) -> Iterator[Command]:
    """Makes a GEMM over `loops`: the batch, rows, columns and depth. The output is dense along the columns.

    If `reversible`, the rows have one stride in the output, so that a and b may change places.
    `partial_sums` is the scratch of `partial_sums_size`, unless that is zero.
    """
    batch, rows, columns, depth = loops
    length, isa = _count(depth), site.isa
    transposed = reversible and _cost(columns, rows, length, 2, isa) < _cost(rows, columns, length, 3, isa)
    if transposed:
        a, b = b, a
        batch, columns, rows, depth = map(_exchanged, loops)
    batches, height, breadth = _count(batch), _count(rows), _count(columns)
    cuts = depth_parts(height, breadth, length, site.threads) if partial_sums else 1
    grain = panel_width(breadth, isa) if site.packed else CACHE_LINE
    parts = Parts(*_parts(site.threads // cuts, batches, height, breadth, grain), cuts)
    blocking = _blocking(rows, columns, depth, parts, site)
    parameters = integers(*blocking, *parts, transposed, bias_step)
    tensors, size = site.with_post_ops(a, b, at), batches * height * breadth
    yield Command(
        "gemm",
        [*tensors, partial_sums] if partial_sums else tensors,
        b"".join([site.post_ops, parameters, loop(batch), loop(rows), loop(columns), loop(depth)]),
        size * (1 + length // MULTIPLY_ADDS_PER_MOVE),
        writes=len(tensors) + 1 if partial_sums else 1,
    )
    if partial_sums:
        yield Command("add_partial_sums", [tensors[0], partial_sums], integers(size, cuts - 1), size * cuts)


def _view(shape: Shape, order: Order, rank: int) -> tuple[list[int], list[int]]:
    """Returns the shape of a dense tensor transposed by `order`, and its strides broadcast to `rank` axes."""
    axes, steps = order or range(len(shape)), strides(shape)
    return [shape[axis] for axis in axes], [0] * (rank - len(shape)) + [steps[axis] for axis in axes]


def matmul_scratch(graph: Graph, operation: Operation, threads: int) -> int:
    """Counts the elements of scratch for an operation that is a matmul."""
    op = operation.op
    if isinstance(op, Accumulated) and type(op.head) is MatMul and not op.packed:
        return partial_sums_size(op.head, [x.shape for x in op.inputs], op.natural.shape, threads)
    if type(op) is MatMul:
        *inputs, output = [x.shape for x in graph.types((*operation.inputs, *operation.outputs))]
        return partial_sums_size(op, inputs, output, threads)
    return 0


@lowers(MatMul)
def multiply(op: MatMul, site: Site) -> Iterator[Command]:
    (columns, depth), isa = site.shapes[1][-2:], site.isa
    rows = prod(site.out_shape[:-1])
    is_layer = op.transpose_b and not op.transpose_a and len(site.shapes[1]) == 2 and not site.packed
    if is_layer and 0 < rows < MANY_ROWS and depth >= MIN_DOT_VECTORS * isa.lanes:
        block_depth = round_up(_even(depth, isa.l1_size // 8), CACHE_LINE)
        parameters = site.post_ops + integers(rows, columns, depth, block_depth)
        work = rows * columns * (1 + depth // MULTIPLY_ADDS_PER_MOVE)
        yield Command("dot_products", site.with_post_ops(*site.whole_inputs()), parameters, work)
    else:
        yield from multiply_strided(StridedMatMul(op, None, None, None), site)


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
    sums = None if site.scratch is None else (site.scratch, 0)
    loops = batch, rows, columns, depth
    yield from gemm(site, left, right, loops, reversible=not site.packed, partial_sums=sums)
