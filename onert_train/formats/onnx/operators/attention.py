"""Attention and rotary position embeddings."""

from __future__ import annotations

from math import inf

from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import BOOL, INT64
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_rank
from onert_train.ops.comparison import Less, LessEqual
from onert_train.ops.composites import lookups
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.attention import Attention, RoPE
from onert_train.ops.composites.shapes import concat
from onert_train.ops.movement import Pad
from onert_train.ops.value import Value

_SWAP_HEADS_AND_TIME = (0, 2, 1, 3)


def _heads(node: Node, x: Value, attribute: str) -> Value:
    """Returns x as [batch, heads, time, features]."""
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
    past, is_causal = k.shape[2] - new_keys.shape[2], bool(node.int("is_causal", 0))
    op = Attention(
        scale=node.float("scale", q.shape[3] ** -0.5),
        # Lengths and a window are part of the bias, which then hides the later keys too.
        causal=is_causal and lengths is None and node.int("left_window_size", -1) < 0,
        past=past,
        softcap=node.float("softcap", 0.0),
        softmax_dtype=node.dtype("softmax_precision", None),
    )
    bias = _mask(q, k.shape[2], mask)
    if not op.causal:
        bias = _windowed(node, q, k.shape[2], bias, lengths, past)
    if (stage := node.int("qk_matmul_output_mode", 0)) not in range(4):
        raise ShapeError(f"there is no qk_matmul_output_mode {stage}")
    if len(node.outputs) > 3:
        stages = op.stages(q, k, bias)
        return [_joined(op.mix(stages[-1], v), queries), k, v, stages[stage]]
    return [_joined(q.apply(op, k, v, *([] if bias is None else [bias])), queries), k, v]


def _appended(past: Value | None, new: Value) -> Value:
    return new if past is None else concat([past, new], 2)


def _mask(q: Value, keys: int, mask: Value | None) -> Value | None:
    """Returns the mask as what is added to the scores."""
    if mask is None:
        return None
    bias = select(mask, q.lift(0), -inf) if mask.dtype == BOOL else mask.astype(q.dtype)
    missing = keys - bias.shape[bias.axis(-1)]
    return bias.apply(Pad((*[(0, 0)] * (bias.rank - 1), (0, missing)), -inf)) if missing > 0 else bias


def _windowed(
    node: Node, q: Value, keys: int, bias: Value | None, lengths: Value | None, past: int
) -> Value | None:
    """Adds minus infinity to the bias for each key outside a query's window."""
    queries, shape = q.shape[2], (*q.shape[:3], keys)
    key, query = lookups.positions(q, shape, 3), lookups.positions(q, shape, 2)
    conditions = []
    if lengths is None:
        query = query + past
    else:
        lengths = lengths.astype(INT64).reshape((-1, 1, 1, 1))
        query = query + (lengths - queries)
        conditions.append(key.apply(Less(), lengths))
    if (right := 0 if node.int("is_causal", 0) else node.int("right_window_size", -1)) >= 0:
        conditions.append((key - query).apply(LessEqual(), right))
    if (left := node.int("left_window_size", -1)) >= 0:
        conditions.append((query - key).apply(LessEqual(), left))
    for condition in conditions:
        bias = select(condition, q.lift(0) if bias is None else bias, -inf)
    return bias


@operator("RotaryEmbedding")
def rotary_embedding(node: Node, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
    heads = _heads(node, x, "num_heads")
    width = node.int("rotary_embedding_dim", 0) or heads.shape[3]
    if positions is not None:
        cos, sin = lookups.gather(cos, positions, 0), lookups.gather(sin, positions, 0)
    require_rank(cos.type, 3, "cosines")
    cos, sin = (each.reshape((cos.shape[0], 1, cos.shape[1], width // 2)) for each in (cos, sin))
    return _joined(heads.apply(RoPE(width, bool(node.int("interleaved", 0))), cos, sin), x)
