"""Operators that compute on integers. Each is its float operator between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from onert_train.formats.onnx.operators.images import channels_first, channels_last
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.quantization import dequantized, quantized
from onert_train.formats.onnx.operators.registry import OPERATORS, Operator, operator
from onert_train.formats.onnx.parsing.file import Attribute, Kind
from onert_train.formats.onnx.parsing.quantized import FORMS, INTEGER_FORMS, Form, form_of
from onert_train.ir import FLOAT32, FLOAT64, INT32
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ops.elementwise import BiasAdd
from onert_train.ops.maths import Round
from onert_train.ops.reduction import Max
from onert_train.ops.value import Value

_MOST_INPUTS = 9


def as_float_operator(node: Node, *inputs: Value | None) -> Sequence[Value | None]:
    form = form_of(node.kind, len(inputs))
    given = [*inputs, *[None] * _MOST_INPUTS]
    reals: list[Value | None] = []
    for position, (x, scale, zero_point) in enumerate(
        [*(given[slot] for slot in slots), None, None][:3] for slots in form.inputs
    ):
        if x is not None and scale is not None:
            axis = _channel_axis(node, form, position, x, scale)
            x = dequantized(node, x, scale, zero_point, axis)
        elif x is not None and position == 2 and form.has_integer_bias:
            x = _bias(node, x, *(given[slots[1]] for slots in form.inputs[:2]))
        elif x is not None and len(form.inputs[position]) > 1 and not x.type.is_float:
            raise FileError(f"its input {form.inputs[position][1]} is absent")
        reals.append(x)
    y, *others = _compute(node, form, reals)
    scale, zero_point = [*(given[slot] for slot in form.output), None, None][:2]
    if y is not None and scale is not None:
        like = given[form.inputs[-1 if form.real == "Where" else 0][0]] if zero_point is None else zero_point
        assert like is not None
        y = quantized(node, y, scale, zero_point, like.dtype, _channel_axis(node, form, 0, y, scale))
    return [y, *others]


def _compute(node: Node, form: Form, reals: list[Value | None]) -> Sequence[Value | None]:
    while reals and reals[-1] is None:
        reals.pop()
    bias = reals.pop() if form.real == "MatMul" and len(reals) == 3 else None
    # QGemm's alpha scales its bias too, and QLinearSoftmax says which Softmax it is.
    attributes = {**node.attributes, "beta": Attribute(Kind.FLOAT, node.float("alpha", 1.0), "")}
    real = replace(node, kind=form.real, opset=node.int("opset", 13), attributes=attributes)
    if (is_last := node.int("channels_last", 0)) and reals and reals[0] is not None:
        reals[0] = channels_first(reals[0])
    if form.real not in OPERATORS:
        raise UnsupportedError("this operator is not supported")
    y, *others = OPERATORS[form.real].trace(real, reals)
    assert y is not None
    y = y if bias is None else y.apply(BiasAdd(), bias)
    return [channels_last(y) if is_last else y, *others]


def _channel_axis(node: Node, form: Form, position: int, x: Value, scale: Value) -> int:
    """Returns the axis along which an input of the float operator may have several scales."""
    if form.real == "Conv" and position == 1:
        axis, fits = 0, node.kind != "ConvInteger" or scale.shape[-1:] == (1,)
    else:
        axis = -1 if position and not node.int("transB", 0) else -2
        fits = (
            form.real != "Conv" and position < 2 and (not position or scale.shape[-1:] == (scale.type.size,))
        )
    if scale.type.size != 1 and not (fits and x.rank > 1 and x.shape[axis] == scale.type.size):
        raise UnsupportedError(
            f"it has the scales {scale.type} for {x.type}, and not one, or one for each channel"
        )
    return axis


def _bias(node: Node, bias: Value, first: Value | None, second: Value | None) -> Value:
    if first is None or second is None or first.type.size != 1 or bias.dtype != INT32:
        raise ShapeError(f"its bias must be int32, with one scale for the input, but is {bias.type}")
    if second.type.size != 1 and bias.shape[-1:] != (second.type.size,):
        raise UnsupportedError(f"its bias is {bias.type}, where its kernel has a scale for each channel")
    scale = first.reshape(()) * second.reshape(-1)
    return dequantized(node, bias, scale, None, -1)


for _kind, _form in FORMS.items():
    if _form.real != "Identity":
        OPERATORS[_kind] = Operator(as_float_operator, checks_inputs=False)


def on_integers(
    node: Node,
    x: Value,
    kernel: Value,
    zero_point: Value | None = None,
    kernel_zero_point: Value | None = None,
    kernel_scale: Value | None = None,  # No file gives it: see `QuantizedNodes`.
) -> Sequence[Value | None]:
    if kernel_scale is not None:
        return as_float_operator(node, x, kernel, None, kernel_zero_point, kernel_scale)
    form = INTEGER_FORMS[node.kind]

    def centred(integers: Value, zero: Value | None, trailing: int) -> Value:
        if integers.dtype.kind not in "iu":
            raise ShapeError(f"it multiplies integers, not {integers.type}")
        wide = integers.astype(FLOAT64)  # Exact for every sum that int32 holds.
        if zero is None:
            return wide
        shape = () if zero.type.size == 1 else (*zero.shape, *[1] * trailing * (zero.rank == 1))
        return wide - zero.astype(FLOAT64).reshape(shape)

    channels = kernel.rank - 1 if form.real == "Conv" else 0
    y, *_ = _compute(node, form, [centred(x, zero_point, 1), centred(kernel, kernel_zero_point, channels)])
    assert y is not None
    return [y.astype(INT32)]


for _kind in INTEGER_FORMS:
    operator(_kind)(on_integers)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(node: Node, x: Value) -> list[Value]:
    if x.dtype != FLOAT32 or not prod(x.shape):
        raise ShapeError(f"it needs some float32 numbers, not {x.type}")
    above, below = (each.reduce(Max, None, keepdims=False).maximum(0) for each in (x, -x))
    scale = (above + below) / 255
    scale = scale + scale.equal(0).astype(FLOAT32)  # Zeros alone have the scale 1.
    zero_point = (below / scale).apply(Round()).clip(0, 255).astype(np.uint8)
    return [quantized(node, x, scale, zero_point, zero_point.dtype), scale, zero_point]
