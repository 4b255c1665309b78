"""Lowers attention, its gradient and rotary position embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from math import gcd, prod

from onert_train.backends.native.commands import (
    CACHE_LINE,
    SCRATCH,
    Command,
    Site,
    Tensor,
    integers,
    loop,
    lowers,
    reals,
    strides,
)
from onert_train.backends.native.gemm import MULTIPLY_ADDS_PER_MOVE
from onert_train.backends.native.loops import NO_PARAMETERS
from onert_train.backends.native.views import Layout, read_through, write_through
from onert_train.ir import FLOAT32, INT32, Op, Operand, Operation, TensorType
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops.composites.attention import Attention, AttentionGradient, RoPE
from onert_train.ops.rewriting import Match, Rewriter, Rule

# These follow attention.h.
STRIP, SPARE_KEYS = 48, 8


@dataclass(frozen=True)
class StridedAttention(Op):
    """Attention or its gradient, whose inputs and results each lie somewhere in a tensor of another shape.

    If it `saves`, the attention weights are one more output, or for the gradient one more input.
    """

    whole: Attention | AttentionGradient
    inputs: tuple[TensorType, ...]  # As `whole` takes them.
    reads: tuple[Layout, ...]
    writes: tuple[tuple[int, Layout], ...]  # Each with the position of its output.
    outputs: tuple[TensorType, ...]
    saves: bool = False

    @staticmethod
    def of(op: Op, inputs: Sequence[TensorType]) -> StridedAttention:
        if isinstance(op, StridedAttention):
            return op
        assert isinstance(op, Attention | AttentionGradient)
        outputs = tuple(inputs[:1] if isinstance(op, Attention) else inputs[1:4])
        reads, writes = (tuple([Layout.dense(x.shape) for x in each]) for each in (inputs, outputs))
        return StridedAttention(op, tuple(inputs), reads, tuple(enumerate(writes)), outputs)

    @property
    def name(self) -> str:
        return self.whole.name

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.outputs

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        products = (4 if self.saves else 5) if isinstance(self.whole, AttentionGradient) else 2
        return products * self.inputs[0].size * self.inputs[2].shape[2]


class _Plan:
    def __init__(self, strided: StridedAttention, threads: int) -> None:
        self.is_backward = isinstance(strided.whole, AttentionGradient)
        self.op = strided.whole if isinstance(strided.whole, Attention) else strided.whole.forward
        q, k, _, *masks = strided.inputs[self.is_backward :]
        self.batch, self.key_heads, self.keys, self.size = k.shape
        self.group, self.queries = q.shape[1] // self.key_heads, q.shape[2]
        has_bias = masks and not self.op.has_ends
        self.bias = (0, 0, 0, 0, *strided.reads[-1].strides)[-4:-1] if has_bias else (0, 0, 0)
        self.bias_per_query = any(self.bias[1:])
        self.strips = ceil_div(self.queries * self.group, STRIP)
        # The tasks for each key head that give all threads as many.
        self.parts = min(threads // gcd(threads, self.batch * self.key_heads), self.strips)
        per_key = STRIP * (1 + self.is_backward + self.bias_per_query) + 4  # And two offsets.
        self.thread_size = round_up(STRIP * self.size + per_key * (self.keys + SPARE_KEYS) + 1, CACHE_LINE)
        # Where the later parts' gradients of the keys and of the values lie in the scratch, in turn.
        start, count = threads * self.thread_size, 2 * (self.parts - 1) * self.is_backward
        self.partials = range(start, start + count * k.size, k.size)

    @property
    def saved_size(self) -> int:
        return (self.batch * self.key_heads * self.strips * self.keys + SPARE_KEYS) * STRIP


def _scratch_size(op: Op, inputs: Sequence[TensorType], threads: int) -> int:
    return _Plan(StridedAttention.of(op, inputs), threads).partials.stop


SCRATCH.update(dict.fromkeys((Attention, AttentionGradient, StridedAttention), _scratch_size))


def unfused_attention(op: Attention | AttentionGradient, inputs: Sequence[TensorType]) -> str | None:
    """Returns why the kernels do not take this case, if they do not."""
    if isinstance(op, AttentionGradient):
        op, inputs = op.forward, inputs[1:]
    q, k, v, *masks = inputs
    if op.softcap > 0 or {q.dtype, k.dtype, v.dtype, op.softmax_dtype or FLOAT32} != {FLOAT32}:
        return "has no soft cap, and computes only in float32"
    batch, key_heads, keys, _ = k.shape
    if k != v or q.shape[0] != batch or q.shape[1] % key_heads or op.past < 0:
        return "needs keys and values of one shape, for each sample"
    if op.has_ends:
        fits = op.past + q.shape[2] == keys and op.causal
        fits &= all(x == TensorType(INT32, (batch, keys)) for x in masks)
        return None if fits else "needs an int32 end and position for each key"
    for bias in masks:
        *outer, last = (1,) * (4 - bias.rank) + bias.shape
        fits = len(outer) == 3 and all(
            size in (1, whole) for size, whole in zip(outer, q.shape, strict=False)
        )
        if bias.dtype != FLOAT32 or last != keys or not fits:
            return "takes only a bias that has a number for each key"
    return None


def _stride(rewriter: Rewriter, match: Match) -> Operation:
    """Reads and writes through the transposes, slices and concatenations around the operation."""
    operation, graph = match.operation, rewriter.graph
    op = StridedAttention.of(operation.op, graph.types(operation.inputs))
    places, saved = write_through(rewriter, operation)
    outputs = tuple(dict.fromkeys(places[y][0] for y in operation.outputs))
    for at in saved:  # Absorbing them would move it past the readers of its other results.
        rewriter.put(at)
    count = len(op.inputs) if not _Plan(op, 1).op.has_ends else 3 + isinstance(op.whole, AttentionGradient)
    reads = [read_through(rewriter, operation, x, match.at) for x in operation.inputs[:count]]
    op = replace(
        op,
        reads=(*[layout for _, layout in reads], *op.reads[count:]),
        writes=tuple([(outputs.index(places[y][0]), places[y][1]) for y in operation.outputs]),
        outputs=graph.types(outputs),
    )
    return operation._replace(
        op=op, inputs=(*[x for x, _ in reads], *operation.inputs[count:]), outputs=outputs
    )


def _save_weights(rewriter: Rewriter, match: Match) -> Operation | None:
    """Has the gradient read the attention weights, instead of making them again."""
    operation, graph = match.operation, rewriter.graph
    op = operation.op
    assert isinstance(op, StridedAttention)
    if not isinstance(op.whole, Attention) or not op.whole.saves_weights:
        return None
    for at in graph.users[operation.inputs[0]]:
        other = graph.operations[at]
        if (
            isinstance(other.op, StridedAttention)
            and other.op.whole == AttentionGradient(op.whole)
            and (other.inputs[1:], other.op.reads[1:], other.op.inputs[1:])
            == (operation.inputs, op.reads, op.inputs)
            and rewriter.can_join(at, operation)
        ):
            type = TensorType(FLOAT32, (_Plan(op, 1).saved_size,))
            saved = rewriter.add_operand(Operand(type, name="attention weights"))
            rewriter.put(at, other._replace(op=replace(other.op, saves=True), inputs=(*other.inputs, saved)))
            op = replace(op, saves=True, outputs=(*op.outputs, type))
            return operation._replace(op=op, outputs=(*operation.outputs, saved))
    return None


# For one sweep each, before those that might fuse away a tensor that attention is to read.
ATTENTION_RULES = (Rule((Attention, AttentionGradient), _stride), Rule(StridedAttention, _save_weights))


@lowers(Attention, AttentionGradient, StridedAttention)
def attention(given: Op, site: Site) -> Iterator[Command]:
    strided = StridedAttention.of(given, list(map(TensorType, site.dtypes, site.shapes)))
    plan = _Plan(strided, site.threads)
    op, is_backward = plan.op, plan.is_backward
    assert site.scratch is not None
    inputs: list[Tensor | None] = [(x, at.offset) for x, at in zip(site.inputs, strided.reads, strict=False)]
    outputs: list[Tensor | None] = [(site.outputs[y], at.offset) for y, at in strided.writes]
    read, written = [x.strides[:3] for x in strided.reads], [y.strides[:3] for _, y in strided.writes]
    if not is_backward:
        inputs, outputs = [None, *inputs], [*outputs, None, None]
        read, written = [(0, 0, 0), *read], written * 3
    if op.has_ends:
        inputs.insert(4, None)
    saved = ((site.inputs if is_backward else site.outputs)[-1], 0) if strided.saves else None
    key_shape = (plan.batch, plan.key_heads, plan.keys, plan.size)
    dense = strides(key_shape)
    parameters = integers(
        *(plan.batch, plan.key_heads, plan.group, plan.queries, plan.keys, plan.size),
        *(*read[1], *read[2], *read[3], *plan.bias, *written[0]),
        *(*read[0], *written[1], *written[2], *dense[:3]),
        *(op.causal, op.past, op.window, op.bias_replaces, op.zeroes_blind, plan.bias_per_query),
        *(plan.parts, plan.thread_size, plan.partials.start),
    )
    yield Command(
        "attention_gradient" if is_backward else "attention",
        [outputs[0], (site.scratch, 0), *outputs[1:], saved, *inputs],
        parameters + reals(op.scale),
        strided.inputs[0].size * (1 + plan.keys // MULTIPLY_ADDS_PER_MOVE),
        writes=4 if is_backward else 5,
    )
    for at, start in enumerate(plan.partials):
        total, steps = outputs[1 + at % 2], strided.writes[1 + at % 2][1].strides
        levels = loop(zip(key_shape, steps, steps, dense, strict=True))
        yield Command("add", [total, total, (site.scratch, start)], NO_PARAMETERS + levels, prod(key_shape))


def unfused_rope(op: RoPE, inputs: Sequence[TensorType]) -> str | None:
    x, cos, sin = inputs
    is_whole = op.width > 0 and op.width % 2 == 0 and op.output_types(*inputs) == (x,)
    if is_whole and cos.shape[-1:] == sin.shape[-1:] in ((op.width,), (op.width // 2,)):
        return None
    return "needs an angle for each pair or each feature, in tables that broadcast to the input"


@lowers(RoPE)
def rope(op: RoPE, site: Site) -> Iterator[Command]:
    (*outer, size), cos, sin = site.shapes
    rows = loop(zip(outer, repeat(0), strides(cos, 4), strides(sin, 4)))
    parameters = integers(size, op.width, op.interleaved, op.transposed, cos[-1] == op.width) + rows
    yield Command("rope", [(site.out, 0), *site.whole_inputs()], parameters, 2 * prod(site.out_shape))
