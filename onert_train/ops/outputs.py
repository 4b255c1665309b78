"""Infers from a graph's structure whether an output holds logits or probabilities, and where its classes lie."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import permutations
from math import inf, prod
from typing import Any, Literal, NamedTuple

import numpy as np

from onert_train.ir import Graph, Op, Operation, Shape
from onert_train.ops import elementwise as ew
from onert_train.ops import maths
from onert_train.ops.base import Differentiable
from onert_train.ops.composite import outlined
from onert_train.ops.control import If
from onert_train.ops.indexing import Gather
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Concat, Reshape, Transpose
from onert_train.ops.normalization import BatchNorm, Normalize
from onert_train.ops.pooling import Pool2D
from onert_train.ops.quantization import FakeQuantize
from onert_train.ops.reduction import LogSoftmax, Max, Mean, Softmax, Sum
from onert_train.ops.rewriting import (
    converts,
    walk_back,
)
from onert_train.ops.window import Sliding

_SLACK = 0.01  # A quantized constant misses a half or a third by up to this much.
_LARGEST_READ = 2**14  # Larger constants are weights, which stay unread in the mapped file.
_RANGES: dict[type[Op], tuple[float, float]] = {
    **dict.fromkeys((ew.Abs, ew.Exp, ew.Softplus, ew.Sqrt), (0, inf)),
    **dict.fromkeys((maths.Tanh, maths.Erf), (-1, 1)),
}
_ARITHMETIC = {
    ew.Add: np.add,
    ew.BiasAdd: np.add,
    ew.Sub: np.subtract,
    ew.Mul: np.multiply,
    ew.Div: np.divide,
}


class OutputInfo(NamedTuple):
    values: Literal["logits", "probabilities", "unknown"] = "unknown"
    # What made it: "softmax" (or any other scaling of rows to a sum of one), "log_softmax" or "sigmoid".
    activation: str | None = None
    class_axis: int = -1  # Counted from the end, so that it holds with and without the batch axis.


class _Facts(NamedTuple):
    # "constant", an activation, "layer" for an affine function of a layer's result, "mixed" for a softmax times
    # a matrix, or nothing.
    kind: str = ""
    axis: int | None = None  # Of a layer's units, or of a softmax. Counted from the end.
    low: Any = -inf  # The bounds are numbers, or arrays that broadcast to the operand.
    high: Any = inf


def describe_output(graph: Graph, output: int) -> OutputInfo:
    """Classifies an output. Its classes lie along its softmax, or else along its last layer's units."""
    (kind, axis, low, high), shape = _trace(outlined(graph), [output])[0], graph.operands[output].type.shape
    # One unit at each of several positions scores the positions, unless they are an image's.
    if axis is None or axis == -len(shape) or (shape[axis] == 1 and len(shape) < 4):
        axis = -1
    if kind in ("layer", "log_softmax"):
        return OutputInfo("logits", None if kind == "layer" else kind, axis)
    if kind == "softmax":
        return OutputInfo("probabilities", kind, axis)
    if np.min(low) > -_SLACK and np.max(high) < 1 + _SLACK:
        is_sigmoid = kind == "sigmoid" and np.min(high - low) > 1 - _SLACK
        return OutputInfo("probabilities", kind if is_sigmoid else None, axis)
    return OutputInfo("unknown", None, axis)


def without_axis(shape: Shape, axis: int) -> Shape:
    """Gives the shape of the class numbers for scores of `shape`."""
    return shape[:axis] + shape[axis:][1:]


@np.errstate(all="ignore")
def _trace(graph: Graph, operands: Sequence[int]) -> list[_Facts]:
    known: dict[int, _Facts] = {}
    varying = graph.downstream(graph.inputs)

    def facts(operand: int) -> _Facts:
        x = graph.operands[operand]
        if operand not in known and x.data is not None and 0 < x.type.size <= _LARGEST_READ:
            known[operand] = _Facts("constant", None, *[np.asarray(x.real, float)] * 2)
        return known.get(operand, _Facts("" if operand in varying else "constant"))

    # A layer starts afresh, so little lies between the last ones and the output.
    needed, tail = set(operands), []
    for operation in reversed(graph.operations):
        if not needed.isdisjoint(operation.outputs):
            tail.append(operation)
            needed.update(() if _is_convolution(operation.op) else operation.inputs)
    for operation in reversed(tail):
        op, output = operation.op, operation.outputs[0]
        if isinstance(op, If):
            branches = (_trace(each, each.outputs) for each in (op.then, op.otherwise))
            known.update(zip(operation.outputs, map(_either, zip(*branches, strict=True)), strict=True))
        elif isinstance(op, MatMul) and output in varying:
            # A matrix that merges classes gives probabilities again; only a bias shows that it is a layer.
            is_mixed = any(x in known and known[x].kind == "softmax" for x in operation.inputs)
            known[output] = _Facts(
                "mixed" if is_mixed else "layer", -1 if operation.inputs[0] in varying else -2
            )
        elif _is_convolution(op) or (
            isinstance(op, Gather) and operation.inputs[0] not in varying and output in varying
        ):
            known[output] = _Facts("layer", -1)
        elif isinstance(op, Differentiable) and operation.inputs:
            inputs = list(map(facts, operation.inputs))
            found = _values(graph, operation, inputs)
            axis = _class_axis(graph, operation, inputs) if found.axis is None else found.axis
            kind = found.kind.removeprefix("constant") if output in varying else "constant"
            known[output] = found._replace(kind=kind, axis=axis)
    return list(map(facts, operands))


def _is_convolution(op: Op) -> bool:
    return isinstance(op, Sliding) and not isinstance(op, Pool2D)


def _common(items: Sequence[Any], otherwise: Any) -> Any:
    return items[0] if len(set(items)) == 1 else otherwise


def _either(parts: Sequence[_Facts]) -> _Facts:
    """Describes a tensor whose elements are taken from `parts`, or are means of theirs."""
    kinds, axes, lows, highs = zip(*parts, strict=True)
    kind = _common([each for each in kinds if each != "constant"], "")
    return _Facts(kind, _common(axes, None), min(map(np.min, lows)), max(map(np.max, highs)))


def _class_axis(graph: Graph, operation: Operation, inputs: Sequence[_Facts]) -> int | None:
    op, new = operation.op, graph.operands[operation.outputs[0]].type.shape
    old, axis = graph.operands[operation.inputs[0]].type.shape, inputs[0].axis
    if axis is not None and isinstance(op, Transpose):
        return op.order.index(axis % len(old)) - len(new)
    if axis is not None and isinstance(op, Reshape):
        same = (
            at for at in range(-len(new), 0) if (prod(new[:at]), new[at]) == (prod(old[:axis]), old[axis])
        )
        return max(same, default=None)
    if len(old) != len(new) and not isinstance(op, ew.Elementwise):
        return None
    found: int | None = _common([each.axis for each in inputs if each.axis is not None], None)
    return found


def _values(graph: Graph, operation: Operation, inputs: Sequence[_Facts]) -> _Facts:
    """Leaves the axis open, unless the operation sets it."""
    op, x = operation.op, inputs[0]._replace(axis=None)
    shape = graph.operands[operation.inputs[0]].type.shape
    if isinstance(op, Softmax):
        return _Facts("softmax", op.axis - len(shape), 0, 1)
    if isinstance(op, LogSoftmax):
        return _Facts("log_softmax", op.axis - len(shape))
    if isinstance(op, ew.Sigmoid):
        return _Facts("sigmoid", None, 0, 1)
    if isinstance(op, ew.Exp) and x.kind == "log_softmax":
        return _Facts("softmax", None, 0, 1)
    if isinstance(op, ew.Neg):
        return _Facts("layer" if x.kind == "layer" else "", None, -x.high, -x.low)
    if isinstance(op, ew.Log):
        return _Facts("log_softmax" if x.kind == "softmax" else "")
    if isinstance(op, ew.Clip):
        # A clip this close to 0 and 1 only guards a later logarithm.
        is_guard = x.kind in ("softmax", "sigmoid") and op.low < _SLACK and op.high > 1 - _SLACK
        bounds = (np.clip(bound, op.low, op.high) for bound in (x.low, x.high))
        return _Facts(x.kind if is_guard else "", None, *bounds)
    own = graph.operands[operation.outputs[0]].quantization
    if own and isinstance(op, FakeQuantize) and not x.kind:
        return _Facts(
            "",
            None,
            *(np.clip(bound, np.min(own.bounds[0]), np.max(own.bounds[1])) for bound in (x.low, x.high)),
        )
    if type(op) in _RANGES:
        return _Facts("", None, *_RANGES[type(op)])
    if isinstance(op, Normalize | BatchNorm):
        return _Facts("layer")
    if type(op) in _ARITHMETIC:
        return _arithmetic(graph, operation, *inputs)
    if isinstance(op, Sum | Mean | Max):
        across = inputs[0].axis is not None and inputs[0].axis + len(shape) in op.axes
        count = prod(shape[axis] for axis in op.axes) if isinstance(op, Sum) else 1
        kind = "" if across and x.kind == "softmax" else x.kind
        return _Facts(kind, None, np.min(x.low) * count, np.max(x.high) * count)
    if isinstance(op, Concat | maths.Maximum | maths.Minimum):
        joined = _either(inputs)._replace(axis=None)
        return joined if isinstance(op, Concat) or joined.kind != "layer" else _Facts("", None, *joined[2:])
    if isinstance(op, Pool2D | Gather) or (isinstance(op, Differentiable) and op.preserves_values):
        return x if isinstance(op, ew.Elementwise) else _either([x])
    return _Facts()


def _arithmetic(graph: Graph, operation: Operation, a: _Facts, b: _Facts) -> _Facts:
    op, kinds = operation.op, {a.kind, b.kind} - {"constant"}
    if graph.operands[operation.outputs[0]].type.is_dynamic:
        return _Facts()
    if np.all(a.low >= 0) and np.all(b.low >= 0) and (axis := _normalised_axis(graph, operation)):
        return _Facts("softmax", axis, 0, 1)
    if np.size(a.low) * np.size(b.low) > _LARGEST_READ:
        a, b = _either([a]), _either([b])
    corners = [_ARITHMETIC[type(op)](x, y) for x in a[2:] for y in b[2:]]  # type: ignore[index]
    low, high = reduce(np.fmin, corners), reduce(np.fmax, corners)
    if isinstance(op, ew.Div) and not np.all((b.low >= 0) | (b.high < 0)):
        low, high = -inf, inf
    if isinstance(op, ew.Mul) and operation.inputs[0] == operation.inputs[1]:
        low = np.fmax(low, 0)
    is_sum = isinstance(op, ew.Add | ew.Sub)
    is_scaled = b.kind == "constant" or (a.kind == "constant" and isinstance(op, ew.Mul))
    if (kinds & {"layer", "log_softmax"} and (is_sum or is_scaled)) or ("mixed" in kinds and is_sum):
        return _Facts("layer")
    if "softmax" in kinds and np.all(low >= 0):
        # Rows stay in proportion to probabilities when they are added, or scaled as a whole.
        rows, other = (a, b) if a.kind == "softmax" else (b, a)
        shape = graph.operands[operation.inputs[rows is a]].type.shape
        is_whole = rows.axis is not None and (len(shape) < -rows.axis or shape[rows.axis] == 1)
        if (other.kind == "softmax" or np.all(other.high < _SLACK)) if is_sum else is_whole:
            return _Facts("softmax", rows.axis, low, high)
    # A quotient between 0 and 1 is a sigmoid spelled out.
    is_sigmoid = kinds == {"sigmoid"} or (isinstance(op, ew.Div) and a.kind == "constant")
    return _Facts("sigmoid" if is_sigmoid else "", None, low, high)


def _unrounded(graph: Graph, operand: int) -> int:
    return walk_back(graph, operand, converts)[0]


def _normalised_axis(graph: Graph, operation: Operation) -> int | None:
    """Finds the axis along which a quotient, or a product with a reciprocal, divides a tensor by its own sum."""
    if isinstance(operation.op, ew.Div):
        return _summed_axis(graph, *operation.inputs)
    for x, factor in permutations(operation.inputs) if isinstance(operation.op, ew.Mul) else ():
        inner = graph.definition(_unrounded(graph, factor))
        if inner and isinstance(inner.op, ew.Div) and np.all(graph.operands[inner.inputs[0]].data == 1):
            return _summed_axis(graph, x, inner.inputs[1])
    return None


def _summed_axis(graph: Graph, x: int, divisor: int) -> int | None:
    """Finds the axis along which `divisor` sums `x`, perhaps with a small guard against zero."""
    shape = graph.operands[divisor].type.shape
    while (operation := graph.definition(_unrounded(graph, divisor))) is not None:
        op, (divisor, *others) = operation.op, operation.inputs or (divisor,)
        if isinstance(op, Sum):
            is_own = (
                _unrounded(graph, divisor) == _unrounded(graph, x)
                and len(op.axes) == 1
                and graph.operands[operation.outputs[0]].type.shape == shape
            )
            return op.axes[0] - len(shape) if is_own else None
        if isinstance(op, ew.Add | maths.Maximum):
            guard = graph.operands[others[0]]
            if guard.type.size != 1 or guard.real is None or abs(guard.real) > _SLACK:
                break
        elif not (
            isinstance(op, Reshape) or (isinstance(op, ew.Clip) and op.low < _SLACK and op.high == inf)
        ):
            break
    return None
