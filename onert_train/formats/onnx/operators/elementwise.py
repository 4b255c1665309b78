"""Arithmetic, activations, comparisons and logic."""

from __future__ import annotations

import operator as python
from collections.abc import Callable
from functools import reduce
from math import inf

import numpy as np

from onert_train.formats.importing.tracing import tracer_of
from onert_train.formats.onnx.operators.attributes import choice
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import BOOL, FLOAT64, Op
from onert_train.ops import elementwise, maths
from onert_train.ops.base import broadcast_shape
from onert_train.ops.comparison import And, Equal, Less, LessEqual, Not, Or
from onert_train.ops.composites import activations, functions
from onert_train.ops.composites.activations import select, sigmoid
from onert_train.ops.composites.statistics import widened
from onert_train.ops.value import Value

_UNARY: dict[str, Op | Callable[[Value], Value]] = {
    "Abs": elementwise.Abs(),
    "Acos": functions.acos,
    "Acosh": functions.acosh,
    "Asin": functions.asin,
    "Asinh": functions.asinh,
    "Atan": lambda x: x.apply(maths.Atan2(), 1),
    "Atanh": functions.atanh,
    "Ceil": activations.ceil,
    "Cos": maths.Cos(),
    "Cosh": functions.cosh,
    "Erf": maths.Erf(),
    "Exp": elementwise.Exp(),
    "Expm1": functions.expm1,
    "Floor": maths.Floor(),
    "HardSwish": activations.hard_swish,
    "IsNaN": lambda x: x.apply(Equal(), x).apply(Not()),
    "Log": elementwise.Log(),
    "Log1p": functions.log1p,
    "Mish": lambda x: x * x.apply(elementwise.Softplus()).tanh(),
    "Neg": elementwise.Neg(),
    "Not": Not(),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: x.clip(0.0) if x.type.is_float else x.maximum(0),
    "Round": maths.Round(),
    "Sigmoid": elementwise.Sigmoid(),
    "Sign": elementwise.Sign(),
    "Sin": maths.Sin(),
    "Sinh": lambda x: x.tanh() * functions.cosh(x),
    "Softplus": elementwise.Softplus(),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": elementwise.Sqrt(),
    "Tan": lambda x: x.apply(maths.Sin()) / x.apply(maths.Cos()),
    "Tanh": maths.Tanh(),
}
_BINARY: dict[str, Op | Callable[[Value, Value], Value]] = {
    "Add": elementwise.Add(),
    "And": And(),
    "Div": elementwise.Div(),
    "Equal": Equal(),
    "Greater": lambda a, b: b.apply(Less(), a),
    "GreaterOrEqual": lambda a, b: b.apply(LessEqual(), a),
    "Less": Less(),
    "LessOrEqual": LessEqual(),
    "Mul": elementwise.Mul(),
    "Or": Or(),
    "PRelu": maths.PRelu(),
    "Sub": elementwise.Sub(),
    "Xor": lambda a, b: a.apply(Equal(), b).apply(Not()),
}
_VARIADIC: dict[str, Callable[[Value, Value], Value]] = {
    "Max": Value.maximum,
    "Min": Value.minimum,
    "Sum": python.add,
}


def _unary(how: Op | Callable[[Value], Value]) -> Callable[[Node, Value], Value]:
    return lambda node, x: x.apply(how) if isinstance(how, Op) else how(x)


def _binary(how: Op | Callable[[Value, Value], Value]) -> Callable[[Node, Value, Value], Value]:
    return lambda node, a, b: a.apply(how, b) if isinstance(how, Op) else how(a, b)


def _variadic(combine: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda node, first, *rest: reduce(combine, rest, first)


for _kind, _function in _UNARY.items():
    operator(_kind)(_unary(_function))
for _kind, _pairing in _BINARY.items():
    operator(_kind)(_binary(_pairing))
for _kind, _combine in _VARIADIC.items():
    operator(_kind)(_variadic(_combine))


@operator("Mean")
def mean(node: Node, first: Value, *rest: Value) -> Value:
    return sum(rest, first) / (1 + len(rest))


@operator("Mod")
def mod(node: Node, a: Value, b: Value) -> Value:
    return a.apply(maths.Remainder(truncates=bool(node.int("fmod", 0))), b)


@operator("Pow")
def power(node: Node, base: Value, exponent: Value) -> Value:
    if exponent.type.is_float and not base.type.is_float:
        return (base.astype(FLOAT64) ** exponent.astype(FLOAT64)).astype(base.dtype)
    number = _number(exponent)
    if number is None:
        return base ** exponent.astype(base.dtype)
    return activations.power(base, number).reshape(broadcast_shape(base.shape, exponent.shape))


@operator("Clip")
def clip(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    least = node.float("min", -inf) if low is None else _number(low)
    most = node.float("max", inf) if high is None else _number(high)
    if x.type.is_float and least is not None and most is not None:
        return x.clip(min(least, most), most)
    raised = x if low is None else x.maximum(low)
    return raised if high is None else raised.minimum(high)


@operator("Where")
def where(node: Node, condition: Value, a: Value, b: Value) -> Value:
    return select(condition, a, b)


@operator("IsInf")
def is_inf(node: Node, x: Value) -> Value:
    signs = {inf: node.int("detect_positive", 1), -inf: node.int("detect_negative", 1)}
    found = x.tracer.constant(np.zeros((), BOOL)).broadcast_to(x.shape)
    for infinity in filter(signs.get, signs):
        found = found.apply(Or(), x.apply(Equal(), infinity))
    return found


@operator("Cast")
def cast(node: Node, x: Value) -> Value:
    return x.astype(node.dtype("to"))


@operator("CastLike")
def cast_like(node: Node, x: Value, like: Value) -> Value:
    return x.astype(like.dtype)


@operator("LeakyRelu")
def leaky_relu(node: Node, x: Value) -> Value:
    return activations.leaky_relu(x, node.float("alpha", 0.01))


@operator("Elu")
def elu(node: Node, x: Value) -> Value:
    return activations.elu(x, node.float("alpha", 1.0))


@operator("Selu")
def selu(node: Node, x: Value) -> Value:
    return activations.elu(x, node.float("alpha", 1.6732631921768188)) * node.float(
        "gamma", 1.0507010221481323
    )


@operator("Celu")
def celu(node: Node, x: Value) -> Value:
    positive, alpha = x.clip(0.0), node.float("alpha", 1.0)
    return positive + alpha * (((x - positive) / alpha).exp() - 1)


@operator("HardSigmoid")
def hard_sigmoid(node: Node, x: Value) -> Value:
    return activations.hard_sigmoid(x, node.float("alpha", 0.2), node.float("beta", 0.5))


@operator("ThresholdedRelu")
def thresholded_relu(node: Node, x: Value) -> Value:
    return activations.threshold(x, node.float("alpha", 1.0))


@operator("Shrink")
def shrink(node: Node, x: Value) -> Value:
    real = widened(x)
    is_outside = real.lift(node.float("lambd", 0.5)).apply(Less(), abs(real))
    return select(is_outside, real - node.float("bias", 0.0) * real.sign(), 0).astype(x.dtype)


@operator("Gelu")
def gelu(node: Node, x: Value) -> Value:
    return widened(x).apply(maths.Gelu(choice(node, "approximate", "none", "tanh") == "tanh")).astype(x.dtype)


@operator("Swish")
def swish(node: Node, x: Value) -> Value:
    alpha = node.float("alpha", 1.0)
    return x * sigmoid(x if alpha == 1 else x * alpha)


@operator("SwiGLU")
def swiglu(node: Node, gate: Value, x: Value) -> Value:
    return swish(node, gate) * x


@operator("GeGLU")
def geglu(node: Node, gate: Value, x: Value) -> Value:
    return gelu(node, gate) * x


def _number(value: Value) -> float | None:
    """Returns the value's one element, if that is known now."""
    data = tracer_of(value).known(value) if value.type.size == 1 else None
    return None if data is None else data.item()
