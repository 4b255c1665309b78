"""Reductions, rankings, running sums and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import TypeAlias

import numpy as np

from onert_train.formats.onnx.operators.attributes import listed, single
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import BOOL
from onert_train.ops.comparison import Equal
from onert_train.ops.composites import lookups, statistics
from onert_train.ops.composites.shapes import reverse
from onert_train.ops.indexing import ArgMax
from onert_train.ops.reduction import LogSoftmax, Prod, Softmax
from onert_train.ops.value import Value

# Over the given axes, which stay with size 1.
Reducer: TypeAlias = Callable[[Value, Sequence[int]], Value]


def _extreme(x: Value, axes: Sequence[int], largest: bool) -> Value:
    if x.dtype == BOOL or all(x.shape[axis] for axis in axes):
        return (statistics.reduce_max if largest else statistics.reduce_min)(x, axes, True)
    low, high = (-inf, inf) if x.type.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return x.sum(axes, True) + (low if largest else high)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    # A finite shift, or infinities would be subtracted from themselves.
    limit = float(np.finfo(x.dtype).max)
    shift = _extreme(x, axes, largest=True).clip(-limit, limit)
    return (x - shift).exp().sum(axes, True).log() + shift


def _in_floats(reducer: Reducer) -> Reducer:
    return lambda x, axes: reducer(statistics.widened(x), axes).astype(x.dtype)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: abs(x).sum(axes, True),
    "ReduceL2": _in_floats(lambda x, axes: statistics.norm(x, axes, 2)),
    "ReduceLogSum": _in_floats(lambda x, axes: x.sum(axes, True).log()),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": lambda x, axes: _extreme(x, axes, largest=True),
    "ReduceMean": _in_floats(lambda x, axes: x.mean(axes, True)),
    "ReduceMin": lambda x, axes: _extreme(x, axes, largest=False),
    "ReduceProd": lambda x, axes: x.reduce(Prod, axes, True),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, True),
}


def _reduction(reducer: Reducer) -> Callable[..., Value]:
    def importer(node: Node, x: Value, axes: Value | None = None) -> Value:
        chosen = sorted(set(map(x.axis, listed(node, "axes", axes))))
        if not chosen and not node.int("noop_with_empty_axes", 0):
            chosen = list(range(x.rank))
        return _kept(node, reducer(x, chosen), chosen)

    return importer


for _kind, _reducer in _REDUCERS.items():
    operator(_kind)(_reduction(_reducer))


def _kept(node: Node, y: Value, axes: Sequence[int]) -> Value:
    if node.int("keepdims", 1):
        return y
    return y.reshape(size for axis, size in enumerate(y.shape) if axis not in axes)


@operator("ArgMax")
def arg_max(node: Node, x: Value) -> Value:
    axis = x.axis(node.int("axis", 0))
    if node.int("select_last_index", 0):
        return _kept(node, x.shape[axis] - 1 - reverse(x, axis).apply(ArgMax(axis)), [axis])
    return _kept(node, x.apply(ArgMax(axis)), [axis])


@operator("ArgMin")
def arg_min(node: Node, x: Value) -> Value:
    return arg_max(node, lookups.opposite(x))


@operator("TopK")
def top_k(node: Node, x: Value, k: Value | None = None) -> tuple[Value, Value]:
    count = node.int("k") if k is None else single(k, "count")
    return lookups.top_k(x, count, x.axis(node.int("axis", -1)), bool(node.int("largest", 1)))


@operator("CumSum")
def cumulative_sum(node: Node, x: Value, axis: Value) -> Value:
    exclusive, backwards = bool(node.int("exclusive", 0)), bool(node.int("reverse", 0))
    return statistics.cumulative_sum(x, x.axis(single(axis, "axis")), exclusive, backwards)


@operator("Softmax")
def softmax(node: Node, x: Value) -> Value:
    return _along_axis(node, x, lambda rows, axis: rows.apply(Softmax(axis)))


@operator("LogSoftmax")
def log_softmax(node: Node, x: Value) -> Value:
    return _along_axis(node, x, lambda rows, axis: rows.apply(LogSoftmax(axis)))


@operator("Hardmax")
def hardmax(node: Node, x: Value) -> Value:
    def marked(rows: Value, axis: int) -> Value:
        positions = lookups.positions(rows, rows.shape, axis)
        return rows.apply(ArgMax(axis)).apply(Equal(), positions).astype(x.dtype)

    return _along_axis(node, x, marked)


def _along_axis(node: Node, x: Value, function: Callable[[Value, int], Value]) -> Value:
    """Applies it along the axis. Before opset 13, the axis and all that follow it count as one."""
    axis = x.axis(node.int("axis", -1 if node.opset >= 13 else 1))
    if not x.type.size:
        return x
    rows = x if node.opset >= 13 else x.reshape((*x.shape[:axis], prod(x.shape[axis:])))
    return function(rows, axis).reshape(x.shape)
