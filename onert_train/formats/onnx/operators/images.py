"""ONNX has the channels second, and the IR has them last. A pass cancels these transposes between layers."""

from __future__ import annotations

from onert_train.ir.errors import ShapeError
from onert_train.ops.composites.shapes import move_axis
from onert_train.ops.value import Value


def channels_last(x: Value) -> Value:
    if x.rank < 2:
        raise ShapeError(f"the input must be [batch, channels, ...], but is {x.type}")
    return move_axis(x, 1, x.rank - 1)


def channels_first(x: Value) -> Value:
    return move_axis(x, x.rank - 1, 1)
