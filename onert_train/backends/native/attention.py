"""Lowers attention, its gradient and rotary position embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat
from math import gcd, prod
from typing import NamedTuple

from onert_train.backends.native.commands import (
    SCRATCH,
    Command,
    Site,
    integers,
    loop,
    lowers,
    reals,
    strides,
)
from onert_train.backends.native.gemm import MULTIPLY_ADDS_PER_MOVE
from onert_train.backends.native.loops import NO_PARAMETERS
from onert_train.ir import FLOAT32, INT32, Shape, TensorType
from onert_train.ir.types import ceil_div, round_up
from onert_train.ops.composites.attention import Attention, AttentionGradient, RoPE

# These follow attention.h, gemm.h and loop.h.
STRIP, MAX_TILE_ROWS, CACHE_LINE = 48, 8, 16


class _Heads(NamedTuple):
    """The sizes of a tensor of heads, whichever way it is laid out."""

    batch: int
    heads: int
    time: int
    size: int
    strides: tuple[int, int, int]

    @staticmethod
    def of(op: Attention, shape: Shape) -> _Heads:
        batch, outer, inner, size = shape
        if op.time_first:
            return _Heads(batch, inner, outer, size, (outer * inner * size, size, inner * size))
        return _Heads(batch, outer, inner, size, (outer * inner * size, inner * size, size))


class _Plan(NamedTuple):
    op: Attention
    q: _Heads
    k: _Heads
    is_backward: bool
    threads: int

    @staticmethod
    def of(op: Attention | AttentionGradient, shapes: Sequence[Shape], threads: int) -> _Plan:
        forward = op if isinstance(op, Attention) else op.forward
        q, k = shapes[forward is not op :][:2]
        return _Plan(forward, _Heads.of(forward, q), _Heads.of(forward, k), forward is not op, threads)

    @property
    def parts(self) -> int:
        """Counts the tasks for each key head that give all threads as many."""
        strips = ceil_div(self.q.time * self.q.heads // self.k.heads, STRIP)
        return min(self.threads // gcd(self.threads, self.k.batch * self.k.heads), strips)

    @property
    def thread_size(self) -> int:
        scores = STRIP * self.k.time * (1 + self.is_backward)
        offsets = 3 * self.k.time + 2 * self.k.size + STRIP + 5 * MAX_TILE_ROWS + 1
        return round_up(4 * STRIP * round_up(self.k.size, CACHE_LINE) + scores + 2 * offsets, CACHE_LINE)

    @property
    def key_size(self) -> int:
        return prod(self.k[:4])

    @property
    def partials(self) -> range:
        """Where the later parts' gradients of the keys and of the values lie in the scratch, in turn."""
        start, count = self.threads * self.thread_size, 2 * (self.parts - 1) * self.is_backward
        return range(start, start + count * self.key_size, self.key_size)


def _scratch_size(op: Attention | AttentionGradient, inputs: Sequence[TensorType], threads: int) -> int:
    return _Plan.of(op, [x.shape for x in inputs], threads).partials.stop


SCRATCH.update(dict.fromkeys((Attention, AttentionGradient), _scratch_size))


def unfused_attention(op: Attention | AttentionGradient, inputs: Sequence[TensorType]) -> str | None:
    """Returns why the kernels do not take this case, if they do not."""
    if isinstance(op, AttentionGradient):
        op, inputs = op.forward, inputs[1:]
    q, k, v, *masks = inputs
    if op.softcap > 0 or {q.dtype, k.dtype, v.dtype, op.softmax_dtype or FLOAT32} != {FLOAT32}:
        return "has no soft cap, and computes only in float32"
    queries, keys = _Heads.of(op, q.shape), _Heads.of(op, k.shape)
    if k != v or queries.batch != keys.batch or queries.heads % keys.heads or op.past < 0:
        return "needs keys and values of one shape, for each sample"
    if op.has_ends:
        fits = op.past + queries.time == keys.time and op.causal
        fits &= all(x == TensorType(INT32, (keys.batch, keys.time)) for x in masks)
        return None if fits else "needs an int32 end and position for each key"
    for bias in masks:
        shape = (1,) * (4 - bias.rank) + bias.shape
        if bias.dtype != FLOAT32 or shape[0] not in (1, keys.batch) or shape[1:] != (1, 1, keys.time):
            return "takes only a bias with one number for each key"
    return None


@lowers(Attention, AttentionGradient)
def attention(whole: Attention | AttentionGradient, site: Site) -> Iterator[Command]:
    plan = _Plan.of(whole, site.shapes, site.threads)
    op, q, k, is_backward, _ = plan
    assert site.scratch is not None
    parameters = integers(
        *(k.batch, k.heads, q.heads // k.heads, q.time, k.time, k.size, *q.strides, *k.strides),
        *(op.causal, op.past, op.window, k.time * (prod(site.shapes[-1]) > k.time)),
        *(plan.parts, plan.thread_size, plan.partials.start),
    )
    first = [*site.outputs[1:], site.inputs[0]] if is_backward else [None] * 3
    inputs: list[int | None] = [*site.inputs[is_backward:]]
    if op.has_ends:
        inputs.insert(3, None)
    yield Command(
        "attention_gradient" if is_backward else "attention",
        [None if x is None else (x, 0) for x in (site.out, site.scratch, *first, *inputs)],
        parameters + reals(op.scale),
        prod(q[:4]) * (1 + k.time // MULTIPLY_ADDS_PER_MOVE),
        writes=4,
    )
    for at, start in enumerate(plan.partials):
        total, dense = (site.outputs[1 + at % 2], 0), loop([(plan.key_size, 1, 1, 1)])
        yield Command("add", [total, total, (site.scratch, start)], NO_PARAMETERS + dense, plan.key_size)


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
