"""Computes only the rows that are read, as where a classifier takes one token of a transformer's last block.

A slice moves up through each operation that keeps those rows apart, and that nothing reads any other row of.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from onert_train.compiler.passes.transposes import transposed
from onert_train.ir import Graph, Op, Operation, Shape
from onert_train.ops.composites.attention import Attention
from onert_train.ops.elementwise import Elementwise
from onert_train.ops.indexing import Gather
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Reshape, Slice, Transpose
from onert_train.ops.normalization import Normalize
from onert_train.ops.reduction import Softmax
from onert_train.ops.rewriting import Match, Rewriter, Rule, rewrite
from onert_train.ops.value import Value


class _Rows(NamedTuple):
    """Part of a tensor seen as [outer, size, inner], along the middle. A reshape does not change it."""

    outer: int
    size: int
    inner: int
    taken: range

    def axis(self, shape: Shape) -> int | None:
        """Returns the axis that holds the middle one, perhaps merged with its neighbours."""
        for axis in range(len(shape)):
            if self.outer % prod(shape[:axis]) == 0 and self.inner % prod(shape[axis + 1 :]) == 0:
                return axis
        return None

    def carried(self, shape: Shape, axis: int, to_shape: Shape, to_axis: int) -> _Rows:
        """Returns the same rows of another tensor, which has the same axis elsewhere."""
        outer = self.outer // prod(shape[:axis]) * prod(to_shape[:to_axis])
        inner = self.inner // prod(shape[axis + 1 :]) * prod(to_shape[to_axis + 1 :])
        return self._replace(outer=outer, inner=inner)

    def shape(self, whole: Shape) -> Shape:
        axis = self.axis(whole)
        return tuple([n // self.size * len(self.taken) if at == axis else n for at, n in enumerate(whole)])

    def of(self, x: Value) -> Value:
        spread = x.reshape((self.outer, self.size, self.inner))
        return spread.apply(Slice((range(self.outer), self.taken, range(self.inner)))).reshape(
            self.shape(x.shape)
        )


def skip_unread_rows(graph: Graph) -> Graph:
    activations = graph.downstream(graph.inputs)
    graph = rewrite(graph, [Rule(Gather, _slice)], scope=lambda each: each.inputs[0] in activations)
    # For each operand, the rows that all its readers want, or None for all rows.
    wanted: dict[int, _Rows | None] = dict.fromkeys(graph.outputs)
    plans: dict[int, list[_Rows | None]] = {}
    for at, operation in reversed(list(enumerate(graph.operations))):
        plan = None
        if isinstance(operation.op, Slice):
            plan = [_sliced(operation.op, graph.operands[operation.inputs[0]].type.shape)]
        elif len(operation.outputs) == 1 and operation.outputs[0] in activations:
            if rows := wanted.get(operation.outputs[0]):
                plan = _needed(graph, operation, rows)
            if plan:
                plans[at] = plan
        for x, rows in zip(operation.inputs, plan or [None] * len(operation.inputs), strict=True):
            wanted[x] = rows if wanted.get(x, rows) == rows else None
    if not any(isinstance(graph.operations[at].op, MatMul) for at in plans):
        return graph
    parts: dict[tuple[int, _Rows], int] = {}

    def shorten(rewriter: Rewriter, match: Match) -> Operation | Value | None:
        op, inputs, (y, *_), *_ = operation = match.operation
        if isinstance(op, Slice):
            rows = wanted.get(inputs[0])
            return (
                rewriter.value(parts[inputs[0], rows]).reshape(rewriter.shape(y))
                if rows and (inputs[0], rows) in parts
                else None
            )
        if match.at not in plans:
            return None
        for x, rows in zip(inputs, plans[match.at], strict=True):
            if rows and (x, rows) not in parts:
                parts[x, rows] = rows.of(rewriter.value(x)).index
        first, *others = rewriter.values(
            parts[x, rows] if rows else x for x, rows in zip(inputs, plans[match.at], strict=True)
        )
        rows = wanted[y]
        assert rows is not None
        if isinstance(op, Transpose):
            part = transposed(first, op.order)
        else:
            part = first.apply(Reshape(rows.shape(op.shape)) if isinstance(op, Reshape) else op, *others)
        parts[y, rows] = part.index
        return operation  # It stays, until it is found to have no reader.

    return rewrite(graph, [Rule(Op, shorten)]).pruned()


def _slice(rewriter: Rewriter, match: Match) -> Value | None:
    """Turns a gather of one constant index into a slice."""
    op, (x, indices), (y,), *_ = match.operation
    assert isinstance(op, Gather)
    data, shape = rewriter.operands[indices].data, rewriter.shape(x)
    if (
        data is None
        or data.size != 1
        or rewriter.operands[x].type.is_dynamic
        or not -shape[op.axis] <= data.item() < shape[op.axis]
    ):
        return None
    index = data.item() % shape[op.axis]
    ranges = [range(index, index + 1) if axis == op.axis else range(size) for axis, size in enumerate(shape)]
    return rewriter.value(x).apply(Slice(tuple(ranges))).reshape(rewriter.shape(y))


def _sliced(op: Slice, shape: Shape) -> _Rows | None:
    """Returns the rows that a slice takes, if it takes some along one axis."""
    axes = [axis for axis, taken in enumerate(op.ranges) if taken != range(shape[axis])]
    if len(axes) != 1 or not all(op.ranges) or len(op.ranges[axis := axes[0]]) == shape[axis]:
        return None
    return _Rows(prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :]), op.ranges[axis])


def _needed(graph: Graph, operation: Operation, rows: _Rows) -> list[_Rows | None] | None:
    """Returns the rows of each input that give these of the result, if the operation keeps them apart."""
    op, types = operation.op, graph.types(operation.inputs)
    shapes, shape = [x.shape for x in types], graph.operands[operation.outputs[0]].type.shape
    if (axis := rows.axis(shape)) is None or any(x.is_dynamic for x in types):
        return None
    back = axis - len(shape)
    broadcast = [len(x) + back if len(x) + back >= 0 and x[back] > 1 else None for x in shapes]
    axes: list[int | None]
    if isinstance(op, Reshape):
        return None if rows.axis(shapes[0]) is None else [rows]
    if isinstance(op, Transpose):
        axes = [op.order[axis]]
    elif isinstance(op, Elementwise) or (isinstance(op, Normalize) and back < -1):
        axes = broadcast
    elif isinstance(op, Softmax) and op.axis != axis:
        axes = [axis]
    elif type(op) is MatMul and back == -2:
        axes = [len(shapes[0]) - (1 if op.transpose_a else 2), None]
    elif isinstance(op, Attention) and back == -2 and not (op.causal or op.has_ends):
        axes = [axis, None, None, *broadcast[3:]]
    else:
        return None
    return [
        None if own is None else rows.carried(shape, axis, x, own)
        for x, own in zip(shapes, axes, strict=True)
    ]
