"""Finds the operands that no gradient reaches, and the layer that stops it."""

from __future__ import annotations

from collections import defaultdict

from onert_train.ir import Graph, Operation, Origin
from onert_train.ops.comparison import Comparison
from onert_train.ops.elementwise import Add, Cast, Mul, Neg, Sign, Sub
from onert_train.ops.indexing import Ranking
from onert_train.ops.maths import Stepwise
from onert_train.ops.movement import Copy


def unreached(graph: Graph) -> dict[int, Origin]:
    """Maps each operand whose gradient is always zero to a layer that stops it.

    Exporters drop the `detach` of `x + (round(x) - x).detach()`, which leaves two paths that cancel. So a gradient
    is followed as multiples of later operands' gradients, for as long as it passes only sums.
    """
    multiples: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for output in graph.outputs:
        multiples[output][output] = 1
    stops: dict[int, Origin] = {}
    # No loss attaches to a model without a float output, which is an error of its own.
    for operation in (
        reversed(graph.operations) if any(x.is_float for x in graph.types(graph.outputs)) else ()
    ):
        terms = {key: n for x in operation.outputs for key, n in multiples[x].items() if n}
        if not terms or _is_flat(graph, operation):
            stop = (
                operation.origin if terms else next((stops[x] for x in operation.outputs if x in stops), None)
            )
            stops.update(dict.fromkeys(operation.inputs, stop) if stop else {})
            continue
        factors = _factors(graph, operation)
        if len(terms) > 1:
            terms = {operation.outputs[0]: 1}
        for at, x in enumerate(operation.inputs):
            for key, n in terms.items() if at in factors else [(-1 - operation.outputs[0], 1.0)]:
                multiples[x][key] += n * factors.get(at, 1)
    return {x: stop for x, stop in stops.items() if not any(multiples[x].values())}


def _is_flat(graph: Graph, operation: Operation) -> bool:
    op = operation.op
    if isinstance(op, Cast):
        return op.dtype.kind != "f" and graph.operands[operation.inputs[0]].type.is_float
    return isinstance(op, Stepwise | Sign | Comparison | Ranking)


def _factors(graph: Graph, operation: Operation) -> dict[int, float]:
    """Maps the inputs whose gradient is a known multiple of the output's to that multiple."""
    op, factors = operation.op, dict[int, float]()
    if isinstance(op, Add | Sub):
        factors = {0: 1, 1: -1 if isinstance(op, Sub) else 1}
    elif isinstance(op, Neg | Copy | Cast):
        factors = {0: -1 if isinstance(op, Neg) else 1}
    elif isinstance(op, Mul):
        # Converters write a subtraction as a product with -1.
        others = (graph.operands[x].data for x in reversed(operation.inputs))
        factors = {at: -1 for at, x in enumerate(others) if x is not None and x.size == 1 and x.item() == -1}
    shape = graph.operands[operation.outputs[0]].type.shape
    return {at: n for at, n in factors.items() if graph.operands[operation.inputs[at]].type.shape == shape}
