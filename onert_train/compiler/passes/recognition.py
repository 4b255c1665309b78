"""Recognises layer norm, RMS norm, GELU, softmax and sigmoid that an exporter has taken apart.

Exporters arrange one formula in many ways, so a small region of operations on one activation is brought to a canonical
form, and is replaced only if that is a candidate's own. A miss costs only speed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import permutations, product
from math import pi, sqrt
from typing import NamedTuple

from onert_train.compiler.passes.algebra import Algebra, Formula
from onert_train.ir import Graph, Op, Operation, TensorType
from onert_train.ops import elementwise, maths, reduction
from onert_train.ops.movement import BroadcastTo, Reshape
from onert_train.ops.normalization import Normalize
from onert_train.ops.value import Tracer

_ANCHORS = (elementwise.Sqrt, elementwise.Exp, maths.Erf, maths.Tanh, maths.Pow)
_FORMULAS: dict[type[Op], Callable[..., Formula]] = {
    **dict.fromkeys((elementwise.Add, elementwise.BiasAdd), operator.add),
    **dict.fromkeys((Reshape, BroadcastTo), lambda x: x),
    elementwise.Sub: operator.sub,
    elementwise.Mul: operator.mul,
    elementwise.Div: operator.truediv,
    elementwise.Neg: operator.neg,
    elementwise.Sqrt: lambda x: x**0.5,
    elementwise.Exp: lambda x: x.apply("exp"),
    maths.Erf: lambda x: x.apply("erf"),
    maths.Tanh: lambda x: x.apply("tanh"),
    maths.Pow: lambda x, exponent: x ** (exponent.terms[()] if list(exponent.terms) == [()] else 0),
    reduction.Max: lambda x: x.apply("max"),
    **dict.fromkeys((reduction.Mean, reduction.Sum), Formula.mean),
}
_SMALLEST_REGION, _LARGEST_REGION = 3, 20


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
        if type(operation.op) not in _FORMULAS:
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
    if not full.is_float or not full.rank or full.shape[-1] < 1 or graph.operands[result].type != full:
        return None
    if not all(_keeps_rows(graph, each, full, activations) for each in region):
        return None
    algebra, width = Algebra(), full.shape[-1]
    formulas = {x: algebra.atom("x")}
    vectors: dict[int, Formula] = {}
    with suppress(ArithmeticError):
        for operation in region:
            is_full = graph.types(operation.outputs) == (full,)
            for operand in (each for each in operation.inputs if each not in activations):
                given, data = graph.operands[operand].type, graph.operands[operand].data
                if given.size == 1 and data is not None:
                    formulas[operand] = algebra.number(float(data.item()))
                elif is_full and given.shape[-1:] == (given.size,) == (width,):
                    formulas[operand] = vectors[operand] = algebra.atom(f"vector {operand}")
                else:
                    return None
            y = _FORMULAS[type(operation.op)](*map(formulas.get, operation.inputs))
            formulas[operation.outputs[0]] = y * width if isinstance(operation.op, reduction.Sum) else y
        if len(vectors) > 2:
            return None
        for op, y in _candidates(formulas[x], full):
            if not vectors and y == formulas[result]:
                return _Match(op, x)
            for scale, offset in (
                permutations([*vectors, None][:2]) if vectors and isinstance(op, Normalize) else ()
            ):
                scaled = y if scale is None else y * vectors[scale]
                if formulas[result] == (scaled if offset is None else scaled + vectors[offset]):
                    return _Match(op, x, scale, offset)
    return None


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


def _candidates(x: Formula, full: TensorType) -> Iterator[tuple[Op, Formula]]:
    """Yields the definitions of the fused operations that use the functions that the region does."""
    atoms = list(x.algebra.atoms)
    functions = {function for function, _ in atoms}
    if "erf" in functions:
        yield maths.Gelu(), x * 0.5 * ((x * sqrt(0.5)).apply("erf") + 1)
    if "tanh" in functions:
        yield maths.Gelu(True), x * 0.5 * (((x + x**3 * 0.044715) * sqrt(2 / pi)).apply("tanh") + 1)
        yield elementwise.Sigmoid(), (x * 0.5).apply("tanh") * 0.5 + 0.5
    if "exp" in functions:
        yield elementwise.Sigmoid(), ((-x).apply("exp") + 1) ** -1
        yield elementwise.Sigmoid(), x.apply("exp") / (x.apply("exp") + 1)
        for powers in (x.apply("exp"), (x - x.apply("max")).apply("exp")):
            yield reduction.Softmax(full.rank - 1), powers / (powers.mean() * full.shape[-1])
    (mean_square,) = (x * x).mean().terms
    # The epsilon is the constant beside the mean square under a root.
    bases = [base.terms for function, base in atoms if base and function == "power"]
    epsilons = [terms[()] / terms[mean_square] for terms in bases if {(), mean_square} <= terms.keys()]
    for epsilon, centers in product(epsilons, (True, False)):
        centred = x - x.mean() if centers else x
        if epsilon > 0:
            yield Normalize(epsilon, centers), centred * ((centred * centred).mean() + epsilon) ** -0.5


def _emit(tracer: Tracer, match: _Match, last: Operation) -> None:
    tracer.origin = last.origin
    y = tracer.value(match.x).apply(match.op)
    if match.scale is not None:
        y = y * tracer.value(match.scale)
    if match.offset is not None:
        y = y + tracer.value(match.offset)
    tracer.operations[-1] = tracer.operations[-1]._replace(outputs=last.outputs)
