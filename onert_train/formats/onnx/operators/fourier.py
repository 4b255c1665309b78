"""Fourier transforms."""

from __future__ import annotations

from onert_train.formats.importing.tracing import integers
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir.errors import ShapeError
from onert_train.ops.base import require_rank
from onert_train.ops.composites.fourier import dft, real_inverse
from onert_train.ops.composites.shapes import take
from onert_train.ops.value import Value


@operator("DFT")
def transform(node: Node, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    is_onesided, is_inverse = bool(node.int("onesided", 0)), bool(node.int("inverse", 0))
    at = x.axis(node.int("axis", 1) if node.opset < 20 else _integer(axis, "axis", -2))
    if is_onesided and is_inverse:
        return real_inverse(x, at, _integer(length, "length", 2 * (x.shape[at] - 1)))
    return dft(x, at, _integer(length, "length", x.shape[at]), is_onesided, is_inverse)


@operator("STFT")
def short_time(
    node: Node, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    x = x.reshape((*x.shape, 1)) if x.rank == 2 else x  # As PyTorch exports a real signal.
    require_rank(x.type, 3, "signal")
    hop = _integer(step, "step", 0)
    size = _integer(length, "length", x.shape[1] if window is None else window.type.size)
    if hop < 1 or not 0 < size <= x.shape[1]:
        raise ShapeError(f"{x.type} has no frames of {size} steps, {hop} apart")
    count = (x.shape[1] - size) // hop + 1
    x.tracer.reserve_table(count * size)
    frames = take(x, 1, hop * x.tracer.counting(count)[:, None] + x.tracer.counting(size))
    frames = frames if window is None else frames * window.reshape((size, 1))
    return dft(frames, 2, size, bool(node.int("onesided", 1)))


def _integer(value: Value | None, role: str, default: int) -> int:
    if value is not None and value.type.size != 1:
        raise ShapeError(f"the {role} must be one integer, not {value.type}")
    return default if value is None else integers(value, role)[0]
