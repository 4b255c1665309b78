"""Recognises layer norm, RMS norm, GELU, softmax and sigmoid that an exporter has taken apart.

Exporters arrange the same formula in many ways, so no arrangement is listed here. A small region of smooth
operations on one activation is computed in float64 on inputs from 0.001 to 30, and compared with each candidate.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from onert_train.backends.reference.registry import compute
from onert_train.ir import Array, Graph, Op, Operation, TensorType
from onert_train.ops import elementwise, maths, reduction
from onert_train.ops.movement import BroadcastTo, Reshape
from onert_train.ops.normalization import Normalize
from onert_train.ops.value import Tracer

_ANCHORS = (elementwise.Sqrt, elementwise.Exp, maths.Erf, maths.Tanh, maths.Pow)
_SMOOTH = (*_ANCHORS, elementwise.Add, elementwise.Sub, elementwise.Mul, elementwise.Div, elementwise.Neg)
_REDUCTIONS = (reduction.Sum, reduction.Mean, reduction.Max)
_SMALLEST_REGION, _LARGEST_REGION = 3, 20
_WIDEST_ROW = 2**16
_MAGNITUDES = np.geomspace(1e-3, 10, 9)[:, None]
# Far above the rounding of float32 constants, and far below the gap between the two forms of GELU.
_TOLERANCE = 1e-5


class _Match(NamedTuple):
    op: Op
    x: int
    scale: int | None = None
    offset: int | None = None


def recognise(graph: Graph) -> Graph:
    """Scalar constants must have been folded."""
    if not any(isinstance(operation.op, _ANCHORS) for operation in graph.operations):
        return graph
    activations = graph.downstream(graph.inputs)
    matches: dict[int, _Match] = {}
    taken: set[int] = set()
    # From the end, so that a scale and an offset that are mixed into the formula are found with it.
    for last in reversed(range(len(graph.operations))):
        for region, x in () if last in taken else reversed(list(_regions(graph, last, activations))):
            if match := _identify(graph, [graph.operations[at] for at in region], x, activations):
                matches[last] = match
                taken.update(region)
                break
    tracer = Tracer(graph.with_operations(()))
    for at, operation in enumerate(graph.operations):
        if at in matches:
            _emit(tracer, matches[at], operation)
        elif at not in taken:
            tracer.operations.append(operation)
    return tracer.finish(graph.outputs) if matches else graph


def _regions(graph: Graph, last: int, activations: set[int]) -> Iterator[tuple[list[int], int]]:
    """Ever larger sets of operations that end at `last`, read one activation, and give nothing else away."""
    region: set[int] = set()
    pending: set[int] = set()
    at = last
    while len(region) < _LARGEST_REGION:
        operation = graph.operations[at]
        if not isinstance(operation.op, (*_SMOOTH, *_REDUCTIONS, Reshape, BroadcastTo)):
            return
        region.add(at)
        pending.update(activations.intersection(operation.inputs))
        if not pending:
            return
        latest = max(pending, key=lambda operand: graph.producer.get(operand, -1))
        is_whole = len(pending) == 1 and len(region) >= _SMALLEST_REGION
        if is_whole and any(isinstance(graph.operations[each].op, _ANCHORS) for each in region):
            yield sorted(region), latest
        if (
            latest not in graph.producer
            or latest in graph.outputs
            or not region.issuperset(graph.users[latest])
        ):
            return
        pending.remove(latest)
        at = graph.producer[latest]


def _identify(graph: Graph, region: Sequence[Operation], x: int, activations: set[int]) -> _Match | None:
    full, result = graph.operands[x].type, region[-1].outputs[0]
    if not full.is_float or not full.rank or not 0 < full.shape[-1] <= _WIDEST_ROW:
        return None
    if graph.operands[result].type != full or not all(
        _keeps_rows(graph, each, full, activations) for each in region
    ):
        return None
    random, width = np.random.default_rng(0), full.shape[-1]
    # Narrow rows are many, so that every magnitude is tried with either sign.
    magnitudes = _MAGNITUDES.repeat(-(-32 // width), axis=0)
    values: dict[int, Array] = {x: magnitudes * random.uniform(-2, 3, (len(magnitudes), width))}
    scalars, vectors = [], []
    for operand in dict.fromkeys(
        each for operation in region for each in operation.inputs if each not in activations
    ):
        type, data = graph.operands[operand].type, graph.operands[operand].data
        if type.size == 1 and data is not None:
            scalars.append(float(data.item()))
            values[operand] = np.array(scalars[-1])
        elif type.shape[-1:] == (type.size,) == (width,):
            vectors.append(operand)
            values[operand] = random.uniform(0.5, 2, width)
        else:
            return None
    for operation in region:
        op, inputs = operation.op, [values[operand] for operand in operation.inputs]
        op = _along_rows(op) if isinstance(op, _REDUCTIONS) else op
        op = BroadcastTo(values[x].shape) if isinstance(op, BroadcastTo) else op
        values[operation.outputs[0]] = inputs[0] if op.is_view else compute(op, inputs)[0]
    candidates = _candidates(
        x, full.rank, scalars, vectors, any(isinstance(each.op, _REDUCTIONS) for each in region)
    )
    return next((match for match in candidates if _agrees(match, values, result)), None)


def _along_rows(op: reduction.Reduction) -> Op:
    return type(op)((1,))


def _keeps_rows(graph: Graph, operation: Operation, full: TensorType, activations: set[int]) -> bool:
    """Whether it works on rows of the last axis, or on one number a row, so that a few rows stand for all."""
    op, per_row = operation.op, (full.shape[:-1], (*full.shape[:-1], 1))
    shapes = [
        graph.operands[x].type.shape for x in (*operation.inputs, *operation.outputs) if x in activations
    ]
    if isinstance(op, reduction.Reduction):
        return op.axes == (full.rank - 1,) and shapes[0] == full.shape
    if isinstance(op, Reshape):
        return all(shape in per_row for shape in shapes)
    if isinstance(op, BroadcastTo):
        return shapes == [per_row[1], full.shape]
    return all(shape == per_row[0] for shape in shapes) or all(
        shape in (full.shape, per_row[1]) for shape in shapes
    )


def _candidates(
    x: int, rank: int, scalars: Sequence[float], vectors: Sequence[int], reduces: bool
) -> Iterator[_Match]:
    if not vectors:
        plain = (
            [reduction.Softmax(rank - 1)]
            if reduces
            else [maths.Gelu(), maths.Gelu(True), elementwise.Sigmoid()]
        )
        yield from (_Match(op, x) for op in plain)
    if reduces and len(vectors) <= 2:
        # Never zero: that also fits a tiny epsilon outside the root, and would turn a constant row into NaN.
        for epsilon in dict.fromkeys(each for each in scalars if 0 < each < 1):
            for scale, offset in dict.fromkeys(permutations([*vectors, None, None][:2])):
                yield from (
                    _Match(Normalize(epsilon, centers), x, scale, offset) for centers in (True, False)
                )


def _agrees(match: _Match, values: Mapping[int, Array], result: int) -> bool:
    op = reduction.Softmax(1) if isinstance(match.op, reduction.Softmax) else match.op
    (y,) = compute(op, [values[match.x]])
    y = y * (1 if match.scale is None else values[match.scale]) + (
        0 if match.offset is None else values[match.offset]
    )
    return bool(np.allclose(values[result], y, rtol=_TOLERANCE, atol=_TOLERANCE / 10))


def _emit(tracer: Tracer, match: _Match, last: Operation) -> None:
    tracer.origin = last.origin
    y = tracer.value(match.x).apply(match.op)
    if match.scale is not None:
        y = y * tracer.value(match.scale)
    if match.offset is not None:
        y = y + tracer.value(match.offset)
    tracer.operations[-1] = tracer.operations[-1]._replace(outputs=last.outputs)
