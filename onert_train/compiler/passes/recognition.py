"""Recognises layer norm, RMS norm, softmax and the activations that an exporter has taken apart.

Exporters arrange one formula in many ways, so a small region of operations on one activation is brought to a canonical
form, and is replaced only if that is a candidate's own. A miss costs only speed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import permutations, product
from math import isfinite, pi, sqrt
from typing import NamedTuple

from onert_train.compiler.passes.algebra import Algebra, Formula
from onert_train.ir import Graph, Op, Operation, TensorType
from onert_train.ops import elementwise, maths, reduction
from onert_train.ops.movement import BroadcastTo, Reshape
from onert_train.ops.normalization import Normalize
from onert_train.ops.rewriting import (
    Match,
    Pattern,
    Rewriter,
    Rule,
    rewrite,
)
from onert_train.ops.value import Value

_ANCHORS = (elementwise.Sqrt, elementwise.Exp, maths.Erf, maths.Tanh, maths.Pow, elementwise.Clip)
_FORMULAS: dict[type[Op], Callable[..., Formula]] = {
    **dict.fromkeys((elementwise.Add, elementwise.BiasAdd), operator.add),
    **dict.fromkeys((Reshape, BroadcastTo), lambda x: x),
    elementwise.Sub: operator.sub,
    elementwise.Mul: operator.mul,
    elementwise.Div: operator.truediv,
    elementwise.Neg: operator.neg,
    elementwise.Sqrt: lambda x: x**0.5,
    elementwise.Exp: lambda x: x.apply("exp"),
    elementwise.Clip: lambda x, low, high: (
        ((x + -low) * (1 / (high - low))).apply("clip") * (high - low) + low
    ),
    maths.Erf: lambda x: x.apply("erf"),
    maths.Tanh: lambda x: x.apply("tanh"),
    maths.Pow: lambda x, exponent: x ** (exponent.terms[()] if list(exponent.terms) == [()] else 0),
    reduction.Max: lambda x: x.apply("max"),
    **dict.fromkeys((reduction.Mean, reduction.Sum), Formula.mean),
}
_SMALLEST_REGION, _LARGEST_REGION = 3, 20


class _Found(NamedTuple):
    op: Op
    scale: int | None = None
    offset: int | None = None


def recognise(graph: Graph) -> Graph:
    """Replaces each spelled-out formula by its fused operation. Scalar constants must have been folded."""
    sigmoids = [Pattern(elementwise.Sigmoid, x) for x in (Pattern(elementwise.Mul, "x", "number"), "x")]
    rules = [Rule(Pattern(elementwise.Mul, "x", gate), partial(_activation, maths.Silu)) for gate in sigmoids]
    rules.append(Rule(Pattern(maths.PRelu, "x", "number"), partial(_activation, maths.LeakyRelu)))
    return rewrite(_recognise_formulas(graph), rules)


def _activation(kind: Callable[[float], Op], rewriter: Rewriter, match: Match) -> Value | None:
    """Applies an activation of this kind, if the match's number is a constant. Without a number, that is one."""
    x = rewriter.value(match.operands["x"])
    if "number" not in match.operands:
        return x.apply(kind(1.0))
    number = rewriter.operands[match.operands["number"]].data
    if number is None or number.size != 1 or number.ndim > x.rank:
        return None
    return x.apply(kind(float(number.item())))


def _has_formula(op: Op) -> bool:
    if isinstance(op, elementwise.Clip):
        return isfinite(op.high - op.low)
    return type(op) in _FORMULAS


def _recognise_formulas(graph: Graph) -> Graph:
    # Only what follows an anchor closely can end a region.
    distance: dict[int, int] = {}
    for op, inputs, outputs, *_ in graph.operations:
        if not _has_formula(op):
            continue
        if isinstance(op, _ANCHORS):
            distance[outputs[0]] = 1
        elif (nearest := min([distance.get(x, _LARGEST_REGION) for x in inputs])) < _LARGEST_REGION:
            distance[outputs[0]] = nearest + 1
    if not distance:
        return graph
    activations = graph.downstream(graph.inputs)
    # Layers repeat, and the algebra is slow.
    misses: set[Hashable] = set()
    hits: dict[Hashable, tuple[_Found, list[int]]] = {}

    def fuse(rewriter: Rewriter, match: Match) -> Value | None:
        for region, x in reversed(list(_regions(graph, match.at, activations))):
            operations = [graph.operations[at] for at in region]
            key, operands = _spelling(graph, operations, activations)
            if key not in misses and key not in hits:
                if found := _identify(graph, operations, x, activations):
                    hits[key] = found, operands
                else:
                    misses.add(key)
            if key in hits:
                found, first_operands = hits[key]
                ours = dict(zip(first_operands, rewriter.values(operands), strict=True))
                rewriter.absorb(region[:-1])
                y = rewriter.value(x).apply(found.op)
                y = y if found.scale is None else y * ours[found.scale]
                return y if found.offset is None else y + ours[found.offset]
        return None

    # From the end, so that a scale and an offset that are mixed into the formula are found with it.
    rules = [Rule(tuple(_FORMULAS), fuse)]
    return rewrite(graph, rules, backwards=True, scope=lambda each: each.outputs[0] in distance)


def _spelling(graph: Graph, region: Sequence[Operation], activations: set[int]) -> tuple[Hashable, list[int]]:
    """Returns all that identifying a region depends on, and its operands in the order that this numbers them."""
    mentioned = [x for each in region for x in (*each.inputs, *each.outputs)]
    numbers = {x: number for number, x in enumerate(dict.fromkeys(mentioned))}
    facts = [
        (own.type, x in activations, own.data.item() if own.data is not None and own.data.size == 1 else None)
        for x in numbers
        for own in [graph.operands[x]]
    ]
    return (*[each.op for each in region], *map(numbers.get, mentioned), *facts), list(numbers)


def _regions(graph: Graph, last: int, activations: set[int]) -> Iterator[tuple[list[int], int]]:
    """Yields ever larger sets of operations that end at `last`, read one activation, and give nothing else away."""
    region: set[int] = set()
    pending: set[int] = set()
    at = last
    while len(region) < _LARGEST_REGION:
        operation = graph.operations[at]
        if not _has_formula(operation.op):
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


def _identify(graph: Graph, region: Sequence[Operation], x: int, activations: set[int]) -> _Found | None:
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
            op = operation.op
            bounds = (op.low, op.high) if isinstance(op, elementwise.Clip) else ()
            y = _FORMULAS[type(op)](*map(formulas.get, operation.inputs), *bounds)
            formulas[operation.outputs[0]] = y * width if isinstance(op, reduction.Sum) else y
        if len(vectors) > 2:
            return None
        for op, y in _candidates(formulas[x], full):
            if not vectors and y == formulas[result]:
                return _Found(op)
            for scale, offset in (
                permutations([*vectors, None][:2]) if vectors and isinstance(op, Normalize) else ()
            ):
                scaled = y if scale is None else y * vectors[scale]
                if formulas[result] == (scaled if offset is None else scaled + vectors[offset]):
                    return _Found(op, scale, offset)
    return None


def _keeps_rows(graph: Graph, operation: Operation, full: TensorType, activations: set[int]) -> bool:
    """Tells whether it works on rows of the last axis, or on one number a row, so that one row stands for all."""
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
    if "clip" in functions:
        yield maths.HardSwish(), x * (x * (1 / 6) + 0.5).apply("clip")
    if "exp" in functions:
        yield maths.Silu(), x / ((-x).apply("exp") + 1)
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
