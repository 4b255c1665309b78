"""Attention and rotary position embeddings."""

from __future__ import annotations

from math import inf

from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import BOOL, INT64
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_rank
from onert_train.ops.comparison import Equal, Less, LessEqual
from onert_train.ops.composites import lookups, statistics
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.shapes import concat, split, stack, take_range
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Pad
from onert_train.ops.reduction import Softmax
from onert_train.ops.value import Value

_SWAP_HEADS_AND_TIME = (0, 2, 1, 3)


def _heads(node: Node, x: Value, attribute: str) -> Value:
    """As [batch, heads, time, features]."""
    if x.rank == 3:
        return x.reshape((*x.shape[:2], node.int(attribute), -1)).transpose(_SWAP_HEADS_AND_TIME)
    require_rank(x.type, 4, "input")
    return x


def _joined(y: Value, like: Value) -> Value:
    return y if like.rank == 4 else y.transpose(_SWAP_HEADS_AND_TIME).reshape((*like.shape[:2], -1))


@operator("Attention")
def attention(
    node: Node,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    lengths: Value | None = None,
) -> list[Value]:
    q, new_keys = _heads(node, queries, "q_num_heads"), _heads(node, keys, "kv_num_heads")
    k, v = _appended(past_keys, new_keys), _appended(past_values, _heads(node, values, "kv_num_heads"))
    if 0 in (*q.shape[1:], *k.shape[1:], v.shape[1]):
        raise ShapeError(f"the queries {q.type} and the keys {k.type} must not be empty")
    # Half of the scale goes to each factor, as in the specification, which keeps float16 from overflowing.
    scale = node.float("scale", q.shape[3] ** -0.5)
    half = abs(scale) ** 0.5
    scores = (q * (half if scale > 0 else -half)).apply(MatMul(transpose_b=True), _shared(k * half, q))
    cap = node.float("softcap", 0.0)
    capped = (scores / cap).tanh() * cap if cap > 0 else scores
    bias = _bias(node, scores, mask, lengths, past=k.shape[2] - new_keys.shape[2])
    biased = capped if bias is None else capped + bias
    precision = node.dtype("softmax_precision", q.dtype)
    if bias is None:
        weights = biased.astype(precision).apply(Softmax(3)).astype(q.dtype)
    else:
        # A query that may see no key gives zeros, and no NaN may reach the gradients on the way.
        is_blind = statistics.reduce_max(bias, [-1], True).apply(Equal(), -inf)
        weights = (capped + select(is_blind, bias.lift(0), bias)).astype(precision).apply(Softmax(3))
        weights = select(is_blind, q.lift(0), weights.astype(q.dtype))
    stages = dict(enumerate((scores, capped, biased, weights)))
    if (stage := node.int("qk_matmul_output_mode", 0)) not in stages:
        raise ShapeError(f"there is no qk_matmul_output_mode {stage}")
    y = weights.apply(MatMul(), _shared(v, q).astype(q.dtype))
    return [_joined(y, queries), k, v, stages[stage]]


def _appended(past: Value | None, new: Value) -> Value:
    return new if past is None else concat([past, new], 2)


def _shared(x: Value, queries: Value) -> Value:
    """Each head repeated for the group of query heads that it serves."""
    batch, heads, *rest = x.shape
    if heads == queries.shape[1]:
        return x
    spread = x.reshape((batch, heads, 1, *rest)).broadcast_to(
        (batch, heads, queries.shape[1] // heads, *rest)
    )
    return spread.reshape((batch, queries.shape[1], *rest))


def _bias(node: Node, scores: Value, mask: Value | None, lengths: Value | None, past: int) -> Value | None:
    """What is added to the scores: the mask, and minus infinity for each key that a query may not see."""
    bias, (queries, keys) = None, scores.shape[2:]
    if mask is not None:
        bias = select(mask, scores.lift(0), -inf) if mask.dtype == BOOL else mask.astype(scores.dtype)
        if (missing := keys - bias.shape[bias.axis(-1)]) > 0:
            bias = bias.apply(Pad((*[(0, 0)] * (bias.rank - 1), (0, missing)), -inf))
    key, query = lookups.positions(scores, scores.shape, 3), lookups.positions(scores, scores.shape, 2)
    conditions = []
    if lengths is None:
        query = query + past
    else:
        lengths = lengths.astype(INT64).reshape((-1, 1, 1, 1))
        query = query + (lengths - queries)
        conditions.append(key.apply(Less(), lengths))
    right = 0 if node.int("is_causal", 0) else node.int("right_window_size", -1)
    if right >= 0:
        conditions.append((key - query).apply(LessEqual(), right))
    if (left := node.int("left_window_size", -1)) >= 0:
        conditions.append((query - key).apply(LessEqual(), left))
    for condition in conditions:
        bias = select(condition, scores.lift(0) if bias is None else bias, -inf)
    return bias


@operator("RotaryEmbedding")
def rotary_embedding(node: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    heads = _heads(node, x, "num_heads")
    width = node.int("rotary_embedding_dim", 0) or heads.shape[3]
    turning, still = split(heads, 3, [width, heads.shape[3] - width])
    if positions is not None:
        cos, sin = lookups.gather(cos, positions, 0), lookups.gather(sin, positions, 0)
    require_rank(cos.type, 3, "cosines")
    cos, sin = (each.reshape((cos.shape[0], 1, cos.shape[1], width // 2)) for each in (cos, sin))
    if is_interleaved := node.int("interleaved", 0):
        a, b = (take_range(turning, 3, range(first, width, 2)) for first in (0, 1))
    else:
        a, b = split(turning, 3, [width // 2] * 2)
    pair = [cos * a - sin * b, sin * a + cos * b]
    turned = stack(pair, 4).reshape(turning.shape) if is_interleaved else concat(pair, 3)
    return _joined(concat([turned, still], 3) if still.shape[3] else turned, x)
