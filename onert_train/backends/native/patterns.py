"""Rules for the chains of operations in attention and normalisation that one kernel can do."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.backends.native.fused import (
    Affine,
    MaskedSoftmax,
    Order,
    ScaledNormalizeGradient,
    Scaling,
    SoftmaxGradient,
    StridedMatMul,
)
from onert_train.ir import FLOAT32, Op, Operation
from onert_train.ops.elementwise import Add, BiasAdd, Div, Mul, Sub
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Transpose
from onert_train.ops.normalization import Normalize, NormalizeGradient
from onert_train.ops.reduction import Softmax, Sum
from onert_train.ops.rewriting import Match, Pattern, Rewriter, Rule

# With fewer channels, a row fills no vector.
MIN_CHANNELS = 4


def _fused(rewriter: Rewriter, match: Match, op: Op, *names: str) -> Operation | None:
    """Makes the operation on those of the named operands that the match has. The first has the result's type."""
    inputs = tuple([match.operands[name] for name in names if name in match.operands])
    x, y = rewriter.graph.types((inputs[0], *match.operation.outputs))
    scalar = match.operands.get("scalar")
    if x != y or y.dtype != FLOAT32 or (scalar is not None and rewriter.operands[scalar].type.size != 1):
        return None
    first = rewriter.graph.operations[min(match.members)]
    return first._replace(op=op, inputs=inputs, outputs=match.operation.outputs)


def _op(rewriter: Rewriter, match: Match, name: str) -> Op | None:
    operation = rewriter.graph.definition(match.operands.get(name, -1))
    return operation.op if operation else None


def _scaled(x: Pattern | str) -> Pattern:
    return Pattern((Mul, Div), x, "scalar", name="scaled")


def _scaling(rewriter: Rewriter, match: Match) -> Scaling | None:
    op = _op(rewriter, match, "scaled")
    return None if op is None else "divide" if isinstance(op, Div) else "multiply"


def _softmax(rewriter: Rewriter, match: Match) -> Operation | None:
    shape, mask = rewriter.shape(match.operation.outputs[0]), match.operands.get("mask")
    # The matmul of a dense layer takes in its bias itself.
    if match.operation.op != Softmax(len(shape) - 1) or (
        mask is not None and (len(shape) <= 2 or rewriter.shape(mask)[-1:] != shape[-1:])
    ):
        return None
    op = MaskedSoftmax(mask is not None, _scaling(rewriter, match))
    return _fused(rewriter, match, op, "x", "mask", "scalar")


def _softmax_gradient(rewriter: Rewriter, match: Match) -> Operation | None:
    shape = rewriter.shape(match.operands["dy"])
    if _op(rewriter, match, "sum") != Sum((len(shape) - 1,)) or rewriter.shape(match.operands["y"]) != shape:
        return None
    source = rewriter.graph.definition(match.operands["y"])
    if source is None or source.op != Softmax(
        len(shape) - 1
    ):  # The kernel takes each row of y to sum to one.
        return None
    return _fused(rewriter, match, SoftmaxGradient(_scaling(rewriter, match)), "dy", "y", "scalar")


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


def _affine(rewriter: Rewriter, match: Match) -> Operation | None:
    if not _has_channel_vectors(rewriter, match):
        return None
    # In a sum of two single rows, as in a recurrent cell, the first is the activation.
    augend = match.operation.inputs[0]
    if augend == match.operands.get("offset") and rewriter.shape(augend) == rewriter.shape(
        match.operands["x"]
    ):
        return None
    first = _op(rewriter, match, "normalized")
    assert first is None or isinstance(first, Normalize)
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

PATTERNS = [
    Rule(Pattern(Softmax, Pattern(Add, _scaled("x"), "mask")), _softmax),
    Rule(Pattern(Softmax, Pattern(Add, "x", "mask")), _softmax),
    Rule(Pattern(Softmax, _scaled("x")), _softmax),
    Rule(_scaled(_SOFTMAX_GRADIENT), _softmax_gradient),
    Rule(_SOFTMAX_GRADIENT, _softmax_gradient),
    Rule(Pattern((Add, BiasAdd), Pattern(Mul, _NORMALIZED, "scale"), "offset"), _affine),
    Rule(Pattern((Add, BiasAdd), Pattern(Mul, "x", "scale"), "offset"), _affine),
    Rule(Pattern(Mul, _NORMALIZED, "scale"), _affine),
    Rule(Pattern(Add, _NORM_GRADIENT, "addend"), _normalize_gradient),
    Rule(_NORM_GRADIENT, _normalize_gradient),
    Rule(MatMul, _strided_matmul),
]
