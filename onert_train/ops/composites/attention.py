"""Attention and rotary position embeddings, on tensors of [batch, heads, time, features]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from onert_train.ir import DType, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_rank
from onert_train.ops.comparison import And, Equal, LessEqual
from onert_train.ops.composite import Composite
from onert_train.ops.composites import lookups, statistics
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.shapes import concat, split, stack, take_range
from onert_train.ops.matmul import MatMul
from onert_train.ops.reduction import Softmax
from onert_train.ops.value import Value

SWAP_HEADS_AND_TIME = (0, 2, 1, 3)


@dataclass(frozen=True)
class Attention(Composite):
    """(queries, keys, values, [bias]): softmax(scale q k + bias) v, of Vaswani et al. (2017).

    Keys and values may have fewer heads than queries, each serving a group of them. A query that may see no
    key gives zeros if `zeroes_blind`, and else NaN as a plain softmax does.

    With `has_ends`, the inputs are (queries, keys, values, ends, [positions]), with an integer for each key of each
    sample. Key j is hidden from the query at ends[j] on, counted among the keys, and from any query whose position
    is `window` or more past its own.
    """

    scale: float
    causal: bool = False  # Query i sees the keys up to i + past.
    past: int = 0  # The cached keys that precede the first query.
    softcap: float = 0.0  # If positive, tanh bounds the scores by it.
    softmax_dtype: DType | None = None  # If it is not the inputs'.
    has_ends: bool = False
    window: int = 0
    bias_replaces: bool = False  # Where the bias is not zero, it takes the score's place.
    zeroes_blind: bool = True
    # A backend may keep them for the gradient, in memory that grows as the length squared.
    saves_weights: bool = False
    differentiated = 3

    def decompose(self, q: Value, k: Value, v: Value, *masks: Value) -> Value:
        return self.mix(self.stages(q, k, self.bias(q, masks))[-1], v)

    def gradient(self, dy: Value, y: Value, *inputs: Value) -> list[Value | None]:
        return [*dy.tracer.emit(AttentionGradient(self), dy, *inputs), *[None] * len(inputs[3:])]

    def bias(self, q: Value, masks: Sequence[Value]) -> Value | None:
        """Returns what the inputs after the values add to the scores."""
        if not self.has_ends:
            return masks[0] if masks else None
        if len(masks) != 1 + (self.window > 0):
            raise ShapeError("needs the keys' ends, and their positions too if it has a window")
        ends, *places = (x.reshape((x.shape[0], 1, 1, -1)) for x in masks)
        query = lookups.positions(q, q.shape, 2) + self.past
        sees = query.astype(ends.dtype) < ends
        for of_keys in places:
            of_queries = take_range(of_keys, 3, range(self.past, self.past + q.shape[2]))
            sees = sees.apply(And(), of_queries.reshape((-1, 1, q.shape[2], 1)) - of_keys < self.window)
        return select(sees, q.lift(0), -inf)

    @staticmethod
    def mix(weights: Value, v: Value) -> Value:
        require_rank(v.type, 4, "values")
        return weights.apply(MatMul(), _grouped(v, weights).astype(weights.dtype))

    def stages(self, q: Value, k: Value, bias: Value | None) -> list[Value]:
        """Emits the scores as they are, capped, and biased, and then the attention weights."""
        require_rank(q.type, 4, "queries")
        require_rank(k.type, 4, "keys")
        # Half of the scale goes to each factor, which keeps float16 from overflowing.
        half = abs(self.scale) ** 0.5
        scores = (q * (half if self.scale > 0 else -half)).apply(
            MatMul(transpose_b=True), _grouped(k * half, q)
        )
        capped = (scores / self.softcap).tanh() * self.softcap if self.softcap > 0 else scores
        if self.bias_replaces and bias is not None:
            capped = select(bias.equal(0), capped, 0)
        if self.causal:
            key, query = (lookups.positions(scores, scores.shape, axis) for axis in (3, 2))
            bias = select(
                (key - (query + self.past)).apply(LessEqual(), 0), q.lift(0) if bias is None else bias, -inf
            )
        precision = q.dtype if self.softmax_dtype is None else self.softmax_dtype
        if bias is None or not self.zeroes_blind:
            biased = capped if bias is None else capped + bias
            return [scores, capped, biased, biased.astype(precision).apply(Softmax(3)).astype(q.dtype)]
        # No NaN may reach the gradients from a query that sees nothing.
        is_blind = statistics.reduce_max(bias, [-1], True).apply(Equal(), -inf)
        weights = (capped + select(is_blind, bias.lift(0), bias)).astype(precision).apply(Softmax(3))
        return [scores, capped, capped + bias, select(is_blind, q.lift(0), weights.astype(q.dtype))]


@dataclass(frozen=True)
class AttentionGradient(Composite):
    """(dy, *the inputs of `forward`) to the gradients of the queries, keys and values. It needs no saved scores."""

    forward: Attention

    def infer(self, dy: TensorType, *inputs: TensorType) -> tuple[TensorType, ...]:
        return inputs[:3]

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        return self.forward.multiply_adds(inputs[1:], inputs[0]) * 5 // 2

    def decompose(self, dy: Value, q: Value, k: Value, v: Value, *masks: Value) -> list[Value]:
        op = self.forward
        bias = op.bias(q, masks)
        _, capped, _, weights = op.stages(q, k, bias)
        slopes = dy.apply(MatMul(transpose_b=True), _grouped(v, q))
        slopes = weights * (slopes - (slopes * weights).sum(3, keepdims=True)) * op.scale
        if op.bias_replaces and bias is not None:
            slopes = select(bias.equal(0), slopes, 0)
        if op.softcap > 0:
            slopes *= 1 - capped * capped / op.softcap**2
        dk, dv = (
            a.apply(MatMul(transpose_a=True), b).reshape((*x.shape[:2], -1, *x.shape[2:])).sum(2)
            for a, b, x in ((slopes, q, k), (weights, dy, v))
        )
        return [slopes @ _grouped(k, q), dk, dv]


def _grouped(x: Value, queries: Value) -> Value:
    """Repeats each head for the group of query heads that it serves."""
    batch, heads, *rest = x.shape
    if heads == queries.shape[1]:
        return x
    if not heads or queries.shape[1] % heads:
        raise ShapeError(
            f"{queries.shape[1]} query heads do not make groups for the {heads} heads of {x.type}"
        )
    spread = x.reshape((batch, heads, 1, *rest)).broadcast_to(
        (batch, heads, queries.shape[1] // heads, *rest)
    )
    return spread.reshape((batch, queries.shape[1], *rest))


@dataclass(frozen=True)
class RoPE(Composite):
    """(x, cosines, sines): rotates pairs of the first `width` features, as in Su et al. (2021).

    The tables broadcast against x, and hold one angle for each pair, or one for each feature.
    """

    width: int
    interleaved: bool = False  # A pair is two neighbours, and not features i and i + width / 2.
    transposed: bool = False  # Applies the transpose of each pair's matrix, which turns it back.
    differentiated = 1

    def gradient(self, dy: Value, y: Value, x: Value, cos: Value, sin: Value) -> tuple[Value, None, None]:
        return dy.apply(replace(self, transposed=not self.transposed), cos, sin), None, None

    def decompose(self, x: Value, cos: Value, sin: Value) -> Value:
        require_rank(x.type, 4, "input")
        turning, still = split(x, 3, [self.width, x.shape[3] - self.width])
        (a, b), (cos_a, cos_b), (sin_a, sin_b) = map(self._pairs, (turning, cos, sin))
        if self.transposed:
            sin_a, sin_b = -sin_b, -sin_a
        pair = [cos_a * a - sin_a * b, sin_b * a + cos_b * b]
        turned = stack(pair, 4).reshape(turning.shape) if self.interleaved else concat(pair, 3)
        return concat([turned, still], 3) if still.shape[3] else turned

    def _pairs(self, x: Value) -> list[Value]:
        if x.shape[-1:] != (self.width,):
            return [x, x]
        if self.interleaved:
            return [take_range(x, x.rank - 1, range(first, self.width, 2)) for first in (0, 1)]
        return split(x, x.rank - 1, [self.width // 2] * 2)
