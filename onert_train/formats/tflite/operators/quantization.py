"""Operators that change how numbers are stored. The walk rounds each quantized result, which is all they do."""

from __future__ import annotations

from onert_train.formats.tflite.operators.registry import operator
from onert_train.formats.wire.flatbuffer import Table
from onert_train.ir import FLOAT32
from onert_train.ir.errors import UnsupportedError
from onert_train.ops.movement import Reshape
from onert_train.ops.quantization import FLOAT16, dequantize
from onert_train.ops.value import Value


@operator("QUANTIZE")
def convert(options: Table, x: Value) -> Value:
    if x.dtype not in (FLOAT16, FLOAT32):
        raise UnsupportedError(f"its input is {x.type}, and has no scale")
    return dequantize(x) if x.dtype == FLOAT16 else x


@operator("DEQUANTIZE")
def to_floats(options: Table, x: Value) -> Value:
    # An operand of its own, or a float output would pass for the integers that it came from.
    return x.apply(Reshape(x.shape)) if x.tracer.operands[x.index].quantization else convert(options, x)


@operator("DENSIFY")
def densify(options: Table, x: Value) -> Value:
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"its input is {x.type}, and no sparse weight")
    return x  # A sparse constant is read as a dense one.
