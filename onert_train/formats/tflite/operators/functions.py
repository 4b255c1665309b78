"""Activations and elementwise functions that are not exactly one operation of the IR."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import add

from onert_train.formats.importing.tracing import tracer_of
from onert_train.formats.tflite.operators.registry import activate, operator
from onert_train.formats.tflite.parsing.schema import Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir.errors import ShapeError
from onert_train.ops import maths
from onert_train.ops.composites import activations, statistics
from onert_train.ops.value import Value

_L2_FLOOR = 1e-6  # LiteRT divides by no smaller length.


def _register_unary(kind: str, function: Callable[[Value], Value]) -> None:
    @operator(kind)
    def unary(options: Table, x: Value) -> Value:
        return function(x)


def _register_binary(kind: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(kind)
    def binary(options: Table, a: Value, b: Value) -> Value:
        return function(a, b)


def _square(x: Value) -> Value:
    return x * x


_register_unary("CEIL", activations.ceil)
_register_unary("ELU", activations.elu)
_register_unary("HARD_SWISH", activations.hard_swish)
_register_unary("RSQRT", lambda x: 1 / x.sqrt())
_register_unary("SQUARE", _square)
_register_binary("ATAN2", lambda y, x: y.apply(maths.Atan2(), x))
_register_binary("FLOOR_DIV", activations.floor_divide)
_register_binary("FLOOR_MOD", lambda a, b: a.apply(maths.Remainder(), b))
_register_binary("MAXIMUM", Value.maximum)
_register_binary("MINIMUM", Value.minimum)
_register_binary("PRELU", lambda x, slope: x.apply(maths.PRelu(), slope))
_register_binary("SQUARED_DIFFERENCE", lambda a, b: _square(a - b))


@operator("GELU", Options("GeluOptions", 116, approximate="?"))
def gelu(options: Table, x: Value) -> Value:
    return x.apply(maths.Gelu(bool(options["approximate"])))


@operator("LEAKY_RELU", Options("LeakyReluOptions", 75, alpha="f"))
def leaky_relu(options: Table, x: Value) -> Value:
    return activations.leaky_relu(x, options["alpha"])


@operator("POW")
def power(options: Table, base: Value, exponent: Value) -> Value:
    is_scalar = exponent.type.size == 1 and exponent.rank <= base.rank and exponent.dtype == base.dtype
    known = tracer_of(exponent).known(exponent) if is_scalar else None
    return base**exponent if known is None else activations.power(base, known.item())


@operator("ADD_N")
def add_n(options: Table, first: Value, *rest: Value) -> Value:
    total: Value = reduce(add, rest, first)
    return total


@operator("L2_NORMALIZATION", Options("L2NormOptions", 12, fused_activation_function="b"))
def l2_normalization(options: Table, x: Value) -> Value:
    # Limited before the root, whose slope at zero is infinite.
    return activate(options, x / _square(x).sum(-1, keepdims=True).clip(_L2_FLOOR**2).sqrt())


LOCAL_RESPONSE = Options("LocalResponseNormalizationOptions", 13, radius="i", bias="f", alpha="f", beta="f")


@operator("LOCAL_RESPONSE_NORMALIZATION", LOCAL_RESPONSE)
def local_response_normalization(options: Table, x: Value) -> Value:
    radius = options["radius"]
    if radius < 0 or not x.rank:
        raise ShapeError(f"a radius of {radius} does not fit the channels of {x.type}")
    return statistics.local_response(x, radius, radius, options["bias"], options["alpha"], options["beta"])
