"""QuantizeLinear and DequantizeLinear. A pair of them is one rounding, through which a gradient passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import Operator, operator
from onert_train.formats.onnx.operators.stored import dequantized_matrix, nibbles_of, producer_of
from onert_train.formats.onnx.parsing.quantized import SELECTING
from onert_train.ir import FLOAT32, Array, DType, Operation
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.ir.types import ceil_div
from onert_train.ops.composites.shapes import take
from onert_train.ops.elementwise import Sigmoid
from onert_train.ops.quantization import Dequantize, FakeQuantize, Quantize, dequantize, fake_quantize, mark
from onert_train.ops.reduction import Softmax
from onert_train.ops.value import Value

_COMBINING_KINDS = (
    "Concat Where Max Min GlobalMaxPool AveragePool ReduceMax ReduceMin Identity Dropout Relu Clip"
)
# Runtimes hand the integers through these, if both sides are quantized alike.
MOVING = SELECTING | frozenset(_COMBINING_KINDS.split())
_READING_NIBBLES = ("DequantizeLinear", "GatherBlockQuantized")


@operator("QuantizeLinear")
@operator("com.microsoft:QuantizeLinear")
def quantize_linear(node: Node, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    default = node.dtype("output_dtype") if node.int("output_dtype", 0) else np.dtype(np.uint8)
    dtype = default if zero_point is None else zero_point.dtype
    return quantized(node, x, scale, zero_point, dtype, node.int("axis", 1), node.int("block_size", 0))


@operator("DequantizeLinear")
@operator("com.microsoft:DequantizeLinear")
def dequantize_linear(node: Node, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    dtype = node.dtype("output_dtype") if node.int("output_dtype", 0) else scale.dtype
    given = x, scale, zero_point, node.int("axis", 1), node.int("block_size", 0)
    stored = dequantized_matrix(*given) if given[-1] or nibbles_of(x) else None
    return (dequantized(node, *given) if stored is None else stored).astype(dtype)


def quantized(
    node: Node, x: Value, scale: Value, zero_point: Value | None, dtype: DType, axis: int = 1, block: int = 0
) -> Value:
    parameters = _parameters(x, scale, zero_point, dtype, axis, block)
    stored = x.astype(FLOAT32).apply(Quantize(dtype), *parameters)
    return mark(stored, known) if not block and (known := _known(node, dtype, *parameters)) else stored


def dequantized(
    node: Node, x: Value, scale: Value, zero_point: Value | None, axis: int, block: int = 0
) -> Value:
    parameters, operand = (
        _parameters(x, scale, zero_point, x.dtype, axis, block),
        node.tracer.operands[x.index],
    )
    known, producer = None if block else _known(node, x.dtype, *parameters), producer_of(x)
    if known and operand.data is not None:
        return dequantize(x, _with_own_bits(known, operand.data))
    is_pair = known and operand.quantization and known.has_parameters_of(operand.quantization)
    if known and is_pair and producer and isinstance(producer.op, Quantize):
        return _rounded(node, x, producer, known)
    real = x.apply(Dequantize(), *parameters)
    # Export needs the scale for the next layer's bias.
    return mark(real, replace(known, is_fixed=True)) if known else real


def through_integers(
    node: Node, importer: Operator, inputs: Sequence[Value | None]
) -> Sequence[Value | None]:
    """Traces a node. One that selects among quantized activations gets real values, so that a gradient passes."""
    if not node.kind.endswith(_READING_NIBBLES) and any(nibbles_of(x) for x in inputs if x is not None):
        raise UnsupportedError(
            "the element type int4 is not supported, except in weights that are dequantized"
        )
    x, *rest = inputs or [None]
    own = node.tracer.operands[x.index].quantization if x is not None and node.kind in SELECTING else None
    producer = producer_of(x) if x is not None and own and not own.scale.ndim else None
    if x is None or not (own and producer and isinstance(producer.op, Quantize)):
        return importer.trace(node, inputs)
    if node.kind == "Pad" and rest:  # Its fill is an integer, which another range would give another meaning.
        own, fill = replace(own, is_fixed=True), [*rest, None][1]
        rest[1:2] = [((x.lift(0) if fill is None else fill).astype(FLOAT32) - own.zero_point) * own.scale]
    results = importer.trace(node, [_rounded(node, x, producer, own), *rest])
    return [
        mark(y.apply(Quantize(own.dtype), own.scale, own.zero_point), own)
        if y is not None and y.type.is_float
        else y
        for y in results
    ]


def _rounded(node: Node, x: Value, producer: Operation, known: Quantization) -> Value:
    """Emits the real values of the integers that `producer` gave, as a rounding of its input."""
    real = node.tracer.value(producer.inputs[0])
    known = replace(known, is_fixed=known.is_fixed or _is_probability(real))
    if (weight := node.tracer.operands[real.index].data) is not None:
        known = _with_own_bits(known, known.stored(weight))
    if not known.scale.ndim:
        known = _grouped(known, real, producer.origin.name or f"node {producer.origin.position}")
        mark(x, known)
    return fake_quantize(real, known)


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
        producer, other = producer_of(real.tracer.value(index)), operands[index].quantization
        if producer and isinstance(producer.op, FakeQuantize):
            groups += [other.group] if other and other.has_parameters_of(own) else []
        elif producer and producer.origin.kind in MOVING:
            pending += [x for x in producer.inputs if x not in seen and operands[x].type.is_float]
    for at, x in enumerate(operands if len(set(groups)) > 1 else ()):
        if x.quantization and x.quantization.group in groups:
            operands[at] = x._replace(quantization=replace(x.quantization, group=min(groups)))
    return replace(own, group=min(groups, default=name))


def _parameters(
    x: Value, scale: Value, zero_point: Value | None, dtype: DType, axis: int, block: int
) -> tuple[Value, Value]:
    """Returns them as float32 that broadcasts against `x`."""
    if dtype.kind not in "iu":
        raise UnsupportedError(f"only integers are supported, not {dtype.name}")
    shape: tuple[int, ...] = ()
    if block or scale.type.size != 1:
        axis = x.axis(axis)
        if block < 0:
            raise ShapeError("its block size is negative")
        others = x.shape if block else (1,) * x.rank
        shape = (*others[:axis], ceil_div(x.shape[axis], block or 1), *others[axis + 1 :])
    scale = scale.astype(FLOAT32).reshape(shape)
    zeros = scale.lift(np.zeros(())) if zero_point is None else zero_point.astype(FLOAT32)
    zeros = zeros.reshape(()).broadcast_to(shape) if zeros.type.size == 1 else zeros.reshape(shape)
    if not block:
        return scale, zeros
    blocks = x.tracer.counting(x.shape[axis]) // block
    return take(scale, axis, blocks), take(zeros, axis, blocks)


def _known(node: Node, dtype: DType, scale: Value, zero_point: Value) -> Quantization | None:
    scales, zero_points = node.tracer.known(scale), node.tracer.known(zero_point)
    if scales is None or zero_points is None:
        return None
    if not (np.isfinite(scales) & (scales >= 0)).all():
        raise ShapeError("its scale is negative or not finite")
    # Export rewrites only the nodes of the main graph, and those in a subgraph have its caller's origin.
    return Quantization(dtype, scales, zero_points, is_fixed=node.tracer.origin.kind != node.kind)


def _is_probability(value: Value) -> bool:
    while (producer := producer_of(value)) and producer.op.is_view:
        value = value.tracer.value(producer.inputs[0])
    return producer is not None and isinstance(producer.op, Softmax | Sigmoid)
