"""QuantizeLinear and DequantizeLinear. A pair of them is one rounding, through which a gradient passes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onert_train.formats.onnx.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import FLOAT32, DType, Operation
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.ops.elementwise import Sigmoid
from onert_train.ops.quantization import Dequantize, Quantize, dequantize, fake_quantize, mark
from onert_train.ops.reduction import Softmax
from onert_train.ops.value import Value


@operator("QuantizeLinear")
def quantize_linear(node: Node, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    default = node.dtype("output_dtype") if node.int("output_dtype", 0) else np.dtype(np.uint8)
    dtype = default if zero_point is None else zero_point.dtype
    parameters = _parameters(node, x, scale, zero_point, dtype)
    stored, known = x.astype(FLOAT32).apply(Quantize(dtype), *parameters), _known(node, dtype, *parameters)
    return mark(stored, known) if known else stored


@operator("DequantizeLinear")
def dequantize_linear(node: Node, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    dtype = node.dtype("output_dtype") if node.int("output_dtype", 0) else scale.dtype
    parameters, operand = _parameters(node, x, scale, zero_point, x.dtype), node.tracer.operands[x.index]
    known, producer = _known(node, x.dtype, *parameters), _producer(x)
    if known and operand.data is not None:
        return dequantize(x, known).astype(dtype)
    is_pair = known and operand.quantization and known.has_parameters_of(operand.quantization)
    if not (known and is_pair and producer and isinstance(producer.op, Quantize)):
        return x.apply(Dequantize(), *parameters).astype(dtype)
    real = node.tracer.value(producer.inputs[0])
    return fake_quantize(real, replace(known, is_fixed=known.is_fixed or _is_probability(real))).astype(dtype)


def _parameters(
    node: Node, x: Value, scale: Value, zero_point: Value | None, dtype: DType
) -> tuple[Value, Value]:
    """As float32 that broadcasts against `x`."""
    if node.int("block_size", 0) or dtype.kind not in "iu":
        raise UnsupportedError(
            "only integers with one scale for a tensor, or for each channel, are supported"
        )
    shape: tuple[int, ...] = ()
    if scale.type.size != 1:
        axis = x.axis(node.int("axis", 1))
        shape = tuple(size if at == axis else 1 for at, size in enumerate(x.shape))
    scale = scale.astype(FLOAT32).reshape(shape)
    if zero_point is None:
        return scale, scale.lift(np.zeros(shape))
    zero_point = zero_point.astype(FLOAT32)
    return scale, zero_point.reshape(()).broadcast_to(
        shape
    ) if zero_point.type.size == 1 else zero_point.reshape(shape)


def _known(node: Node, dtype: DType, scale: Value, zero_point: Value) -> Quantization | None:
    scales, zero_points = node.tracer.known(scale), node.tracer.known(zero_point)
    if scales is None or zero_points is None:
        return None
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise ShapeError("its scale is negative or not finite")
    # Export rewrites only the nodes of the main graph, and those in a subgraph have its caller's origin.
    return Quantization(dtype, scales, zero_points, is_fixed=node.tracer.origin.kind != node.kind)


def _producer(value: Value) -> Operation | None:
    if value.tracer.operands[value.index].data is not None:
        return None
    return next((each for each in reversed(value.tracer.operations) if value.index in each.outputs), None)


def _is_probability(value: Value) -> bool:
    while (producer := _producer(value)) and producer.op.is_view:
        value = value.tracer.value(producer.inputs[0])
    return producer is not None and isinstance(producer.op, Softmax | Sigmoid)
