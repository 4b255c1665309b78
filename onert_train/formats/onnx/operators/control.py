"""Branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onert_train.formats.importing.control_flow import as_initial_state, set_aside, trace_if, trace_while
from onert_train.formats.importing.tracing import static, tracer_of
from onert_train.formats.onnx.cache import BRANCH
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import INT64, TensorType
from onert_train.ir.errors import FileError, ShapeError, UnsupportedError
from onert_train.ops.comparison import And, Less
from onert_train.ops.composites.recurrent import MAX_STEPS
from onert_train.ops.composites.shapes import concat, stack, unstack
from onert_train.ops.value import Value


@operator("If", allows_dynamic=True)
def branch(node: Node, condition: Value) -> Sequence[Value]:
    if node.tracer.operands[condition.index].name == BRANCH:
        static(condition)  # Waits for it, since the inputs' shapes fit only one of the branches.
    return trace_if(condition, partial(node.graph("then_branch"), ()), partial(node.graph("else_branch"), ()))


@operator("Loop", allows_dynamic=True)
def loop(node: Node, limit: Value | None = None, holds: Value | None = None, *initial: Value) -> list[Value]:
    tracer, body, carried = node.tracer, node.graph("body"), 2 + len(initial)
    holds = tracer.constant(np.array(True)) if holds is None else _scalar(holds)
    limit = None if limit is None else _scalar(limit)
    start = [tracer.constant(np.zeros((), INT64)), holds, *initial]
    if len(node.body("body").outputs) < carried - 1:
        raise FileError(f"its body must give a condition and {len(initial)} carried value(s)")
    # Each output that is collected over the trips is carried too, and grows. One trip shows its type.
    collects = len(node.body("body").outputs) >= carried
    first_trip = set_aside(tracer, lambda: body(start)).results[carried - 1 :] if collects else ()
    empty = [
        tracer.constant(np.zeros((0, *(() if x.type.is_dynamic else x.shape)), x.dtype)) for x in first_trip
    ]
    rows: dict[int, list[Value]] = {value.index: [] for value in empty}

    def test(state: Sequence[Value]) -> list[Value]:
        return [state[1] if limit is None else _whenever(_may_go_on, state[1].type, *state[:2], limit)]

    def advance(state: Sequence[Value]) -> list[Value]:
        goes_on, *results = body(state[:carried])
        grown = []
        for before, row in zip(state[carried:], results[len(initial) :], strict=True):
            grown.append(_whenever(_appended, row.type.made_dynamic(), before, row))
            if before.index in rows and not row.type.is_dynamic:
                rows[grown[-1].index] = [*rows[before.index], row]
        return [state[0] + 1, _scalar(goes_on), *results[: len(initial)], *grown]

    final = trace_while(test, advance, [*start, *empty])
    # An unrolled loop's rows are joined at once, and not trip by trip.
    return [stack(rows[x.index], 0) if rows.get(x.index) else x for x in final[2:]]


def _whenever(emit: Callable[..., Value], type: TensorType, *inputs: Value) -> Value:
    """Calls `emit` on the inputs: now, or when their shapes are known."""
    return tracer_of(inputs[0]).attempt(lambda given: [emit(*given)], inputs, (type,))[0]


def _may_go_on(trip: Value, holds: Value, limit: Value) -> Value:
    return trip.apply(Less(), limit).apply(And(), holds)


def _appended(rows: Value, row: Value) -> Value:
    return concat([rows, stack([row], 0)], 0) if rows.shape[0] else stack([row], 0)


def _scalar(x: Value) -> Value:
    return _whenever(lambda x: x.reshape(()), x.type, x)


@operator("Scan")
def scan(node: Node, first: Value | None = None, *others: Value) -> list[Value]:
    if node.opset >= 9:
        return _scan(node, [x for x in (first, *others) if x is not None], "scan_input_directions")
    # In opset 8, axis 0 of everything is a batch, and the first input holds the lengths of its sequences.
    if first is not None:
        raise UnsupportedError("sequences of different lengths are not supported")
    if len({x.shape[:1] for x in others}) != 1:
        raise ShapeError("its inputs must have one batch size")
    samples = zip(*(_steps(x, 0) for x in others), strict=True)
    results = [_scan(node, sample, "directions") for sample in samples]
    return [stack(each, 0) for each in zip(*results, strict=True)]


def _scan(node: Node, inputs: Sequence[Value], directions: str) -> list[Value]:
    """Always unrolled, since the shapes give the number of steps."""
    body, scanned = node.graph("body"), node.int("num_scan_inputs")
    carried = len(inputs) - scanned
    collected = len(node.body("body").outputs) - carried
    if scanned < 1 or min(carried, collected) < 0:
        raise FileError(f"it cannot scan {scanned} of its {len(inputs)} input(s) with this body")
    ways = _ways(node, "scan_input_axes", directions, scanned)
    sequences = [_steps(x, axis)[::step] for x, (axis, step) in zip(inputs[carried:], ways, strict=True)]
    if len(set(map(len, sequences))) != 1:
        raise ShapeError(f"its sequences have different lengths: {list(map(len, sequences))}")
    steps = list(zip(*sequences, strict=True))
    state = as_initial_state(node.tracer, lambda state: body([*state, *steps[0]])[:carried], inputs[:carried])
    rows = []
    for step in steps:
        results = body([*state, *step])
        state = results[:carried]
        rows.append(results[carried:])
    if any(x.type.is_dynamic for row in rows for x in row):
        raise UnsupportedError("the shapes that its body gives must follow from the shapes of its inputs")
    outputs = list(state)
    ways = _ways(node, "scan_output_axes", "scan_output_directions", collected)
    for parts, (axis, direction) in zip(zip(*rows, strict=True), ways, strict=True):
        outputs.append(stack(parts[::direction], stack(parts[:1], 0).axis(axis)))
    return outputs


def _ways(node: Node, axes: str, directions: str, count: int) -> list[tuple[int, int]]:
    """Returns each sequence's axis, and 1 or -1 for its direction."""
    along, backwards = node.ints(axes, [0] * count), node.ints(directions, [0] * count)
    if not len(along) == len(backwards) == count:
        raise FileError(f"its attributes {axes!r} and {directions!r} must have {count} element(s)")
    return [(axis, -1 if each else 1) for axis, each in zip(along, backwards, strict=True)]


def _steps(x: Value, axis: int) -> list[Value]:
    if not 0 < (length := x.shape[x.axis(axis)]) <= MAX_STEPS:
        raise UnsupportedError(f"it has {length:,} steps; from 1 to {MAX_STEPS:,} are supported")
    return unstack(x, x.axis(axis))
