"""ONNX Runtime's own attention operators, as its CPU kernels compute them."""

from __future__ import annotations

from math import inf

from onert_train.formats.importing.tracing import known_shape
from onert_train.formats.onnx.operators.attributes import single
from onert_train.formats.onnx.operators.fused import biased
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import INT64
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.comparison import And
from onert_train.ops.composites import lookups, statistics
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.attention import SWAP_HEADS_AND_TIME, Attention, RoPE
from onert_train.ops.composites.shapes import concat, never_trained, split, stack, unstack
from onert_train.ops.matmul import matmul
from onert_train.ops.movement import Pad
from onert_train.ops.value import Value


def _heads(x: Value, count: int) -> Value:
    """Turns [batch, time, width] into [batch, heads, time, features]."""
    require_rank(x.type, 3, "input")
    if count < 1 or not x.type.size or x.shape[2] % count:
        raise ShapeError(f"{x.type} does not divide into {count} heads")
    return x.reshape((*x.shape[:2], count, -1)).transpose(SWAP_HEADS_AND_TIME)


def _joined(y: Value) -> Value:
    return y.transpose(SWAP_HEADS_AND_TIME).reshape((y.shape[0], y.shape[2], -1))


def _scale(node: Node, q: Value) -> float:
    return node.float("scale", 0.0) or float(q.shape[3] ** -0.5)


def _refuse(node: Node, *attributes: str, **inputs: Value | None) -> None:
    used = [name for name in attributes if node.int(name, 0) > 0]
    if used := used + [name for name, x in inputs.items() if x is not None]:
        raise UnsupportedError(f"its {used[0]} is not supported")


def _appended(past: Value | None, new: Value) -> Value:
    return new if past is None or not past.type.size else concat([past, new], 2)


@operator("com.microsoft:Attention")
def attention(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
) -> list[Value]:
    return self_attention(node, biased(matmul(x, weights), bias), mask, past, score_bias)


def self_attention(
    node: Node, projected: Value, mask: Value | None, past: Value | None, score_bias: Value | None = None
) -> list[Value]:
    """Attends, given the queries, keys and values side by side. `past` stacks the cached keys and values."""
    _refuse(node, "do_rotary", "past_present_share_buffer")
    require_rank(projected.type, 3, "input")
    if len(widths := node.ints("qkv_hidden_sizes", ()) or [projected.shape[2] // 3] * 3) != 3:
        raise FileError("its qkv_hidden_sizes must be three numbers")
    q, k, v = (_heads(x, node.int("num_heads")) for x in split(projected, 2, widths))
    if past is not None and past.type.size:
        if past.rank != 5 or past.shape[0] != 2:
            raise ShapeError(f"its past must be [2, batch, heads, time, features], not {past.type}")
        k, v = map(_appended, unstack(past, 0), (k, v))
    y = _attend(node, q, k, v, k.shape[2] - q.shape[2], mask, score_bias)
    return [y, stack([k, v], 0)] if node.wants(1) else [y]


@operator("com.microsoft:MultiHeadAttention")
def multi_head_attention(
    node: Node,
    queries: Value,
    keys: Value | None = None,
    values: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
) -> list[Value]:
    _refuse(node, past_sequence_length=past_length, cache_indirection=beams)
    if keys is None or values is None or node.wants(3):
        raise UnsupportedError("packed queries, keys and values, and the output of scores, are not supported")
    require_rank(queries.type, 3, "queries")
    width, count = queries.shape[2], node.int("num_heads")
    biases = (
        [None] * 3 if bias is None else split(bias.reshape(-1), 0, [width, width, bias.type.size - 2 * width])
    )
    # Keys and values that come in heads were cached, with their bias.
    q, new_keys, v = (
        x if x.rank == 4 else _heads(biased(x, its_bias), count)
        for x, its_bias in zip((queries, keys, values), biases, strict=True)
    )
    k, v = _appended(past_keys, new_keys), _appended(past_values, v)
    return [_attend(node, q, k, v, k.shape[2] - new_keys.shape[2], mask, score_bias), k, v]


def _attend(
    node: Node, q: Value, k: Value, v: Value, past: int, mask: Value | None, bias: Value | None
) -> Value:
    if mask is not None:
        padding = select(_unmasked(mask, q, k), q.lift(0), node.float("mask_filter_value", -10000.0))
        bias = padding if bias is None else padding + bias
    op = Attention(_scale(node, q), causal=bool(node.int("unidirectional", 0)) and q.shape[2] > 1, past=past)
    return _joined(q.apply(op, k, v, *([] if bias is None else [bias])))


def _unmasked(mask: Value, q: Value, k: Value) -> Value:
    """Tells which scores count. A vector holds where each sample's keys end, and then maybe where they start."""
    batch, keys = q.shape[0], k.shape[2]
    if mask.shape in ((batch, keys), (batch, 1), (1, 1), (batch, q.shape[2], keys)):
        return mask.reshape((mask.shape[0], 1, -1, mask.shape[-1])) > 0
    if mask.shape in ((batch,), (2 * batch,)):
        key = lookups.positions(q, (*q.shape[:3], keys), 3)
        ends, *starts = split(
            mask.astype(INT64).reshape((-1, 1, 1, 1)), 0, [batch] * (mask.shape[0] // batch)
        )
        return (key < ends).apply(And(), key >= starts[0]) if starts else key < ends
    if mask.rank == 4 or mask.shape == (3 * batch + 2,):
        raise UnsupportedError(f"a mask of {mask.type}, which is meant for a GPU, is not supported")
    raise ShapeError(f"the mask {mask.type} does not fit {batch} sample(s) with {keys} keys")


@operator("com.microsoft:RotaryEmbedding")
def rotary_embedding(node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    _refuse(node, "is_packed_batching")
    require_rank(cos.type, 2, "cosines")
    heads, width = x, node.int("rotary_embedding_dim", 0)
    if x.rank != 4:
        require_rank(x.type, 3, "input")
        heads = _heads(x, (width and node.int("num_heads", 0)) or x.shape[2] // max(2 * cos.shape[1], 1))
    if positions.type.size == 1:  # That of the first token.
        positions = positions.reshape((1, 1)) + lookups.positions(x, (1, heads.shape[2]), 1)
    (y,) = _rotated([heads], positions, cos, sin, width or heads.shape[3], node.int("interleaved", 0))
    return y if x.rank == 4 else _joined(y)


def _rotated(
    tensors: list[Value], positions: Value, cos: Value, sin: Value, width: int, interleaved: int
) -> list[Value]:
    require_rank(positions.type, 2, "positions")
    shape = (positions.shape[0], 1, positions.shape[1], width // 2)
    tables = [lookups.gather(never_trained(table), positions, 0).reshape(shape) for table in (cos, sin)]
    return [x.apply(RoPE(width, bool(interleaved)), *tables) for x in tensors]


@operator("com.microsoft:GroupQueryAttention")
def group_query_attention(
    node: Node,
    queries: Value,
    keys: Value | None = None,
    values: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    last_key: Value | None = None,
    total_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sink: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    query_lengths: Value | None = None,
) -> list[Value]:
    """Attends to keys that are padded on the right. In a cache, each sample's new keys follow its own old ones."""
    _refuse(node, "smooth_softmax", "sliding_window_cache", "qk_output", head_sink=sink, k_scale=key_scale)
    _refuse(node, v_scale=value_scale, query_seqlens=query_lengths)
    if last_key is None or total_length is None:
        raise FileError("the lengths that it needs are absent")
    q, k, v = _grouped_heads(node, queries, keys, values)
    q, k = _normalized(node, q, query_norm, "q"), _normalized(node, k, key_norm, "k")
    batch, _, time, _ = known_shape(q)
    cached = past_keys.shape[2] if past_keys is not None and past_keys.rank == 4 else 0
    total = single(total_length, "total length") if cached else time
    ends = last_key.astype(INT64).reshape((batch, 1)) + 1
    starts = ends - time if total != time else ends.lift(0)
    places = starts + lookups.positions(q, (1, time), 1)
    if node.int("do_rotary", 0):
        if cos is None or sin is None:
            raise FileError("its tables of cosines and sines are absent")
        require_rank(cos.type, 2, "cosines")
        if positions is not None and total == time:  # Of a prompt, only the very first one is read.
            positions = positions.reshape(-1)[:1] + places
        turns = places if positions is None else positions
        q, k = _rotated([q, k], turns, cos, sin, 2 * cos.shape[1], node.int("rotary_interleaved", 0))
    key = lookups.positions(q, (1, max(total, cached)), 1)
    if cached:
        k, v = (_written(past, new, key, starts) for past, new in ((past_keys, k), (past_values, v)))
    key, ends = key.reshape((1, 1, 1, -1)), ends.reshape((batch, 1, 1, 1))
    query, sees, is_causal = places.reshape((-1, 1, time, 1)), key < ends, bool(node.int("causal", 1))
    if is_causal and cached:
        sees = sees.apply(And(), key <= query)
    if (window := node.int("local_window_size", -1)) >= 0:
        sees = sees.apply(And(), query.minimum(ends - 1) - key < window)
    if bias is not None and bias.rank == 4 and bias.shape[3] < cached:
        bias = bias.apply(Pad(((0, 0), (0, 0), (0, 0), (0, cached - bias.shape[3]))))
    op = Attention(_scale(node, q), causal=is_causal and not cached, softcap=node.float("softcap", 0.0))
    return [_joined(q.apply(op, k, v, select(sees, q.lift(0) if bias is None else bias, -inf))), k, v]


def _grouped_heads(node: Node, queries: Value, keys: Value | None, values: Value | None) -> list[Value]:
    counts = [node.int("num_heads"), *[node.int("kv_num_heads")] * 2]
    if keys is not None and values is not None:
        return list(map(_heads, (queries, keys, values), counts))
    require_rank(queries.type, 3, "input")
    features = queries.shape[2] // max(sum(counts), 1)
    return list(map(_heads, split(queries, 2, [count * features for count in counts]), counts))


def _normalized(node: Node, x: Value, scale: Value | None, letter: str) -> Value:
    if scale is None:
        return x
    epsilon = node.float(f"{letter}_norm_epsilon", node.float("qk_norm_epsilon", 1e-6))
    return statistics.normalize(statistics.widened(x), [-1], epsilon, centers=False).astype(x.dtype) * scale


def _written(past: Value | None, new: Value, slots: Value, starts: Value) -> Value:
    """Fills each sample's slots with its old rows up to its start, then the new rows, and then zeros."""
    if past is None:
        raise FileError("it has cached keys, but no cached values")
    rows = concat([past, new], 2).apply(Pad(((0, 0), (0, 0), (0, 1), (0, 0))))
    sources = select(slots < starts, slots, (slots - starts).minimum(new.shape[2]) + past.shape[2])
    return lookups.gather(rows, sources.broadcast_to((new.shape[0], slots.shape[1])), 2, batch_axes=1)
