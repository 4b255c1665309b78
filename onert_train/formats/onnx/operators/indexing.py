"""Gathers, scatters, and masks by position."""

from __future__ import annotations

from collections.abc import Callable
from operator import add, mul

from onert_train.formats.importing.tracing import scalar
from onert_train.formats.onnx.operators.attributes import choice
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import INT64
from onert_train.ir.errors import ShapeError
from onert_train.ops.comparison import Equal, Less, LessEqual
from onert_train.ops.composites import lookups
from onert_train.ops.composites.activations import floor_divide, select
from onert_train.ops.composites.lookups import Combine, positions
from onert_train.ops.composites.shapes import unstack
from onert_train.ops.value import Value

_COMBINE: dict[str, Combine | None] = {
    "none": None,
    "add": add,
    "mul": mul,
    "max": Value.maximum,
    "min": Value.minimum,
}


@operator("Gather")
def gather(node: Node, x: Value, indices: Value) -> Value:
    return lookups.gather(x, indices, x.axis(node.int("axis", 0)))


@operator("GatherElements")
def gather_elements(node: Node, x: Value, indices: Value) -> Value:
    return lookups.gather_elements(x, indices, x.axis(node.int("axis", 0)))


@operator("GatherND")
def gather_nd(node: Node, x: Value, indices: Value) -> Value:
    return lookups.gather_nd(x, indices, node.int("batch_dims", 0))


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    axis = x.axis(node.int("axis", 0))
    return _scattered(
        node, x, updates, lambda to, new, how: lookups.scatter_elements(to, indices, new, axis, how)
    )


@operator("ScatterND")
def scatter_nd(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    return _scattered(node, x, updates, lambda to, new, how: lookups.scatter_nd(to, indices, new, how))


def _scattered(
    node: Node, x: Value, updates: Value, scatter: Callable[[Value, Value, Combine | None], Value]
) -> Value:
    reduction = choice(node, "reduction", *_COMBINE, "mean")
    if reduction != "mean":
        return scatter(x, updates, _COMBINE[reduction])
    counts = scatter(x.lift(1).broadcast_to(x.shape), x.lift(1).broadcast_to(updates.shape), add)
    sums = scatter(x, updates, add)
    return sums / counts if x.type.is_float else floor_divide(sums, counts)


@operator("OneHot")
def one_hot(node: Node, indices: Value, depth: Value, values: Value) -> Value:
    size = scalar(depth, "depth")
    if values.type.size != 2 or not 0 <= size < 2**31:
        raise ShapeError(f"it needs a depth and two values, but has {size} and {values.type}")
    axis, count = indices.reshape((*indices.shape, 1)).axis(node.int("axis", -1)), int(size)
    shape = (*indices.shape[:axis], count, *indices.shape[axis:])
    indices.type.with_shape(shape).check()
    wanted = indices.astype(INT64).reshape((*shape[:axis], 1, *shape[axis + 1 :]))
    if node.opset >= 11:
        wanted = select(wanted.apply(Less(), 0), wanted + count, wanted)
    off, on = unstack(values.reshape((2,)), 0)
    return select(wanted.apply(Equal(), positions(wanted, shape, axis)), on, off)


@operator("Trilu")
def triangle(node: Node, x: Value, k: Value | None = None) -> Value:
    diagonals = positions(x, x.shape, x.axis(-1)) - positions(x, x.shape, x.axis(-2))
    edge = diagonals.lift(0) if k is None else k.reshape(())
    low, high = (edge, diagonals) if node.int("upper", 1) else (diagonals, edge)
    return select(low.apply(LessEqual(), high), x, 0)


@operator("ReverseSequence")
def reverse_sequence(node: Node, x: Value, lengths: Value) -> Value:
    order = (x.axis(node.int("batch_axis", 1)), x.axis(node.int("time_axis", 0)), *range(2, x.rank))
    sequences = x.transpose(order)
    times, ends = positions(x, sequences.shape[:2], 1), lengths.astype(INT64).reshape((-1, 1))
    sources = select(times.apply(Less(), ends), ends - 1 - times, times)
    return lookups.gather(sequences, sources, 1, batch_axes=1).transpose(order)
