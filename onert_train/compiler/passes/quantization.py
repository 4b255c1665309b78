"""Passes that make a quantized graph trainable."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from onert_train.compiler.passes.modes import expand
from onert_train.ir import FLOAT32, Array, Graph, Operand, Operation, Storage, TensorType
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.ops.elementwise import Cast
from onert_train.ops.movement import Reshape
from onert_train.ops.quantization import FLOAT16, Dequantize, FakeHalf, FakeQuantize, Quantize
from onert_train.ops.reduction import Max
from onert_train.ops.value import Tracer, Value

# Converters drop a ReLU6 or a RELU_N1_TO_1 where a range ends at its bounds.
_ACTIVATION_BOUNDS = ((0.0, 6.0), (-1.0, 1.0))


def is_rounded(weight: Operand) -> bool:
    """An int32 bias is not, since its steps are those of the sum that it joins."""
    return weight.quantization is not None and weight.quantization.dtype.itemsize <= 2


def with_master_weights(graph: Graph, weights: Collection[int], rounds: bool) -> Graph:
    """Each of `weights` that is stored in fewer bits becomes a float32 operand, rounded where it was dequantized."""
    narrow = {x for x in weights if graph.operands[x].quantization or graph.operands[x].type.dtype == FLOAT16}
    if not narrow:
        return graph
    tracer = Tracer(graph.with_operations(()))
    for x in narrow:
        tracer.operands[x] = Operand(
            TensorType(FLOAT32, graph.operands[x].type.shape), name=graph.operands[x].name
        )
    for operation in graph.operations:
        for x in narrow.intersection(operation.inputs):
            weight = graph.operands[x]
            if not (isinstance(operation.op, Dequantize) or operation.op == Cast(FLOAT32)):
                raise UnsupportedError(
                    f"the weight {weight.name!r} cannot be trained, because {operation} reads it as "
                    f"{weight.type.dtype.name}. Leave it out of `trainable`, or train the float32 model"
                )
            if rounds and weight.quantization and is_rounded(weight):
                parameters = _variables(tracer, weight.quantization, weight.name)
                operation = operation._replace(
                    op=FakeQuantize(*weight.quantization.levels), inputs=(x, *parameters)
                )
            else:
                is_half = rounds and weight.type.dtype == FLOAT16
                operation = operation._replace(
                    op=FakeHalf() if is_half else Reshape(weight.type.shape), inputs=(x,)
                )
        tracer.operations.append(operation)
    return replace(graph, operands=tuple(tracer.operands), operations=tuple(tracer.operations))


def _variables(tracer: Tracer, quantization: Quantization, key: str) -> list[int]:
    named = quantization.named(key).items()
    return [tracer.declare(Storage.VARIABLE, TensorType.of(array), name).index for name, array in named]


def _range_of(graph: Graph, operation: Operation) -> Quantization | None:
    """The quantization of the activation that `operation` rounds, if it does and that has one scale."""
    own = (
        graph.operands[operation.outputs[0]].quantization if isinstance(operation.op, FakeQuantize) else None
    )
    return own if own and not own.scale.ndim else None


def movable_ranges(graph: Graph, weights: Collection[int]) -> dict[str, Quantization]:
    """By key, the ranges that the file leaves free, and that only what depends on `weights` has."""
    trained, ranges, kept = graph.downstream(weights), {}, set()
    for operation in graph.operations:
        if own := _range_of(graph, operation):
            ranges[own.key] = own
            type = graph.operands[operation.outputs[0]].type
            if own.is_fixed or operation.outputs[0] not in trained or type.is_dynamic or not type.size:
                kept.add(own.key)
        elif isinstance(operation.op, Quantize) and (
            own := graph.operands[operation.outputs[0]].quantization
        ):
            # Something reads the integers themselves.
            kept.update(() if own.scale.ndim else [own.key])
    return {key: own for key, own in ranges.items() if key not in kept}


def integer_stretches(graph: Graph, weights: Collection[int]) -> list[Operation]:
    """Where what depends on `weights` goes on as integers, which would silently take no gradient back."""
    trained = graph.downstream(weights)
    return [each for each in graph.operations if isinstance(each.op, Quantize) and each.inputs[0] in trained]


def with_variable_ranges(graph: Graph, keys: Collection[str]) -> Graph:
    if not keys:
        return graph
    tracer = Tracer(graph.with_operations(()))
    for operation in graph.operations:
        if (own := _range_of(graph, operation)) and own.key in keys:
            operation = operation._replace(inputs=(operation.inputs[0], *_variables(tracer, own, own.key)))
        tracer.operations.append(operation)
    return replace(graph, operands=tuple(tracer.operands), operations=tuple(tracer.operations))


def without_rounding(graph: Graph) -> Graph:
    """Activations are only clamped, so that the loss has a slope."""

    def clamp(tracer: Tracer, operation: Operation) -> Value | None:
        own, x = graph.operands[operation.outputs[0]].quantization, tracer.value(operation.inputs[0])
        if own is None:
            return None
        low, high = own.bounds
        return x.maximum(low).minimum(high) if low.ndim else x.clip(float(low), float(high))

    return expand(graph, FakeQuantize, clamp)


def measuring_ranges(graph: Graph, keys: Collection[str], samples: int) -> tuple[Graph, list[str]]:
    """A graph in which these ranges are open. For each key returned, it gives a maximum and a negated minimum."""
    measured: list[tuple[str, Value, Value]] = []

    def measure(tracer: Tracer, operation: Operation) -> Value | None:
        if (own := _range_of(graph, operation)) is None or own.key not in keys:
            return None
        x = tracer.value(operation.inputs[0]).clip(*_activation_bounds(own))
        rows = x.reshape((samples if x.shape[:1] == (samples,) else 1, -1))
        highest, lowest = (
            each.reduce(Max, 1, keepdims=True).broadcast_to((samples, 1)) for each in (rows, -rows)
        )
        measured.append((own.key, highest, lowest))
        return x

    opened = expand(graph, FakeQuantize, measure)
    outputs = tuple([extreme.index for _, *extremes in measured for extreme in extremes])
    return replace(opened, outputs=outputs).pruned(), [key for key, _, _ in measured]


def _activation_bounds(own: Quantization) -> tuple[float, float]:
    """The edges of a range that may stand in for an activation function, and so must not be crossed."""
    for bounds in _ACTIVATION_BOUNDS:
        if np.allclose(own.bounds, bounds, rtol=0, atol=1.01 * float(own.scale)):
            return bounds
    return (0.0 if own.bounds[0] == 0 else -np.inf), np.inf


def weight_parameters(sources: Mapping[str, Quantization], weights: Mapping[str, Array]) -> dict[str, Array]:
    """The scales and zero points with which an export would store these weights, by their variables' names."""
    grown = (source.covering(weights[name]).named(name) for name, source in sources.items())
    return {name: array for named in grown for name, array in named.items()}
