"""Attention and rotary position embeddings, on tensors of [batch, heads, time, features]."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from onert_train.ir import DType
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_rank
from onert_train.ops.comparison import Equal, LessEqual
from onert_train.ops.composite import Composite
from onert_train.ops.composites import lookups, statistics
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.shapes import concat, split, stack, take_range
from onert_train.ops.matmul import MatMul
from onert_train.ops.reduction import Softmax
from onert_train.ops.value import Value


@dataclass(frozen=True)
class Attention(Composite):
    """(queries, keys, values, [bias]): softmax(scale q k + bias) v, of Vaswani et al. (2017).

    Keys and values may have fewer heads than queries, each serving a group of them. A query that may see no
    key gives zeros.
    """

    scale: float
    causal: bool = False  # Query i sees the keys up to i + past.
    past: int = 0  # The cached keys that precede the first query.
    softcap: float = 0.0  # If positive, tanh bounds the scores by it.
    softmax_dtype: DType | None = None  # If it is not the inputs'.

    def decompose(self, q: Value, k: Value, v: Value, bias: Value | None = None) -> Value:
        return self.mix(self.stages(q, k, bias)[-1], v)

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
        if self.causal:
            key, query = (lookups.positions(scores, scores.shape, axis) for axis in (3, 2))
            bias = select(
                (key - (query + self.past)).apply(LessEqual(), 0), q.lift(0) if bias is None else bias, -inf
            )
        precision = q.dtype if self.softmax_dtype is None else self.softmax_dtype
        if bias is None:
            return [scores, capped, capped, capped.astype(precision).apply(Softmax(3)).astype(q.dtype)]
        # No NaN may reach the gradients from a query that sees nothing.
        is_blind = statistics.reduce_max(bias, [-1], True).apply(Equal(), -inf)
        weights = (capped + select(is_blind, bias.lift(0), bias)).astype(precision).apply(Softmax(3))
        return [scores, capped, capped + bias, select(is_blind, q.lift(0), weights.astype(q.dtype))]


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

    def decompose(self, x: Value, cos: Value, sin: Value) -> Value:
        require_rank(x.type, 4, "input")
        turning, still = split(x, 3, [self.width, x.shape[3] - self.width])
        (a, b), (cos_a, cos_b), (sin_a, sin_b) = map(self._pairs, (turning, cos, sin))
        pair = [cos_a * a - sin_a * b, sin_b * a + cos_b * b]
        turned = stack(pair, 4).reshape(turning.shape) if self.interleaved else concat(pair, 3)
        return concat([turned, still], 3) if still.shape[3] else turned

    def _pairs(self, x: Value) -> list[Value]:
        if x.shape[-1:] != (self.width,):
            return [x, x]
        if self.interleaved:
            return [take_range(x, x.rank - 1, range(first, self.width, 2)) for first in (0, 1)]
        return split(x, x.rank - 1, [self.width // 2] * 2)
