"""Matrix multiplication."""

from __future__ import annotations

from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir.errors import UnsupportedError
from onert_train.ops.base import require_rank
from onert_train.ops.composites.einsum import einsum as contract
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.matmul import matmul
from onert_train.ops.value import Value


@operator("MatMul")
def mat_mul(node: Node, a: Value, b: Value) -> Value:
    return matmul(a, b)


@operator("Gemm")
def gemm(node: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    require_rank(b.type, 2, "second factor")
    alpha, beta = node.float("alpha", 1.0), node.float("beta", 1.0)
    y = matmul(a, b, bool(node.int("transA", 0)), bool(node.int("transB", 0)))
    if c is None or beta == 0:
        return _scaled(y, alpha)
    if not y.type.is_float:
        return _scaled(y, alpha) + _scaled(c, beta)
    # Only activations are scaled, because arithmetic on a weight would freeze it.
    y = _scaled(y, alpha / beta)
    is_vector = c.shape[-1:] == y.shape[-1:] == (c.type.size,)
    return _scaled(y.apply(BiasAdd(), c.reshape(y.shape[-1:])) if is_vector else y + c, beta)


def _scaled(x: Value, factor: float) -> Value:
    if not x.type.is_float and factor % 1:
        raise UnsupportedError(f"it scales integers by {factor}")
    return x if factor == 1 else x * factor


@operator("Einsum")
def einsum(node: Node, first: Value, *rest: Value) -> Value:
    return contract(node.string("equation"), [first, *rest])
