"""Elementwise operators and reductions."""

from __future__ import annotations

from onert_train.formats.importing.tracing import integers
from onert_train.formats.tflite.operators.registry import activate, operator
from onert_train.formats.tflite.parsing.schema import CLIPS, Options
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import Op
from onert_train.ops import elementwise, maths, reduction
from onert_train.ops.value import Value

# Operators that are exactly one operation of the IR. The writer reads these tables backwards.
UNARY: dict[str, Op] = {
    "ABS": elementwise.Abs(),
    "COS": maths.Cos(),
    "EXP": elementwise.Exp(),
    "FLOOR": maths.Floor(),
    "LOG": elementwise.Log(),
    "LOGISTIC": elementwise.Sigmoid(),
    "NEG": elementwise.Neg(),
    "RELU_0_TO_1": elementwise.Clip(0.0, 1.0),
    "ROUND": maths.Round(),
    "SIGN": elementwise.Sign(),
    "SIN": maths.Sin(),
    "SQRT": elementwise.Sqrt(),
    "TANH": maths.Tanh(),
    **{kind: elementwise.Clip(low, high) for kind, low, high in CLIPS.values()},
}
BINARY: dict[str, tuple[Op, Options]] = {
    "ADD": (elementwise.Add(), Options("AddOptions", 11, fused_activation_function="b")),
    "SUB": (elementwise.Sub(), Options("SubOptions", 28, fused_activation_function="b")),
    "MUL": (elementwise.Mul(), Options("MulOptions", 21, fused_activation_function="b")),
    "DIV": (elementwise.Div(), Options("DivOptions", 29, fused_activation_function="b")),
}
REDUCER = Options("ReducerOptions", 27, keep_dims="?")
REDUCTIONS: dict[str, reduction.Kind] = {"MEAN": reduction.Mean, "SUM": reduction.Sum}


def _register_unary(kind: str, op: Op) -> None:
    @operator(kind)
    def unary(options: Table, x: Value) -> Value:
        return x.apply(op)


def _register_binary(kind: str, op: Op, layout: Options) -> None:
    @operator(kind, layout)
    def binary(options: Table, a: Value, b: Value) -> Value:
        return activate(options, a.apply(op, b))


def _register_reduction(kind: str, op: reduction.Kind) -> None:
    @operator(kind, REDUCER)
    def reduce(options: Table, x: Value, axes: Value) -> Value:
        return x.reduce(op, integers(axes, "axes") if x.rank else (), options["keep_dims"])


for _kind in UNARY:
    _register_unary(_kind, UNARY[_kind])
for _kind in BINARY:
    _register_binary(_kind, *BINARY[_kind])
for _kind in REDUCTIONS:
    _register_reduction(_kind, REDUCTIONS[_kind])


@operator("SOFTMAX", Options("SoftmaxOptions", 9, beta="f"))
def softmax(options: Table, x: Value) -> Value:
    logits = x if options["beta"] == 1 or not x.type.is_float else x * options["beta"]
    return logits.apply(reduction.Softmax(x.axis(-1)))
