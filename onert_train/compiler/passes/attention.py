"""Recognises attention that an exporter has spelled in plain operations.

From each product of softmax weights with values, it walks back through masks and scales to the product of queries with
keys. A miss costs only speed.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from math import inf, isfinite, nan, prod

from onert_train.compiler.target import Target
from onert_train.ir import FLOAT32, Graph, Op, Operation, Shape
from onert_train.ops.comparison import Equal, Not, Select
from onert_train.ops.composites.attention import Attention
from onert_train.ops.elementwise import Add, Div, Mul
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Reshape, Transpose
from onert_train.ops.reduction import Softmax
from onert_train.ops.rewriting import Match, Rewriter, Rule, rewrite, walk_back
from onert_train.ops.value import Value

# Where a number that scales may stand among an operation's inputs, and where scores that are masked may.
_FACTORS: dict[type[Op], tuple[int, ...]] = {Mul: (1, 0), Div: (1,)}
_MASKED: dict[type[Op], tuple[int, ...]] = {Add: (0, 1), Select: (1, 2)}


@dataclass
class _Scores:
    """What lies between a softmax and the product of queries with keys."""

    product: Operation
    shape: Shape  # Where the mask applies.
    is_transposed: bool = False  # The product is keys by queries.
    scale: float = 1
    mask: Operation | None = None  # An Add or a Select,
    masked: int = 0  # and the position of the scores among its inputs.
    mask_scale: float = 1


def recognise_attention(graph: Graph, target: Target, trained: Collection[int]) -> Graph:
    """Replaces spelled-out attention by one operation, if the first backend takes that and no layer is placed."""
    if target.placement or not any(type(each.op) is Softmax for each in graph.operations):
        return graph
    backend = next(each for name, each in target.backends.items() if name != "builtin")
    activations, changing = graph.downstream(graph.inputs), graph.downstream(trained)

    def fuse(rewriter: Rewriter, match: Match) -> Value | None:
        op, (weights, values), (y,), *_ = match.operation
        assert isinstance(op, MatMul)
        softmax, zeroes_blind = _softmax(graph, weights)
        if op.transpose_a or softmax is None or (scores := _scores(graph, softmax.inputs[0])) is None:
            return None
        factors = (*scores.product.inputs, values)
        (outer, *others) = {rewriter.shape(x)[:-2] for x in scores.product.inputs}
        if others or not outer or not activations.issuperset(factors):
            return None
        if not prod(outer) == prod(rewriter.shape(values)[:-2]) == prod(rewriter.shape(y)[:-2]) > 0:
            return None
        if rewriter.shape(values)[:-2] != rewriter.shape(weights)[:-2] or len(scores.shape) < 3:
            return None
        masks = [x for at, x in enumerate(scores.mask.inputs) if at != scores.masked] if scores.mask else []
        if not changing.isdisjoint(masks):
            return None
        product = scores.product.op
        assert isinstance(product, MatMul)
        (a, a_scale), (b, b_scale) = (_unscaled(rewriter, x) for x in scores.product.inputs)
        pair = [_turned(a, product.transpose_a), _turned(b, not product.transpose_b)]
        heads = prod(scores.shape[:-3]), scores.shape[-3]
        inputs = [
            *pair[:: -1 if scores.is_transposed else 1],
            _turned(rewriter.value(values), op.transpose_b),
        ]
        inputs = [x.reshape((*heads, *x.shape[-2:])) for x in inputs]
        attention = Attention(
            scores.scale * a_scale * b_scale,
            bias_replaces=scores.mask is not None and isinstance(scores.mask.op, Select),
            zeroes_blind=zeroes_blind,
        )
        inputs += [_bias(rewriter, scores, masks)] if masks else []
        if backend.refusal(attention, tuple([x.type for x in inputs])) is not None:
            return None
        return inputs[0].apply(attention, *inputs[1:]).reshape(rewriter.shape(y))

    fused = rewrite(graph, [Rule(MatMul, fuse)])
    return graph if fused is graph else fused.pruned()


def stop_blind_gradients(graph: Graph, trained: Collection[int]) -> Graph:
    """Passes no gradient through a row of -inf, where a Select may discard the NaN that a softmax makes of it.

    The gradient would be zero times NaN. Every value stays as it was.
    """

    def guard(rewriter: Rewriter, match: Match) -> Value | None:
        op, (operand,), (y,), *_ = match.operation
        assert isinstance(op, Softmax)
        readers = {type(graph.operations[at].op) for at in graph.users[y]}
        if readers - {Equal} != {Select} or y not in graph.downstream(trained):
            return None
        x = rewriter.value(operand)
        is_blind = x.max(op.axis, keepdims=True).equal(-inf)
        return is_blind.apply(Select(), x.lift(nan), is_blind.apply(Select(), x.lift(0), x).apply(op))

    return rewrite(graph, [Rule(Softmax, guard)])


def _number(graph: Graph, operand: int) -> float | None:
    data = graph.operands[operand].data
    return float(data.item()) if data is not None and data.size == 1 and data.dtype == FLOAT32 else None


def _private(graph: Graph, operand: int, readers: int = 1) -> Operation | None:
    """Returns what makes an operand that nothing else needs, behind any reshape of the axes before the last two."""
    while len(graph.users[operand]) == readers and operand not in graph.outputs:
        if (operation := graph.definition(operand)) is None or not isinstance(operation.op, Reshape):
            return operation
        if graph.operands[operand := operation.inputs[0]].type.shape[-2:] != operation.op.shape[-2:]:
            break
        readers = 1
    return None


def _is(operation: Operation | None, op: Op, *inputs: int) -> bool:
    return operation is not None and operation.op == op and operation.inputs[: len(inputs)] == inputs


def _softmax(graph: Graph, weights: int) -> tuple[Operation | None, bool]:
    """Returns the softmax that gives the weights, and whether its NaN are made zeros, as PyTorch exports it."""
    operation, zeroes = _private(graph, weights), False
    if operation and isinstance(operation.op, Select) and _number(graph, operation.inputs[1]) == 0:
        is_nan, x = _private(graph, operation.inputs[0]), operation.inputs[2]
        if is_nan and _is(is_nan, Not()) and _is(_private(graph, is_nan.inputs[0]), Equal(), x, x):
            operation, zeroes = _private(graph, x, 3), True
    if operation and _is(operation, Softmax(graph.operands[operation.outputs[0]].type.rank - 1)):
        return operation, zeroes
    return None, False


def _scaling(graph: Graph, operation: Operation) -> tuple[int, float] | None:
    """Returns the operand and the factor, if the operation multiplies by a number."""
    for at in _FACTORS.get(type(operation.op), ()):
        x, number = operation.inputs[1 - at], _number(graph, operation.inputs[at])
        if number and isfinite(number) and graph.types((x,)) == graph.types(operation.outputs):
            return x, 1 / number if isinstance(operation.op, Div) else number
    return None


def _scores(graph: Graph, operand: int, may_mask: bool = True) -> _Scores | None:
    if (operation := _private(graph, operand)) is None:
        return None
    op, inputs, (result, *_), *_ = operation
    shape = graph.operands[result].type.shape
    if type(op) is MatMul:
        return _Scores(operation, shape)
    if scaling := _scaling(graph, operation):
        if found := _scores(graph, scaling[0], may_mask):
            found.scale *= scaling[1]
            found.mask_scale *= scaling[1] if found.mask else 1
        return found
    if isinstance(op, Transpose) and op.order == _last_two_swapped(len(shape)):
        if found := _scores(graph, inputs[0], False):
            found.shape, found.is_transposed = shape, not found.is_transposed
        return found
    for at in _MASKED.get(type(op), ()) if may_mask else ():
        # A fill of zero could not be told from no fill.
        is_mask = isinstance(op, Add) or _number(graph, inputs[3 - at])
        is_whole = graph.operands[inputs[at]].type.shape == shape
        if is_mask and is_whole and (found := _scores(graph, inputs[at], False)):
            found.shape, found.mask, found.masked = shape, operation, at
            return found
    return None


def _bias(rewriter: Rewriter, scores: _Scores, masks: list[int]) -> Value:
    bias, *fill = rewriter.values(masks)
    if fill:
        choices = [fill[0].lift(0), fill[0]]
        bias = bias.apply(Select(), *choices[:: 1 if scores.masked == 1 else -1])
    if scores.mask_scale != 1:
        bias *= scores.mask_scale
    *outer, heads, queries, _ = (1,) * (len(scores.shape) - bias.rank) + bias.shape
    if prod(outer) > 1:
        outer = list(scores.shape[:-3])
    whole = (*outer, heads, queries, scores.shape[-1])
    if prod(whole) > bias.type.size:
        bias = bias.broadcast_to(whole)
    return bias.reshape((prod(outer), *whole[-3:]))


def _unscaled(rewriter: Rewriter, operand: int) -> tuple[Value, float]:
    """Emits an operand again without the numbers that it was multiplied by, among its last moves."""
    graph = rewriter.graph

    def passes(operation: Operation) -> bool:
        return isinstance(operation.op, Reshape | Transpose) or _scaling(graph, operation) is not None

    def source(operation: Operation) -> int:
        return (_scaling(graph, operation) or operation.inputs)[0]

    first, passed = walk_back(graph, operand, passes, source)
    x, scale = rewriter.value(first), 1.0
    for operation in passed:
        if scaling := _scaling(graph, operation):
            scale *= scaling[1]
        elif x.index == operation.inputs[0]:
            x = rewriter.value(operation.outputs[0])
        else:
            x = x.apply(operation.op)
    return x, scale


def _last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _turned(x: Value, is_transposed: bool) -> Value:
    return x.transpose(_last_two_swapped(x.rank)) if is_transposed else x
