"""Keeps activations in 16 bits while they wait for the backward pass.

What may be rounded is decided on the plain operations, before any backend fuses them. The conversions are added
last, after fusion and recomputation, so that they hinder neither, and whatever runs forward reads exact values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from math import inf
from typing import NamedTuple

from onert_train.compiler.liveness import find_uses, live_bytes, viewed_operands
from onert_train.compiler.target import Target
from onert_train.ir import FLOAT32, Array, Graph, Op, Operand, Operation, Phase, Stage
from onert_train.ops import convolution
from onert_train.ops.composites.batch_norm import BatchNormGradient, BatchNormSums
from onert_train.ops.composites.recurrent import RecurrentGradient
from onert_train.ops.elementwise import ClipGradient, Div, Mul, Sigmoid, Sub
from onert_train.ops.low_precision import From16Bits, To16Bits, can_keep_apart
from onert_train.ops.maths import Slope, SwiGLUGradient
from onert_train.ops.matmul import MatMul
from onert_train.ops.movement import Reshape, Slice, Transpose
from onert_train.ops.normalization import NormalizeGradient
from onert_train.ops.pooling import MaxPool2DGradient

# Below this, starting two more kernels costs more than the bytes are worth.
_LEAST_ELEMENTS = 1024
_BATCH_NORM = (BatchNormSums, BatchNormGradient)
# Any other reader may compare or subtract nearly equal numbers, as the gradient of a maximum does.
_BEAR_ROUNDING = (
    MatMul,
    convolution.Conv2DFilterGradient,
    convolution.Conv2DInputGradient,
    convolution.DepthwiseConv2DFilterGradient,
    convolution.DepthwiseConv2DInputGradient,
    Mul,
    Div,
    ClipGradient,
    Slope,
    SwiGLUGradient,
    NormalizeGradient,
    MaxPool2DGradient,
    *_BATCH_NORM,
    RecurrentGradient,
)


class _Wait(NamedTuple):
    value: int
    after: int  # The positions of the uses on either side of it.
    before: int


def roundable(graph: Graph, format: str) -> dict[int, To16Bits]:
    """Finds the saved activations that are safe in 16 bits, each with a cast that preserves its ReLU mask."""
    if format == "float32":
        return {}
    masks: dict[int, set[tuple[float, float]]] = defaultdict(set)
    exact: set[int] = set()
    # Backwards, so that a rearranged value hands its readers' needs on to the original.
    for operation in reversed(graph.operations):
        op, inputs = operation.op, operation.inputs
        if op.is_view or isinstance(op, Transpose | Slice):
            masks[inputs[0]] |= masks[operation.outputs[0]]
            exact.update(inputs if operation.outputs[0] in exact else ())
        elif operation.phase is not Phase.FORWARD:
            if isinstance(op, ClipGradient):
                masks[inputs[1]].add((op.low, op.high))
            if operation.origin.kind == "loss" or not _bears_rounding(graph, operation):
                exact.update(inputs)
            exact.update(inputs[2:] if isinstance(op, _BATCH_NORM) else ())  # The statistics.
    activations, found = graph.downstream(graph.inputs), {}
    for operation in graph.operations:
        # A backend may compute a slope in the forward pass.
        is_slope = isinstance(operation.op, Slope)
        if is_slope or (operation.phase is Phase.FORWARD and not operation.op.overwrites):
            for value in activations.intersection(operation.outputs).difference(exact):
                bounds, *others = masks[value] or [(-inf, inf)]
                type = graph.operands[value].type
                is_large = type.dtype == FLOAT32 and type.size >= _LEAST_ELEMENTS
                if is_large and not others and can_keep_apart(*bounds, format):
                    found[value] = To16Bits(format, *bounds)
    return found


def _bears_rounding(graph: Graph, reader: Operation) -> bool:
    if type(reader.op) is Sub:
        # The 1 - y in a sigmoid's slope.
        source, is_constant = graph.definition(reader.inputs[1]), graph.definition(reader.inputs[0]) is None
        return is_constant and source is not None and isinstance(source.op, Sigmoid)
    return isinstance(reader.op, _BEAR_ROUNDING)


def save_in_16_bits(graph: Graph, casts: Mapping[int, To16Bits], target: Target) -> Graph:
    """Applies the `casts` of the values that wait for the backward pass where the most memory is in use."""
    uses = find_uses(graph, viewed_operands(graph), with_views=False)

    def is_possible(value: int) -> bool:
        backend, op = target.backends[graph.operations[graph.producer[value]].backend], casts[value]
        type = graph.operands[value].type
        return not (backend.refusal(op, (type,)) or backend.refusal(From16Bits(op.format), (op.infer(type),)))

    waits = [wait for wait in _waits(graph, uses, casts) if is_possible(wait.value)]
    live = _live_bytes(graph, uses)
    least = live.copy()
    for value, after, before in waits:
        least[after + 1 : before] -= graph.operands[value].type.nbytes // 2
    reachable = least.max(initial=0)
    worthwhile = [wait for wait in waits if live[wait.after + 1 : wait.before].max() > reachable]
    return _converted(graph, worthwhile, casts) if worthwhile else graph


def describe_format(graph: Graph, format: str) -> tuple[str, ...]:
    """Says what became of the format that the user asked for."""
    if count := sum(isinstance(operation.op, To16Bits) for operation in graph.operations):
        return (f"{count} activation(s) wait for the backward pass in {format}",)
    return (
        () if format == "float32" else (f"activations stay in float32: {format} would not shrink this plan",)
    )


def _waits(graph: Graph, uses: Mapping[int, list[int]], casts: Mapping[int, To16Bits]) -> Iterator[_Wait]:
    """Yields each value's longest wait after its last forward use."""
    operations = graph.operations
    overwritten = (x for each in operations for x in each.inputs[: each.op.overwrites])
    pinned = set(map(graph.viewed, (*graph.outputs, *overwritten)))
    for value, positions in uses.items():
        if value in casts and value not in pinned and graph.operands[value].is_planned:
            last = max(at for at in positions if at == positions[0] or operations[at].phase is Phase.FORWARD)
            gaps = pairwise(at for at in positions if at >= last)
            after, before = max(gaps, key=lambda gap: gap[1] - gap[0], default=(last, last))
            if before - after > 1:
                yield _Wait(value, after, before)


def _live_bytes(graph: Graph, uses: Mapping[int, list[int]]) -> Array:
    """Counts what the micro-batch computes, at each position."""
    blocks = []
    for value, positions in uses.items():
        first, operand = graph.operations[positions[0]], graph.operands[value]
        is_made = value == first.scratch or value in first.outputs[first.op.overwrites :]
        if is_made and first.stage >= Stage.BODY and operand.is_planned:
            blocks.append((operand.type.nbytes, positions[0], positions[-1]))
    return live_bytes(blocks, len(graph.operations))


def _converted(graph: Graph, waits: list[_Wait], casts: Mapping[int, To16Bits]) -> Graph:
    operands, operations = list(graph.operands), list[Operation]()
    starting, ending = defaultdict(list), defaultdict(list)
    for value, after, before in waits:
        starting[after].append(value)
        ending[before].append(value)
    saved: dict[int, int] = {}
    widened: dict[int, int] = {}

    def emit(op: Op, source: int, value: int, beside: Operation) -> int:
        operands.append(Operand(op.output_types(operands[source].type)[0]))
        backend = graph.operations[graph.producer[value]].backend
        # Backward even when it rounds, so that no observer takes it for a layer's result.
        operations.append(
            Operation(
                op, (source,), (len(operands) - 1,), beside.origin, Phase.BACKWARD, beside.stage, backend
            )
        )
        return len(operands) - 1

    def read(operand: int, reader: Operation) -> int:
        if (value := graph.viewed(operand)) not in widened:
            return operand
        view = Reshape(operands[operand].type.shape)
        return widened[value] if operand == value else emit(view, widened[value], value, reader)

    for at, operation in enumerate(graph.operations):
        for value in ending[at]:
            widened[value] = emit(From16Bits(casts[value].format), saved[value], value, operation)
        inputs = operation.inputs if operation.op.is_view else [read(x, operation) for x in operation.inputs]
        operations.append(operation._replace(inputs=tuple(inputs)))
        for value in starting[at]:
            saved[value] = emit(casts[value], value, value, operation)
    return replace(graph, operands=tuple(operands), operations=tuple(operations)).pruned()
