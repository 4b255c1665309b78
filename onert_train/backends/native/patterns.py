"""Rules for the chains of operations in attention and normalisation that one kernel can do."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.backends.native.fused import (
    Affine,
    Order,
    ScaledNormalizeGradient,
    SoftmaxGradient,
    StridedMatMul,
)
from onert_train.ir import FLOAT32, Op, Operand, Operation, TensorType
from onert_train.ops.elementwise import Add, BiasAdd, Mul, Sub
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Reshape, Transpose
from onert_train.ops.normalization import Normalize, NormalizeGradient
from onert_train.ops.reduction import Softmax, Sum
from onert_train.ops.rewriting import Match, Pattern, Rewriter, Rule
from onert_train.ops.value import Value

# With fewer channels, a row fills no vector.
MIN_CHANNELS = 4


def _fused(rewriter: Rewriter, match: Match, op: Op, *names: str) -> Operation | None:
    """Makes the operation on those of the named operands that the match has. The first has the result's type."""
    inputs = tuple([match.operands[name] for name in names if name in match.operands])
    x, y = rewriter.graph.types((inputs[0], *match.operation.outputs))
    if x != y or y.dtype != FLOAT32:
        return None
    first = rewriter.graph.operations[min(match.members)]
    return first._replace(op=op, inputs=inputs, outputs=match.operation.outputs)


def _op(rewriter: Rewriter, match: Match, name: str) -> Op | None:
    operation = rewriter.graph.definition(match.operands.get(name, -1))
    return operation.op if operation else None


def _softmax_gradient(rewriter: Rewriter, match: Match) -> Operation | None:
    shape = rewriter.shape(match.operands["dy"])
    if _op(rewriter, match, "sum") != Sum((len(shape) - 1,)) or rewriter.shape(match.operands["y"]) != shape:
        return None
    source = rewriter.graph.definition(match.operands["y"])
    if source is None or source.op != Softmax(
        len(shape) - 1
    ):  # The kernel takes each row of y to sum to one.
        return None
    return _fused(rewriter, match, SoftmaxGradient(), "dy", "y")


def _has_channel_vectors(rewriter: Rewriter, match: Match) -> bool:
    channels = rewriter.shape(match.operands["x"])[-1:]
    vectors = rewriter.graph.types(match.operands[x] for x in ("scale", "offset") if x in match.operands)
    return all(x.size >= MIN_CHANNELS and x.shape[-1:] == channels == (x.size,) for x in vectors)


def _normalize_gradient(rewriter: Rewriter, match: Match) -> Operation | None:
    x, gradient = match.operands["x"], _op(rewriter, match, "gradient")
    assert isinstance(gradient, NormalizeGradient)
    is_dense = rewriter.shape(match.operands.get("addend", x)) == rewriter.shape(x)
    if not (is_dense and _has_channel_vectors(rewriter, match)):
        return None
    return _fused(rewriter, match, ScaledNormalizeGradient(gradient), "dy", "x", "scale", "addend")


def _normalize_gradient_with_sums(rewriter: Rewriter, match: Match) -> list[Value] | None:
    """Sums for the gradients of the scale and the offset on the way, so that nothing saves the normalised x."""
    graph, (dy, x, scale) = rewriter.graph, (match.operands[name] for name in ("dy", "x", "scale"))
    gradient, shape, last = match.operation.op, rewriter.shape(x), match.operation
    assert isinstance(gradient, NormalizeGradient)

    def sum_of(operand: int) -> int | None:
        """Returns the position of the operand's sum over all rows."""
        for at in graph.users[operand]:
            op, result = graph.operations[at].op, graph.operations[at].outputs[0]
            is_sum = type(op) is Sum and len(shape) - 1 not in op.axes and rewriter.can_join(at, last)
            if is_sum and rewriter.operands[result].type.size == shape[-1]:
                return at
        return None

    def is_product(at: int) -> bool:
        op, inputs, *_ = graph.operations[at]
        source = graph.definition(inputs[-1]) if type(op) is Mul and inputs[0] == dy else None
        return source is not None and source[:2] == (Normalize(gradient.epsilon, gradient.centers), (x,))

    if rewriter.shape(dy) != shape or not _has_channel_vectors(rewriter, match):
        return None
    products = [graph.operations[at].outputs[0] for at in filter(is_product, graph.users[dy])]
    if not products or (for_scale := sum_of(products[0])) is None:
        return None
    sums = [at for at in (for_scale, sum_of(dy)) if at is not None]
    # It moves to the first of them, so what it reads must be there by then, and its readers must follow.
    start, inputs = min(sums), [dy, x, scale]
    if start > match.at or any(graph.producer.get(each, -1) > start for each in inputs):
        return None
    if (at := rewriter.sole_user(last)) is not None and type((add := graph.operations[at]).op) is Add:
        (addend,) = set(add.inputs) - set(last.outputs)
        if rewriter.shape(addend) == shape and graph.producer.get(addend, -1) < start:
            rewriter.put(at)
            last, inputs = add, [*inputs, addend]
    op = ScaledNormalizeGradient(gradient, len(sums))
    partials = [rewriter.add_operand(Operand(type)) for type in op.infer(rewriter.operands[dy].type)[1:]]
    placed = {
        start: [match.operation._replace(op=op, inputs=tuple(inputs), outputs=(*last.outputs, *partials))]
    }
    for at, partial in zip(sums, partials, strict=True):
        old = graph.operations[at]
        total = rewriter.add_operand(Operand(TensorType(FLOAT32, (1, shape[-1]))))
        placed.setdefault(at, []).append(old._replace(op=Sum((0,)), inputs=(partial,), outputs=(total,)))
        placed[at].append(old._replace(op=Reshape(rewriter.shape(old.outputs[0])), inputs=(total,)))
    for at, operations in placed.items():
        rewriter.put(at, *operations)
    return []


def _affine(rewriter: Rewriter, match: Match) -> Operation | None:
    if not _has_channel_vectors(rewriter, match):
        return None
    first = _op(rewriter, match, "normalized")
    assert isinstance(first, Normalize)
    return _fused(rewriter, match, Affine(first), "x", "scale", "offset")


def _strided_matmul(rewriter: Rewriter, match: Match) -> Operation | None:
    """Reads through the transposes before a batched matmul, and writes through one after it."""
    matmul = last = match.operation
    if not _is_batched_matmul(rewriter, matmul):
        return None
    assert isinstance(matmul.op, MatMul)
    inputs, orders = zip(*(_untransposed(rewriter, matmul, x) for x in matmul.inputs), strict=True)
    after, out_order = _transpose_after(rewriter, matmul)
    if not (any(orders) or out_order) or not rewriter.can_read(inputs, match.at):
        return None
    if after:
        rewriter.absorb(after)
        last = rewriter.graph.operations[after[0]]
    op = StridedMatMul(matmul.op, orders[0], orders[1], out_order)
    return matmul._replace(op=op, inputs=inputs, outputs=last.outputs)


def _is_batched_matmul(rewriter: Rewriter, operation: Operation) -> bool:
    return type(operation.op) is MatMul and all(len(rewriter.shape(x)) > 2 for x in operation.inputs)


def _transpose_after(rewriter: Rewriter, operation: Operation) -> tuple[Sequence[int], Order]:
    """Returns the position and the order of a transpose that this operation can write through, if any."""
    if _is_batched_matmul(rewriter, operation) and (at := rewriter.sole_user(operation)) is not None:
        op = rewriter.graph.operations[at].op
        # The kernel writes vectors along the rows or the columns.
        if isinstance(op, Transpose) and op.order[-1] >= len(op.order) - 2:
            return [at], op.order
    return (), None


def _untransposed(rewriter: Rewriter, matmul: Operation, operand: int) -> tuple[int, Order]:
    """Returns what `operand` is a transpose of, and the order, if matmuls alone read it."""
    graph = rewriter.graph
    at = graph.producer.get(operand)
    if at is None or operand in rewriter.external or not rewriter.can_join(at, matmul):
        return operand, None
    op, inputs, *_ = graph.operations[at]
    if (
        isinstance(op, Transpose)
        and len(op.order) - 1 in op.order[-2:]  # Vectors are read along one of the last two axes.
        and all(_is_batched_matmul(rewriter, graph.operations[user]) for user in graph.users[operand])
        and not ((maker := graph.definition(inputs[0])) and _transpose_after(rewriter, maker)[0])
    ):
        return inputs[0], op.order
    return operand, None


_SOFTMAX_GRADIENT = Pattern(Mul, "y", Pattern(Sub, "dy", Pattern(Sum, Pattern(Mul, "dy", "y"), name="sum")))
_NORMALIZED = Pattern(Normalize, "x", name="normalized")
_NORM_GRADIENT = Pattern(NormalizeGradient, Pattern(Mul, "dy", "scale"), "x", name="gradient")

# For a sweep before the others, after which the forward pass has no other reader of the normalised x.
NORM_SUMS = Rule(_NORM_GRADIENT, _normalize_gradient_with_sums)
PATTERNS = [
    Rule(_SOFTMAX_GRADIENT, _softmax_gradient),
    Rule(Pattern((Add, BiasAdd), Pattern(Mul, _NORMALIZED, "scale"), "offset"), _affine),
    Rule(Pattern(Mul, _NORMALIZED, "scale"), _affine),
    Rule(Pattern(Add, _NORM_GRADIENT, "addend"), _normalize_gradient),
    Rule(_NORM_GRADIENT, _normalize_gradient),
    Rule(MatMul, _strided_matmul),
]
