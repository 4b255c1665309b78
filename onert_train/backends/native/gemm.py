"""Makes the commands of the GEMM kernel, and lowers matmuls to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod

from onert_train.backends.native.blocking import (
    MAX_BLOCK_DEPTH,
    PACKED,
    STAGED,
    Blocking,
    Parts,
    blocking,
    count,
    depth_parts,
    even,
    output_parts,
    panel_width,
)
from onert_train.backends.native.commands import (
    CACHE_LINE,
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

# In floats: a larger weight is not expected in the cache.
CACHED_SIZE = 65536
# With fewer rows, rearranging b costs more than it saves.
MANY_ROWS = 48
# With this many, packing b for a single GEMM is a small part of it.
ROWS_FOR_LATE_PACKING = 256
# In a shorter dot product, adding up the lanes costs more than a transpose.
MIN_DOT_VECTORS = 8
MULTIPLY_ADDS_PER_MOVE = 8
# The block of bfloat_gemm.h. With fewer rows or columns than MANY_ROWS, rounding would cost more than it saves.
BFLOAT_ROWS, BFLOAT_DEPTH = 96, 128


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
    height, width = count(rows), count(columns)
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


def partial_sums_size(op: Op, inputs: Sequence[Shape], output: Shape, threads: int) -> int:
    """Counts the elements of scratch for cutting the depth of an operation with no post-op but Accumulate."""
    if type(op) is MatMul and op.transpose_a and len(output) == 2:
        rows, columns, depth = *output, inputs[0][0]
    elif type(op) is Conv2DFilterGradient:
        rows, columns, depth = output[0] // op.groups, prod(output[1:]), prod(inputs[1][:3])
    else:
        return 0
    return (depth_parts(rows, columns, depth, threads) - 1) * prod(output)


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
    length, isa = count(depth), site.isa
    transposed = reversible and _cost(columns, rows, length, 2, isa) < _cost(rows, columns, length, 3, isa)
    if transposed:
        a, b = b, a
        batch, columns, rows, depth = map(_exchanged, loops)
    batches, height, breadth = count(batch), count(rows), count(columns)
    cuts = depth_parts(height, breadth, length, site.threads) if partial_sums else 1
    grain = panel_width(breadth, isa) if site.packed else CACHE_LINE
    parts = Parts(*output_parts(site.threads // cuts, batches, height, breadth, grain), cuts)
    blocks = blocking(rows, columns, depth, parts, site.packed, isa)
    is_rounded = isa.uses_bfloats and not transposed and min(height, breadth, length) >= MANY_ROWS
    if is_rounded:
        blocks = Blocking(blocks.width, BFLOAT_ROWS, BFLOAT_DEPTH, PACKED if site.packed else STAGED, 0)
    parameters = integers(*blocks, *parts, transposed, bias_step)
    tensors, size = site.with_post_ops(a, b, at), batches * height * breadth
    yield Command(
        "bfloat_gemm" if is_rounded else "gemm",
        [*tensors, partial_sums] if partial_sums else tensors,
        b"".join([site.post_ops, parameters, loop(batch), loop(rows), loop(columns), loop(depth)]),
        size * (1 + length // MULTIPLY_ADDS_PER_MOVE),
        writes=len(tensors) + 1 if partial_sums else 1,
    )
    if partial_sums:
        yield add_partial_sums((site.out, at), partial_sums, size, cuts - 1)


def add_partial_sums(out: Tensor, sums: Tensor, size: int, parts: int) -> Command:
    return Command("add_partial_sums", [out, sums], integers(size, parts), size * (parts + 1))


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
        block_depth = round_up(even(depth, isa.l1_size // 8), CACHE_LINE)
        parameters = site.post_ops + integers(rows, columns, depth, block_depth)
        work = rows * columns * (1 + depth // MULTIPLY_ADDS_PER_MOVE)
        yield Command(
            "dot_products", site.with_post_ops((site.inputs[0], 0), (site.inputs[1], 0)), parameters, work
        )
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
