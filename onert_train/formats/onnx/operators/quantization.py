"""QuantizeLinear and DequantizeLinear. A pair of them is one rounding, through which a gradient passes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import FLOAT32, Array, DType, Operation
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.ops.elementwise import Sigmoid
from onert_train.ops.quantization import Dequantize, FakeQuantize, Quantize, dequantize, fake_quantize, mark
from onert_train.ops.reduction import Softmax
from onert_train.ops.value import Value

_MOVING_KINDS = """
Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Pad Gather GatherElements Tile Expand Where Max Min
MaxPool GlobalMaxPool AveragePool ReduceMax ReduceMin Resize DepthToSpace SpaceToDepth Identity Dropout Relu Clip
"""
# Runtimes hand the integers through these, if both sides are quantized alike.
MOVING = frozenset(_MOVING_KINDS.split())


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
        return dequantize(x, _with_own_bits(known, operand.data)).astype(dtype)
    is_pair = known and operand.quantization and known.has_parameters_of(operand.quantization)
    if not (known and is_pair and producer and isinstance(producer.op, Quantize)):
        real = x.apply(Dequantize(), *parameters)
        # Export needs the scale for the next layer's bias.
        return (mark(real, replace(known, is_fixed=True)) if known else real).astype(dtype)
    real = node.tracer.value(producer.inputs[0])
    known = replace(known, is_fixed=known.is_fixed or _is_probability(real))
    if (weight := node.tracer.operands[real.index].data) is not None:
        known = _with_own_bits(known, known.stored(weight))
    if not known.scale.ndim:
        known = _grouped(known, real, producer.origin.name or f"node {producer.origin.position}")
        mark(x, known)
    return fake_quantize(real, known).astype(dtype)


def _with_own_bits(own: Quantization, stored: Array) -> Quantization:
    """Tells a kernel that was quantized with `reduce_range`, which only its integers show."""
    reduced = replace(own, is_reduced=True)
    low, high = reduced.levels
    # The first few rule out nearly every other kernel, whose pages then stay on the disk.
    parts = (
        (stored.reshape(-1)[:1024], stored)
        if stored.itemsize == 1 and stored.ndim > 1 and stored.size
        else ()
    )
    if parts and all(low <= x.min() and x.max() <= high for x in parts):
        return reduced if max(-int(stored.min()), int(stored.max())) > high // 2 else own
    return own


def _grouped(own: Quantization, real: Value, name: str) -> Quantization:
    """Joins the groups of the ranges with the same parameters that reach `real` through moving operators."""
    operands, pending, seen, groups = real.tracer.operands, [real.index], set(), []
    while pending:
        seen.add(index := pending.pop())
        producer, other = _producer(real.tracer.value(index)), operands[index].quantization
        if producer and isinstance(producer.op, FakeQuantize):
            groups += [other.group] if other and other.has_parameters_of(own) else []
        elif producer and producer.origin.kind in MOVING:
            pending += [x for x in producer.inputs if x not in seen and operands[x].type.is_float]
    for at, x in enumerate(operands if len(set(groups)) > 1 else ()):
        if x.quantization and x.quantization.group in groups:
            operands[at] = x._replace(quantization=replace(x.quantization, group=min(groups)))
    return replace(own, group=min(groups, default=name))


def _parameters(
    node: Node, x: Value, scale: Value, zero_point: Value | None, dtype: DType
) -> tuple[Value, Value]:
    """Returns them as float32 that broadcasts against `x`."""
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
