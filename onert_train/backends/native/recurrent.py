"""Lowers recurrent layers and their gradients to the sequence kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import TypeAlias

from onert_train.backends.native.commands import (
    CACHE_LINE,
    SCRATCH,
    Command,
    Site,
    integers,
    loop,
    lowers,
    reals,
    strides,
)
from onert_train.backends.native.library import Isa
from onert_train.backends.native.loops import NO_PARAMETERS
from onert_train.ir import BOOL, FLOAT32, Op, Operation, Shape, TensorType
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops.composites.recurrent import GRU, LSTM, RNN, Recurrent, RecurrentGradient, SavingRecurrent
from onert_train.ops.rewriting import Match, Rewriter

# These follow recurrent.h.
TANH_CELL, RELU_CELL, LSTM_CELL, GRU_RESET_AFTER, GRU_RESET_BEFORE = range(5)
STEP_VECTORS = 3

Pass: TypeAlias = Recurrent | SavingRecurrent | RecurrentGradient
PASSES = (RNN, LSTM, GRU, SavingRecurrent, RecurrentGradient)


@dataclass(frozen=True)
class PackRecurrent(Op):
    """Lays out a recurrent kernel as panels, for each of the products that a step makes with it."""

    parts: tuple[int, ...]  # The kernel's rows in each product.
    size: int  # Of the state.
    is_backward: bool
    lanes: int

    def infer(self, kernel: TensorType) -> TensorType:
        return kernel.with_shape((sum(map(self.packed_size, self.parts)),))

    def packed_size(self, rows: int) -> int:
        columns, depth = (self.size, rows) if self.is_backward else (rows, self.size)
        return round_up(columns, self.lanes) * depth


@dataclass(frozen=True)
class PackedRecurrent(Op):
    """`head`, whose second input has been through `pack`."""

    head: Pass
    pack: PackRecurrent
    outputs: tuple[TensorType, ...]

    @property
    def name(self) -> str:
        return self.head.name

    @property
    def layer(self) -> Recurrent:
        return _layer(self.head)

    @property
    def sequence(self) -> Shape:
        """Returns the rows and the steps."""
        return next(y.shape[:2] for y in self.outputs if y.rank == 3)

    @property
    def pitch(self) -> int:
        """Counts a sample's scratch: two parts of the state, and the sums, which a product may overrun."""
        return (2 + self.layer.gate_count) * round_up(self.pack.size, CACHE_LINE) + CACHE_LINE

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.outputs

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        rows, steps = self.sequence
        return rows * steps * sum(self.pack.parts) * self.pack.size


SCRATCH[PackedRecurrent] = lambda op, inputs, threads: op.sequence[0] * op.pitch


def unfused_recurrent(op: Pass, inputs: Sequence[TensorType]) -> str | None:
    """Returns why the kernels do not take this case, if they do not."""
    if not {x.dtype for x in inputs} <= {FLOAT32, BOOL}:
        return "computes only in float32"
    layer, (x, kernel, *rest) = _layer(op), inputs
    size = kernel.shape[1]
    fits = x.shape[2] == kernel.shape[0] == layer.gate_count * size
    fits &= isinstance(op, RecurrentGradient) or all(
        h.shape[1:] == (size,) for h in rest[: layer.state_count]
    )
    return None if fits else "needs gates and a state of one size"


def _layer(op: Pass) -> Recurrent:
    return op if isinstance(op, Recurrent) else op.layer


def pack_kernel(isa: Isa, rewriter: Rewriter, match: Match) -> Operation:
    head, (x, kernel, *rest), outputs, *_ = match.operation
    assert isinstance(head, Pass)
    layer, (rows, size) = _layer(head), rewriter.shape(kernel)
    parts = (2 * size, size) if _cell(layer) == GRU_RESET_BEFORE else (rows,)
    pack = PackRecurrent(parts, size, isinstance(head, RecurrentGradient), isa.lanes)
    op = PackedRecurrent(head, pack, rewriter.graph.types(outputs))
    return match.operation._replace(op=op, inputs=(x, rewriter.value(kernel).apply(pack).index, *rest))


def _cell(layer: Recurrent) -> int:
    if isinstance(layer, GRU):
        return GRU_RESET_AFTER if layer.resets_after else GRU_RESET_BEFORE
    if isinstance(layer, RNN):
        return RELU_CELL if layer.rectifies else TANH_CELL
    return LSTM_CELL


@lowers(PackRecurrent)
def pack(op: PackRecurrent, site: Site) -> Iterator[Command]:
    size, source, target = op.size, 0, 0
    for rows in op.parts:
        columns, depth = (size, rows) if op.is_backward else (rows, size)
        whole = columns - columns % (STEP_VECTORS * op.lanes)
        # The last panel is only as wide as it must be.
        for first, count in ((0, whole), (whole, columns - whole)):
            width, out = (
                min(STEP_VECTORS * op.lanes, round_up(count, op.lanes)),
                (site.out, target + first * depth),
            )
            if count and op.is_backward:
                levels = [(ceil_div(count, width), depth * width, width, 0), (depth, width, size, 0)]
                parameters = NO_PARAMETERS + loop([*levels, (min(count, width), 1, 1, 0)])
                yield Command("copy", [out, (site.inputs[0], source + first)], parameters, count * depth)
            elif count:
                tensors = [out, (site.inputs[0], source + first * size)]
                yield Command("pack", tensors, integers(1, count, depth, width), 4 * count * depth)
        source, target = source + rows * size, target + op.packed_size(rows)


@lowers(PackedRecurrent, *PASSES)
def recurrent(op: PackedRecurrent, site: Site) -> Iterator[Command]:
    layer, size, (rows, steps), tensors = op.layer, op.pack.size, op.sequence, _tensors(op, site)
    steps_of = {x: strides(shape) for x, shape in zip(site.inputs, site.shapes, strict=True)}
    x, *others = ([0] if each is None else steps_of[each] for each in tensors[-4:])
    order = [layer.order.index(gate) * size for gate in "ifco"] if isinstance(layer, LSTM) else [0] * 4
    second = sum(map(op.pack.packed_size, op.pack.parts[:-1]))
    parameters = integers(
        *(_cell(layer), rows, steps, size, layer.gate_count, layer.backwards, layer.repeats, *order),
        *(*x[:2], *(each[0] for each in others), second, op.pitch),
    )
    yield Command(
        "recurrent_gradient" if op.pack.is_backward else "recurrent",
        [None if each is None else (each, 0) for each in tensors],
        parameters + reals(layer.cell_clip if isinstance(layer, LSTM) and layer.cell_clip > 0 else inf),
        (rows - 1) * steps * layer.gate_count * size * ceil_div(size, 8),  # One sample has nothing to share.
        writes=7,
    )


def _tensors(op: PackedRecurrent, site: Site) -> list[int | None]:
    """Lists the operands in the order of recurrent.h."""
    inputs, count = list[int | None](site.inputs), op.layer.state_count
    is_real = inputs.pop() if site.dtypes[-1] == BOOL else None
    if op.pack.is_backward:
        (gates, kernel, x, *rest), (y, *last) = inputs, site.outputs
        # An LSTM's gradient does not read the earlier outputs.
        given, saved = rest[:count], [gates, *[None] * isinstance(op.layer, LSTM), *rest[count:]]
    else:
        (x, kernel, *given), (*earlier, y) = inputs, site.outputs
        saved, last = [*earlier[:-count]], earlier[-count:]
    return [*_padded(saved, 3), y, *_padded(last, 2), site.scratch, kernel, x, *_padded(given, 2), is_real]


def _padded(operands: Sequence[int | None], count: int) -> list[int | None]:
    return [*operands, *[None] * (count - len(operands))]
