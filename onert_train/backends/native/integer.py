"""Lowers integer layers. All their kernels give the reference's bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from onert_train.backends.native.commands import (
    ELEMENT_BYTES,
    SCRATCH,
    Command,
    Site,
    integers,
    lowers,
    reals,
)
from onert_train.backends.native.library import Isa
from onert_train.ir import DType, Op, Operation, Shape, TensorType
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops.integer import (
    INT8,
    UINT8,
    IntegerAdd,
    IntegerAveragePool2D,
    IntegerConv2D,
    IntegerDepthwiseConv2D,
    IntegerLayer,
    IntegerMaxPool2D,
    IntegerPool2D,
)
from onert_train.ops.quantization import Quantize
from onert_train.ops.rewriting import Match, Rewriter

# These follow integer_gemm.h and integer_depthwise.h.
_QUAD, _TILE_ROWS, _TILE_COLUMNS, _MOST_DEPTHWISE_TAPS = 4, 6, 8, 256
_LINE_BYTES = 64
# A block of widened pixels shares the L1 cache with weights and results.
_BLOCK_BYTES = 16 * 2**10
# A GEMM's block has at least so many rows, even from the L2 cache, since each block reads the whole filter.
_LEAST_ROWS = 24
_MULTIPLY_ADDS_PER_MOVE = 16


@dataclass(frozen=True)
class PackIntegers(Op):
    """A filter as the panels of integer_gemm.h, in about as many bytes as it had."""

    groups: int
    lanes: int
    weight_zero: int
    is_second_form = True

    def infer(self, w: TensorType) -> TensorType:
        panels, quads = ceil_div(w.shape[0] // self.groups, self.lanes), ceil_div(prod(w.shape[1:]), _QUAD)
        return TensorType(INT8, (self.groups * panels, 1 + quads, self.lanes * _QUAD))


@dataclass(frozen=True)
class Blocked(Op):
    """An integer layer that widens a block of pixels at a time into scratch. A convolution's filter is packed."""

    layer: IntegerLayer
    filter: TensorType
    block: tuple[int, int]  # The rows of a GEMM, or the height and width of a depthwise convolution's result.
    scratch_bytes: int  # For each thread.

    @property
    def name(self) -> str:
        return self.layer.name

    def infer(self, x: TensorType, w: TensorType, *others: TensorType) -> TensorType:
        return self.layer.infer(x, self.filter, *others)

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return self.layer.multiply_adds((inputs[0], self.filter), output)


SCRATCH[Blocked] = lambda op, inputs, threads: threads * op.scratch_bytes // ELEMENT_BYTES


def in_blocks(isa: Isa, rewriter: Rewriter, match: Match) -> Operation | None:
    """Gives a layer its fast kernel. A small device keeps the one that reads the filter as it lies, with no scratch."""
    operation = match.operation
    op, (x, w, *others) = operation.op, rewriter.values(operation.inputs)
    assert isinstance(op, IntegerLayer)
    result = rewriter.shape(operation.outputs[0])
    if isa.has_tiny_stack:
        return None
    if not isinstance(op, IntegerConv2D):
        is_exact = prod(op.window.size) <= _MOST_DEPTHWISE_TAPS
        return operation._replace(op=_depthwise_blocks(op, w.type, result, isa)) if is_exact else None
    row_bytes = round_up(prod(w.shape[1:]), _QUAD)
    rows = round_up(min(max(_BLOCK_BYTES // (2 * row_bytes), _LEAST_ROWS), prod(result[:3])), _TILE_ROWS)
    # Two planes, each with room for the last copy and the last vector to run over.
    blocked = Blocked(op, w.type, (rows, 0), 2 * (round_up(rows * row_bytes, _LINE_BYTES) + _LINE_BYTES))
    packed = w.apply(PackIntegers(op.groups, isa.lanes, op.weight_zero))
    return operation._replace(op=blocked, inputs=tuple(each.index for each in (x, packed, *others)))


def _depthwise_blocks(op: IntegerLayer, w: TensorType, result: Shape, isa: Isa) -> Blocked:
    window, (_, height, width, channels) = op.window, result
    pixel_bytes = min(round_up(channels, isa.lanes), 2 * isa.lanes) * ELEMENT_BYTES

    def under(positions: int, axis: int) -> int:
        return (positions - 1) * window.stride[axis] + window.span(axis)

    columns = min(
        round_up(width, _TILE_COLUMNS), max(32 // window.stride[1] // _TILE_COLUMNS, 1) * _TILE_COLUMNS
    )
    fitting = (_BLOCK_BYTES // (under(columns, 1) * pixel_bytes) - window.span(0)) // window.stride[0] + 1
    # With fewer rows than the window spans, most of the widening would be for the block's border.
    rows = ceil_div(height, ceil_div(height, max(fitting, window.span(0))))
    size = (prod(window.size) + under(rows, 0) * under(columns, 1)) * pixel_bytes
    return Blocked(op, w, (rows, columns), round_up(size, _LINE_BYTES))


def _signed(dtype: DType, weight_zero: int) -> tuple[int, int]:
    """Returns the bits to flip in a weight to make it int8, and the zero point that it then has."""
    flip = 128 if dtype == UINT8 else 0
    return flip, weight_zero - flip


def _window(op: IntegerLayer | IntegerPool2D, site: Site, input_zero: int) -> bytes:
    """Encodes a `struct integer_window`."""
    x, y, (size, stride, dilation, padding) = site.shapes[0], site.out_shape, op.window
    axes = [(x[1 + at], y[1 + at], size[at], stride[at], dilation[at], padding[at][0]) for at in (0, 1)]
    return integers(x[0], x[3], y[3], *axes[0], *axes[1], input_zero, *op.output)


def _layer(kernel: str, op: IntegerLayer, w: TensorType, site: Site, blocks: Sequence[int]) -> Command:
    if isinstance(op, IntegerConv2D):
        layout, per_move = (op.groups, prod(w.shape[1:]), w.shape[3]), _MULTIPLY_ADDS_PER_MOVE
    else:
        layout, per_move = (site.shapes[0][3], 1, w.shape[3]), _MULTIPLY_ADDS_PER_MOVE // 4
    parameters = _window(op, site, op.input_zero) + integers(
        *layout, *_signed(w.dtype, op.weight_zero), *blocks
    )
    scratch = None if site.scratch is None else (site.scratch, 0)
    work = prod(site.out_shape[:3]) * w.size // per_move
    return Command(kernel, [(site.out, 0), scratch, *site.whole_inputs()], parameters, work, writes=2)


@lowers(IntegerConv2D, IntegerDepthwiseConv2D)
def layer(op: IntegerLayer, site: Site) -> Iterator[Command]:
    yield _layer("integer_layer", op, TensorType(site.dtypes[1], site.shapes[1]), site, (0, 0, 0))


@lowers(Blocked)
def blocked(op: Blocked, site: Site) -> Iterator[Command]:
    kernel = "integer_gemm" if isinstance(op.layer, IntegerConv2D) else "integer_depthwise"
    yield _layer(kernel, op.layer, op.filter, site, (*op.block, op.scratch_bytes))


@lowers(PackIntegers)
def pack(op: PackIntegers, site: Site) -> Iterator[Command]:
    outputs, *rest = site.shapes[0]
    sizes = op.groups, outputs // op.groups, prod(rest), op.lanes
    parameters = integers(*sizes, *_signed(site.dtype, op.weight_zero))
    yield Command("integer_pack", [(site.out, 0), *site.whole_inputs()], parameters, prod(site.out_shape))


@lowers(IntegerMaxPool2D, IntegerAveragePool2D)
def pool(op: IntegerPool2D, site: Site) -> Iterator[Command]:
    if isinstance(op, IntegerAveragePool2D):
        parameters = _window(op, site, op.input_zero) + integers(False, op.ties_away) + reals(op.scale)
    else:
        parameters = _window(op, site, op.output.zero_point) + integers(True, False) + reals(1)
    work = prod(site.out_shape) * prod(op.window.size) // 2
    yield Command("integer_pool", [(site.out, 0), *site.whole_inputs()], parameters, work)


@lowers(IntegerAdd)
def add(op: IntegerAdd, site: Site) -> Iterator[Command]:
    count = prod(site.out_shape)
    parameters = integers(count, *op.zeros, *op.multipliers, op.shift, op.ties_up, *op.output)
    yield Command("integer_add", [(site.out, 0), *site.whole_inputs()], parameters, count)


@lowers(Quantize)
def quantize(op: Quantize, site: Site) -> Iterator[Command]:
    count = prod(site.out_shape)
    parameters = integers(count, 128 if op.dtype == INT8 else 0, op.refuses_nan)
    yield Command("quantize", [(site.out, 0), *site.whole_inputs()], parameters, count)
