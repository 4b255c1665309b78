"""Constants, and values that follow from shapes."""

from __future__ import annotations

from math import ceil, isfinite, prod

import numpy as np

from onert_train.formats.importing.tracing import integers, known_shape, static
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import FLOAT32, INT64, Array, TensorType
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ops.base import require_rank, require_same_dtype
from onert_train.ops.control import NonZero
from onert_train.ops.value import Value


@operator("Constant")
def constant(node: Node) -> Value:
    # It has no name, so it is never a weight.
    return node.tracer.constant(_content(node))


def _content(node: Node) -> Array:
    if len(node.attributes) != 1:
        raise FileError(f"it must have one attribute, not {len(node.attributes)}")
    (name,) = node.attributes
    match name:
        case "value":
            return node.tensor(name)
        case "value_float":
            return np.array(node.float(name), FLOAT32)
        case "value_floats":
            return np.array(node.floats(name), FLOAT32)
        case "value_int":
            return np.array(node.int(name), INT64)
        case "value_ints":
            return np.array(node.ints(name), INT64)
    raise UnsupportedError(f"a constant given as {name!r} is not supported")


@operator("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value) -> Value:
    value = node.tensor("value", np.zeros(1, FLOAT32))
    if value.size != 1:
        raise ShapeError(f"the value must be one number, not {TensorType.of(value)}")
    return node.tracer.constant(value.reshape(())).broadcast_to(tuple(integers(shape, "shape")))


@operator("Identity", allows_dynamic=True)
def identity(node: Node, x: Value) -> Value:
    return x


@operator("Shape")
def shape(node: Node, x: Value) -> Value:
    sizes = known_shape(x)[node.int("start", 0) : node.int("end", None)]
    return node.tracer.constant(np.array(sizes, INT64))


@operator("Size")
def size(node: Node, x: Value) -> Value:
    return node.tracer.constant(np.array(prod(known_shape(x)), INT64))


@operator("Range")
def numbers(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    require_same_dtype(start.type, limit.type, delta.type)
    if start.dtype.kind not in "if" or any(x.type.size != 1 for x in (start, limit, delta)):
        raise ShapeError(f"it takes three numbers, not {start.type}, {limit.type} and {delta.type}")
    first, last, step = (static(x, "bound").item() for x in (start, limit, delta))
    if not step or not isfinite(steps := (last - first) / step):
        raise ShapeError(f"there is no range from {first} to {last} in steps of {step}")
    return node.tracer.constant(
        (first + node.tracer.counting(max(ceil(steps), 0)) * step).astype(start.dtype)
    )


@operator("EyeLike")
def eye_like(node: Node, x: Value) -> Value:
    require_rank(x.type, 2, "input")
    rows, columns = known_shape(x)
    node.tracer.reserve_table(rows * columns)
    diagonal = min(max(node.int("k", 0), -rows), columns)
    return node.tracer.constant(np.eye(rows, columns, diagonal, node.dtype("dtype", x.dtype)))


@operator("NonZero")
def non_zero(node: Node, x: Value) -> Value:
    x = x if x.rank else x.reshape(1)
    if (content := node.tracer.known(x)) is not None:
        return node.tracer.constant(np.array(np.nonzero(content), INT64))
    rows = x.apply(NonZero())
    return node.tracer.attempt(lambda given: [given[0].transpose((1, 0))], [rows], (rows.type,))[0]
