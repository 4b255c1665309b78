"""Elementwise functions, reductions and matmuls."""

from __future__ import annotations

from typing import Any

from onert_train.backends.reference.registry import ArrayLibrary, kernel, kernels
from onert_train.ir import Array
from onert_train.ops import elementwise, labels, matmul, reduction
from onert_train.ops.composites.cross_entropy import CrossEntropy, CrossEntropyGradient

kernels(
    {
        elementwise.Add: lambda xp, op, a, b: a + b,
        elementwise.BiasAdd: lambda xp, op, a, b: a + b,
        elementwise.Sub: lambda xp, op, a, b: a - b,
        elementwise.Mul: lambda xp, op, a, b: a * b,
        elementwise.StopGradient: lambda xp, op, x: x,
        elementwise.Neg: lambda xp, op, x: -x,
        elementwise.Abs: lambda xp, op, x: xp.abs(x),
        elementwise.Sign: lambda xp, op, x: xp.sign(x),
        elementwise.Sqrt: lambda xp, op, x: xp.sqrt(x),
        elementwise.Exp: lambda xp, op, x: xp.exp(x),
        elementwise.Log: lambda xp, op, x: xp.log(x),
        elementwise.Sigmoid: lambda xp, op, x: 1 / (1 + xp.exp(-x)),
        elementwise.Softplus: lambda xp, op, x: xp.logaddexp(x, 0),
        elementwise.Clip: lambda xp, op, x: xp.clip(x, op.low, op.high),
        elementwise.ClipGradient: lambda xp, op, dy, y: xp.where((y > op.low) & (y < op.high), dy, 0),
        elementwise.Cast: lambda xp, op, x: x.astype(op.dtype),
        reduction.Sum: lambda xp, op, x: x.sum(op.axes, keepdims=True),
        reduction.Mean: lambda xp, op, x: x.mean(op.axes, keepdims=True),
        reduction.Max: lambda xp, op, x: x.max(op.axes, keepdims=True),
        reduction.Prod: lambda xp, op, x: x.prod(op.axes, keepdims=True),
        reduction.CumSum: lambda xp, op, x: x.cumsum(op.axis),
        labels.OneHot: lambda xp, op, indices: indices[..., None] == xp.arange(op.depth),
        labels.IsArgMax: lambda xp, op, scores, labels: (scores.argmax(-1) == labels)[..., None],
        labels.SameArgMax: lambda xp, op, a, b: (a.argmax(-1) == b.argmax(-1))[..., None],
    }
)


@kernel(elementwise.Div)
def divide(xp: ArrayLibrary, op: elementwise.Div, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else xp.sign(a) * xp.sign(b) * (xp.abs(a) // xp.abs(b))


@kernel(reduction.Softmax)
def softmax(xp: ArrayLibrary, op: reduction.Softmax, x: Array) -> Any:
    # Subtracting the maximum leaves the result unchanged and keeps exp from overflowing.
    powers = xp.exp(x - x.max(op.axis, keepdims=True))
    return powers / powers.sum(op.axis, keepdims=True)


@kernel(reduction.LogSoftmax)
def log_softmax(xp: ArrayLibrary, op: reduction.LogSoftmax, x: Array) -> Any:
    shifted = x - x.max(op.axis, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(op.axis, keepdims=True))


@kernel(CrossEntropy)
def cross_entropy(xp: ArrayLibrary, op: CrossEntropy, logits: Array, labels: Array) -> Any:
    log_p = log_softmax(xp, reduction.LogSoftmax(logits.ndim - 1), logits)
    column = labels[..., None]
    safe = xp.clip(column, 0, logits.shape[-1] - 1)
    return xp.where(column == safe, -xp.take_along_axis(log_p, safe, -1), 0)


@kernel(CrossEntropyGradient)
def cross_entropy_gradient(
    xp: ArrayLibrary, op: CrossEntropyGradient, logits: Array, labels: Array, dy: Array
) -> Any:
    p, column = softmax(xp, reduction.Softmax(logits.ndim - 1), logits), labels[..., None]
    gradient = dy * xp.where(column == xp.arange(logits.shape[-1]), p - 1, p)
    return xp.where((column >= 0) & (column < logits.shape[-1]), gradient, 0)


@kernel(matmul.MatMul)
def multiply(xp: ArrayLibrary, op: matmul.MatMul, a: Array, b: Array) -> Any:
    return (a.swapaxes(-1, -2) if op.transpose_a else a) @ (b.swapaxes(-1, -2) if op.transpose_b else b)
