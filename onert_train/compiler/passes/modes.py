"""Expands the layers that do one thing in inference and another in training."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from math import prod
from typing import NamedTuple

from onert_train.ir import INT32, Graph, Op, Operation, Storage, TensorType
from onert_train.ir.errors import DataError
from onert_train.ops.movement import Reshape
from onert_train.ops.normalization import BatchNorm, Dropout, DropoutMask
from onert_train.ops.subgraphs import flattened
from onert_train.ops.value import Tracer, Value

DROPOUT_KEYS = "\0dropout keys"  # No file gives a tensor a name with a NUL in it.


class Statistic(NamedTuple):
    """A stored statistic, and the operand that measures it on the batch."""

    variable: int
    measured: int
    momentum: float


def expand(graph: Graph, kind: type[Op], emit: Callable[[Tracer, Operation], Value | None]) -> Graph:
    """Replaces each operation of this kind for which `emit` returns a value. Its output keeps its index."""
    if not any(isinstance(operation.op, kind) for operation in graph.operations):
        return graph
    tracer = Tracer(graph.with_operations(()))
    for operation in graph.operations:
        tracer.origin = operation.origin
        result = emit(tracer, operation) if isinstance(operation.op, kind) else None
        if result is not None:
            operation = operation._replace(op=Reshape(result.shape), inputs=(result.index,))
        tracer.operations.append(operation)
    return _without_idle_views(
        replace(
            graph,
            operands=tuple(tracer.operands),
            operations=tuple(tracer.operations),
            inputs=tuple(tracer.inputs),
        )
    )


def _without_idle_views(graph: Graph) -> Graph:
    """A view that changes nothing would still hide one operation from the next."""
    source: dict[int, int] = {}
    operations = []
    for operation in graph.operations:
        inputs = tuple([source.get(operand, operand) for operand in operation.inputs])
        if operation.op.is_view and graph.types(inputs) == graph.types(operation.outputs):
            source[operation.outputs[0]] = inputs[0]
        operations.append(operation._replace(inputs=inputs))
    return graph.with_operations(operations)


def training_mode_warning(graph: Graph) -> str:
    """Says how a file that was exported in training mode will misbehave once deployed. Empty for any other."""
    for op, _, _, origin, *_ in flattened(graph).operations:
        if isinstance(op, BatchNorm) and op.always_measures:
            effect = "normalises each batch by its own statistics, so a sample's result depends on the batch"
        elif isinstance(op, Dropout) and op.always_drops:
            effect = "drops values at random in its own runtime, so results there vary"
        else:
            continue
        return (
            f"the model was exported in training mode: {origin} {effect}, and the scores here may not hold once it "
            "is deployed. Export it in inference mode (model.eval() in PyTorch)"
        )
    return ""


def inference_mode(graph: Graph) -> Graph:
    """Dropout does nothing, and batch normalisation uses its stored statistics."""

    def stored(tracer: Tracer, operation: Operation) -> Value:
        assert isinstance(operation.op, BatchNorm)
        return operation.op.expand(*map(tracer.value, operation.inputs))

    return expand(
        expand(graph, BatchNorm, stored), Dropout, lambda tracer, each: tracer.value(each.inputs[0])
    )


def with_dropout(graph: Graph, samples: int) -> Graph:
    """If the graph has dropout, it gets one more input: an int32 key for each of its `samples` samples."""
    keys: list[Value] = []

    def drop(tracer: Tracer, operation: Operation) -> Value | None:
        assert isinstance(operation.op, Dropout)
        x, rate = tracer.value(operation.inputs[0]), operation.op.rate
        if not rate or not x.type.size:
            return None
        if not keys:
            keys.append(tracer.declare(Storage.INPUT, TensorType(INT32, (samples,)), DROPOUT_KEYS))
        salt = operation.outputs[0]
        mask = keys[0].apply(DropoutMask(rate, salt, -(-x.type.size // samples), x.dtype))
        if x.type.size % samples:
            # What all samples share, such as a weight, has no mask of each one's own.
            return None
        return x * mask.reshape(x.shape)

    return expand(graph, Dropout, drop)


def stored_statistics(graph: Graph, weights: Collection[int]) -> list[int]:
    """The means and variances of the batch normalisations whose scale or offset trains."""
    trained = graph.downstream(weights)
    return [
        operand
        for operation in graph.operations
        if isinstance(operation.op, BatchNorm)
        and not trained.isdisjoint(operation.inputs[1:3])
        and all(
            graph.operands[x].name and len(graph.users[x]) == 1 and x not in graph.producer
            for x in operation.inputs[3:]
        )
        for operand in operation.inputs[3:]
    ]


def with_batch_statistics(graph: Graph, stored: Collection[int]) -> tuple[Graph, list[Statistic]]:
    """The layers that own `stored` normalise by the statistics of the one batch that the graph takes."""
    statistics: list[Statistic] = []

    def measure(tracer: Tracer, operation: Operation) -> Value | None:
        op, (x, scale, offset, mean, variance) = operation.op, map(tracer.value, operation.inputs)
        if not isinstance(op, BatchNorm) or mean.index not in stored:
            return None
        count = prod(x.shape[:-1])
        if count < 2 and not op.always_measures:
            raise DataError(
                f"{operation.origin} cannot measure a variance on one value per channel. Choose a batch size "
                "that leaves no batch of one sample, or keep the stored statistics"
            )
        y, batch_mean, spread = op.measure(x, scale, offset)
        # PyTorch stores the unbiased variance, and ONNX's training mode the biased one.
        spread = spread if op.always_measures else spread * (count / (count - 1))
        statistics.append(Statistic(mean.index, batch_mean.index, op.momentum))
        statistics.append(Statistic(variance.index, spread.index, op.momentum))
        return y

    return expand(graph, BatchNorm, measure), statistics
