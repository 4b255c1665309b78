"""Kernels that move elements."""

from __future__ import annotations

from typing import Any

from onert_train.backends.reference.registry import ArrayLibrary, kernel, kernels
from onert_train.ir import Array
from onert_train.ops import movement


def as_slices(ranges: tuple[range, ...]) -> tuple[slice, ...]:
    # A range that runs down to index 0 stops below it, which a slice would count from the end.
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in ranges)


kernels(
    {
        movement.Copy: lambda xp, op, x: x,
        movement.Reshape: lambda xp, op, x: x.reshape(op.shape),
        movement.Transpose: lambda xp, op, x: x.transpose(op.order),
        movement.BroadcastTo: lambda xp, op, x: xp.broadcast_to(x, op.shape),
        movement.Pad: lambda xp, op, x: xp.pad(x, op.widths, constant_values=op.fill) if op.widths else x,
        movement.Slice: lambda xp, op, x: x[as_slices(op.ranges)],
    }
)


@kernel(movement.SliceGradient, numpy_only=True)
def slice_gradient(xp: ArrayLibrary, op: movement.SliceGradient, dy: Array) -> Array:
    dx: Array = xp.zeros(op.shape, dy.dtype)
    dx[as_slices(op.ranges)] = dy
    return dx


@kernel(movement.Concat)
def concat(xp: ArrayLibrary, op: movement.Concat, *parts: Array) -> Any:
    return xp.concatenate(parts, op.axis)
