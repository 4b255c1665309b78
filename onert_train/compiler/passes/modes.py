"""Expands the layers that do one thing in inference and another in training."""

from __future__ import annotations

from collections.abc import Collection
from math import prod
from typing import NamedTuple

from onert_train.ir import INT32, Graph, Storage, TensorType
from onert_train.ir.errors import DataError
from onert_train.ops.composites.batch_norm import BatchNormalize, Moments
from onert_train.ops.normalization import BatchNorm, Dropout, DropoutMask
from onert_train.ops.rewriting import (
    Match,
    Rewriter,
    Rule,
    rewrite,
)
from onert_train.ops.subgraphs import flattened
from onert_train.ops.value import Value

DROPOUT_KEYS = "\0dropout keys"  # No file gives a tensor a name with a NUL in it.


class Statistic(NamedTuple):
    """A stored statistic, and the operand that measures it on the batch."""

    variable: int
    measured: int
    momentum: float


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
    """Removes dropout, and makes batch normalisation use its stored statistics."""

    def stored(rewriter: Rewriter, match: Match) -> Value:
        op, inputs = match.operation.op, rewriter.values(match.operation.inputs)
        assert isinstance(op, BatchNorm)
        return BatchNormalize(op.epsilon).decompose(*inputs[:3]) if op.always_measures else op.expand(*inputs)

    def identity(rewriter: Rewriter, match: Match) -> Value:
        return rewriter.value(match.operation.inputs[0])

    return rewrite(graph, [Rule(BatchNorm, stored), Rule(Dropout, identity)])


def with_dropout(graph: Graph, samples: int) -> Graph:
    """Makes dropout drop. A graph that has any gets one more input: an int32 key for each of its `samples` samples."""
    keys: list[Value] = []

    def drop(rewriter: Rewriter, match: Match) -> Value | None:
        operation = match.operation
        assert isinstance(operation.op, Dropout)
        x, rate = rewriter.value(operation.inputs[0]), operation.op.rate
        # What all samples share, such as a weight, has no mask of each one's own.
        if not rate or not x.type.size or x.type.size % samples:
            return None
        if not keys:
            keys.append(rewriter.declare(Storage.INPUT, TensorType(INT32, (samples,)), DROPOUT_KEYS))
        salt = operation.outputs[0] + operation.op.salt_offset
        mask = keys[0].apply(DropoutMask(rate, salt, x.type.size // samples, x.dtype))
        return x * mask.reshape(x.shape)

    return rewrite(graph, [Rule(Dropout, drop)])


def stored_statistics(graph: Graph, weights: Collection[int]) -> list[int]:
    """Lists the means and variances of the batch normalisations whose scale or offset trains."""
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
    """Makes the layers that own `stored` normalise by the statistics of the one batch that the graph takes."""
    statistics: list[Statistic] = []

    def measure(rewriter: Rewriter, match: Match) -> Value | None:
        operation = match.operation
        op, (x, scale, offset, mean, variance) = operation.op, rewriter.values(operation.inputs)
        if not isinstance(op, BatchNorm) or mean.index not in stored:
            return None
        count = prod(x.shape[:-1])
        if count < 2 and not op.always_measures:
            raise DataError(
                f"{operation.origin} cannot measure a variance on one value per channel. Choose a batch size "
                "that leaves no batch of one sample, or keep the stored statistics"
            )
        measured = x.apply(Moments())
        batch_mean, spread = measured[0], measured[1]
        # PyTorch stores the unbiased variance, and ONNX's training mode the biased one.
        spread = spread if op.always_measures else spread * (count / (count - 1))
        statistics.append(Statistic(mean.index, batch_mean.index, op.momentum))
        statistics.append(Statistic(variance.index, spread.index, op.momentum))
        return x.apply(BatchNormalize(op.epsilon), scale, offset, measured)

    return rewrite(graph, [Rule(BatchNorm, measure)]), statistics
