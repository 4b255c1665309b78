"""Passes that make a quantized graph trainable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod

import numpy as np

from onert_train.ir import FLOAT32, Array, Graph, Op, Operand, Operation, Storage, TensorType
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.ops.base import Differentiable
from onert_train.ops.comparison import Equal, Select
from onert_train.ops.elementwise import Add, BiasAdd, Cast, Div, Log, Sqrt
from onert_train.ops.movement import Reshape
from onert_train.ops.quantization import FLOAT16, Dequantize, FakeHalf, FakeQuantize, Quantize, Scaled
from onert_train.ops.reduction import Max
from onert_train.ops.rewriting import (
    Match,
    Rewriter,
    Rule,
    rewrite,
    walk_back,
)
from onert_train.ops.value import Tracer, Value

HUGE = 1e15  # Stands for infinity: it saturates every range, and times zero it is no NaN.


def is_rounded(weight: Operand) -> bool:
    """Tells whether training rounds a weight. An int32 bias has the steps of the sum that it joins, so not that."""
    return weight.quantization is not None and weight.quantization.dtype.itemsize <= 2


def with_master_weights(graph: Graph, weights: Collection[int], rounds: bool) -> Graph:
    """Makes a float32 operand of each weight that is stored in fewer bits, rounded where it was dequantized."""
    stored = {x for x in weights if graph.operands[x].quantization or graph.operands[x].type.dtype == FLOAT16}
    if not stored:
        return graph
    operands = list(graph.operands)
    for x in stored:
        operands[x] = Operand(TensorType(FLOAT32, operands[x].type.shape), name=operands[x].name)

    def read(rewriter: Rewriter, match: Match) -> Operation:
        operation = match.operation
        weight = graph.operands[x := next(x for x in operation.inputs if x in stored)]
        if not (isinstance(operation.op, Dequantize) or operation.op == Cast(FLOAT32)):
            raise UnsupportedError(
                f"the weight {weight.name!r} cannot be trained, because {operation} reads it as "
                f"{weight.type.dtype.name}. Leave it out of `trainable`, or train the float32 model"
            )
        if rounds and (own := weight.quantization) and is_rounded(weight):
            op = FakeQuantize(*own.levels, is_elastic=not own.is_fixed)
            return operation._replace(op=op, inputs=(x, *_variables(rewriter, own, weight.name)))
        is_half = rounds and weight.type.dtype == FLOAT16
        return operation._replace(op=FakeHalf() if is_half else Reshape(weight.type.shape), inputs=(x,))

    widened = replace(graph, operands=tuple(operands))
    return rewrite(widened, [Rule(Op, read)], scope=lambda each: not stored.isdisjoint(each.inputs))


def with_float32_outputs(graph: Graph) -> Graph:
    """Leaves out the rounding of float16 outputs, in which a loss would overflow and its gradient vanish."""
    operands, outputs = list(graph.operands), list(graph.outputs)
    for at, output in enumerate(graph.outputs):
        cast = graph.definition(output)
        if cast and cast.op == Cast(FLOAT16) and operands[x := cast.inputs[0]].type.dtype == FLOAT32:
            outputs[at], operands[x] = x, operands[x]._replace(name=operands[x].name or operands[output].name)
    if tuple(outputs) == graph.outputs:
        return graph
    return replace(graph, operands=tuple(operands), outputs=tuple(outputs)).pruned()


def _variables(tracer: Tracer, quantization: Quantization, key: str) -> list[int]:
    named = quantization.named(key).items()
    return [tracer.declare(Storage.VARIABLE, TensorType.of(array), name).index for name, array in named]


def _range_of(graph: Graph, operation: Operation) -> Quantization | None:
    """Returns the quantization of the activation that `operation` rounds, if it does and that has one scale."""
    own = (
        graph.operands[operation.outputs[0]].quantization if isinstance(operation.op, FakeQuantize) else None
    )
    return own if own and not own.scale.ndim else None


def movable_ranges(
    graph: Graph, weights: Collection[int], added: Collection[str] = ()
) -> dict[str, Quantization]:
    """Returns, by key, the ranges that the file leaves free, and that only what depends on `weights` has.

    An integer output is free behind the `added` weights of a new head, since no application knows its scale yet.
    """
    trained, ranges, kept = graph.downstream(weights), {}, set()
    new = graph.downstream(at for at, x in enumerate(graph.operands) if x.name in added and x.quantization)
    for operation in graph.operations:
        if own := _range_of(graph, operation):
            ranges[own.key] = own
            type = graph.operands[operation.outputs[0]].type
            is_fixed = own.is_fixed or (own.is_output and operation.outputs[0] not in new)
            if is_fixed or operation.outputs[0] not in trained or type.is_dynamic or not type.size:
                kept.add(own.key)
        elif isinstance(operation.op, Quantize) and (
            own := graph.operands[operation.outputs[0]].quantization
        ):
            # Something reads the integers themselves.
            kept.update(() if own.scale.ndim else [own.key])
    return {key: own for key, own in ranges.items() if key not in kept}


def integer_stretches(graph: Graph, weights: Collection[int]) -> list[Operation]:
    """Lists where what depends on `weights` goes on as integers, which would silently take no gradient back."""
    trained = graph.downstream(weights)
    return [each for each in graph.operations if isinstance(each.op, Quantize) and each.inputs[0] in trained]


def with_variable_ranges(graph: Graph, keys: Collection[str]) -> Graph:
    """Makes variables of these ranges, and keeps the zeros that rounding makes from giving NaN gradients."""

    def vary(rewriter: Rewriter, match: Match) -> Operation | None:
        operation = match.operation
        if (own := _range_of(graph, operation)) is None or own.key not in keys:
            return None
        return operation._replace(inputs=(operation.inputs[0], *_variables(rewriter, own, own.key)))

    return rewrite(graph, [Rule((Div, Sqrt, Log), _around_zero), Rule(FakeQuantize, vary)])


def with_rounded_biases(graph: Graph, stored: Graph) -> Graph:
    """Rounds each integer bias of the `stored` graph as an export does: to its input's scale times its kernel's.

    The error is tiny, but it flips some roundings, and those flip more in every later layer.
    """

    def keeps_scale(operation: Operation) -> bool:
        op = operation.op
        return isinstance(op, Differentiable) and op.preserves_values and not isinstance(op, Scaled)

    def scale_of(rewriter: Rewriter, operand: int) -> Value | None:
        rounding = graph.definition(walk_back(graph, operand, keeps_scale)[0])
        return rewriter.value(rounding.inputs[1]) if rounding and isinstance(rounding.op, Scaled) else None

    def round_bias(rewriter: Rewriter, match: Match) -> Operation | None:
        total, bias = match.operation.inputs
        layer, source = graph.definition(total), walk_back(graph, bias)[0]
        own = stored.operands[source].quantization if source < len(stored.operands) else None
        if own is None or own.dtype.itemsize < 4 or layer is None or len(layer.inputs) != 2:
            return None
        x, kernel = (scale_of(rewriter, each) for each in layer.inputs)
        shape = rewriter.shape(bias)
        if x is None or kernel is None or x.type.size != 1 or kernel.type.size not in (1, prod(shape)):
            return None
        if all(graph.operands[each].data is not None for each in (source, x.index, kernel.index)):
            return None
        scale = x.reshape(()) * kernel.reshape(shape if kernel.type.size > 1 else ())
        op = FakeQuantize(*own.levels, is_elastic=True)
        rounded = rewriter.value(bias).apply(op, scale, np.zeros(scale.shape, FLOAT32))
        return match.operation._replace(inputs=(total, rounded.index))

    return rewrite(graph, [Rule((Add, BiasAdd), round_bias)])


def _around_zero(rewriter: Rewriter, match: Match) -> Value | None:
    """Computes the same with no slope at the pole: a small variance rounds to zero, and its epsilon with it."""
    graph, operation = rewriter.graph, match.operation
    source = graph.definition(graph.viewed(operation.inputs[-1]))
    if source is not None and isinstance(source.op, Sqrt):  # A reciprocal square root.
        source = graph.definition(graph.viewed(source.inputs[0]))
    if source is None or not isinstance(source.op, FakeQuantize):
        return None
    *numerator, x = rewriter.values(operation.inputs)
    is_zero = x.apply(Equal(), 0)
    safe = is_zero.apply(Select(), x.lift(1), x)
    if numerator:
        return is_zero.apply(Select(), numerator[0].sign() * HUGE, numerator[0] / safe)
    return is_zero.apply(
        Select(), x.lift(0 if isinstance(operation.op, Sqrt) else -HUGE), safe.apply(operation.op)
    )


def weight_ranges(graph: Graph, keys: Collection[str]) -> dict[str, str]:
    """Returns, by key, the weight that is stored as floats and is all that one of these ranges rounds."""
    rounded = defaultdict(set)
    for operation in graph.operations:
        if (own := _range_of(graph, operation)) and own.key in keys:
            x = graph.operands[operation.inputs[0]]
            rounded[own.key].add(x.name if x.storage is Storage.VARIABLE else "")
    return {key: name for key, (name, *others) in rounded.items() if name and not others}


def without_rounding(graph: Graph) -> Graph:
    """Clamps activations without rounding them, so that the loss has a slope."""

    def clamp(rewriter: Rewriter, match: Match) -> Value | None:
        operation = match.operation
        own, x = graph.operands[operation.outputs[0]].quantization, rewriter.value(operation.inputs[0])
        if own is None:
            return None
        low, high = own.bounds
        return x.maximum(low).minimum(high) if low.ndim else x.clip(float(low), float(high))

    return rewrite(graph, [Rule(FakeQuantize, clamp)])


def measuring_ranges(graph: Graph, keys: Collection[str], samples: int) -> tuple[Graph, list[str]]:
    """Returns a graph that gives, for each key listed, the maximum and the negated minimum before the clamp."""
    measured: list[tuple[str, Value, Value]] = []

    def measure(rewriter: Rewriter, match: Match) -> Operation | None:
        operation = match.operation
        if (own := _range_of(graph, operation)) is None or own.key not in keys:
            return None
        x = rewriter.value(operation.inputs[0])
        rows = x.reshape((samples if x.shape[:1] == (samples,) else 1, -1))
        highest, lowest = (
            each.reduce(Max, 1, keepdims=True).broadcast_to((samples, 1)) for each in (rows, -rows)
        )
        measured.append((own.key, highest, lowest))
        return operation

    watched = rewrite(graph, [Rule(FakeQuantize, measure)])
    outputs = tuple([extreme.index for _, *extremes in measured for extreme in extremes])
    return replace(watched, outputs=outputs).pruned(), [key for key, _, _ in measured]


def weight_parameters(sources: Mapping[str, Quantization], weights: Mapping[str, Array]) -> dict[str, Array]:
    """Returns, by name, the scales and zero points with which an export would store these weights."""
    grown = (source.covering(weights[name]).named(name) for name, source in sources.items())
    return {name: array for named in grown for name, array in named.items()}
