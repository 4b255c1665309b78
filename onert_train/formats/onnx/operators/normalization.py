"""Normalisations and dropout."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from onert_train.formats.importing.tracing import scalar, tracer_of
from onert_train.formats.onnx.operators.images import channels_first, channels_last
from onert_train.formats.onnx.operators.node import Node
from onert_train.formats.onnx.operators.registry import operator
from onert_train.ir import BOOL, FLOAT32
from onert_train.ir.errors import ShapeError, UnsupportedError
from onert_train.ops.comparison import Equal
from onert_train.ops.composites import statistics
from onert_train.ops.composites.activations import select
from onert_train.ops.composites.statistics import moments, standardize, widened
from onert_train.ops.movement import Reshape
from onert_train.ops.normalization import BatchNorm, Dropout
from onert_train.ops.value import Value


def _epsilon(node: Node) -> float:
    return node.float("epsilon", 1e-5)


@operator("BatchNormalization")
def batch_normalization(
    node: Node, x: Value, scale: Value, offset: Value, mean: Value, variance: Value
) -> list[Value]:
    is_training = node.int("training_mode", 0)
    if any(node.outputs[1:]) and not is_training:
        raise UnsupportedError(
            "it has the training outputs of opsets before 14; export the model in eval mode"
        )
    is_spatial = x.rank > 1 and node.int("spatial", 1) != 0
    rows = widened(channels_last(x) if is_spatial else x.reshape((*x.shape[:1], prod(x.shape[1:]))))
    scale, offset, *stored = (each.reshape(-1).astype(rows.dtype) for each in (scale, offset, mean, variance))
    momentum, updated = node.float("momentum", 0.9), []
    y = rows.apply(BatchNorm(_epsilon(node), momentum, bool(is_training)), scale, offset, *stored)
    if any(node.outputs[1:]):
        for old, new in zip(stored, moments(rows, range(rows.rank - 1))[1:], strict=True):
            updated.append((old * momentum + new.reshape(-1) * (1 - momentum)).astype(mean.dtype))
    return [(channels_first(y) if is_spatial else y.reshape(x.shape)).astype(x.dtype), *updated]


@operator("InstanceNormalization")
def instance_normalization(node: Node, x: Value, scale: Value, offset: Value) -> Value:
    if x.rank == 3 and _is_reshaped(x) and _holds_only(scale, 1) and _holds_only(offset, 0):
        # How PyTorch writes group normalisation. These ones and zeros are not weights; the real ones follow.
        return statistics.normalize(widened(x), [2], _epsilon(node)).astype(x.dtype)
    y = standardize(widened(channels_last(x)), range(1, x.rank - 1), _epsilon(node))
    return channels_first(y.astype(x.dtype) * scale + offset)


def _is_reshaped(x: Value) -> bool:
    producers = (each.op for each in reversed(x.tracer.operations) if x.index in each.outputs)
    return isinstance(next(producers, None), Reshape)


def _holds_only(value: Value, number: float) -> bool:
    data = tracer_of(value).known(value)
    return data is not None and bool((data == number).all())


@operator("GroupNormalization")
def group_normalization(node: Node, x: Value, scale: Value, offset: Value) -> Value:
    image, groups = channels_last(x), node.int("num_groups")
    if groups < 1 or x.shape[1] % groups:
        raise ShapeError(f"the channels of {x.type} do not divide into {groups} groups")
    grouped = image.reshape((x.shape[0], prod(x.shape[2:]), groups, x.shape[1] // groups))
    y = standardize(widened(grouped), (1, 3), _epsilon(node)).astype(x.dtype)
    # Opset 18 has a scale and an offset for each group, and opset 21 for each channel.
    return channels_first(
        (y * scale.reshape((groups, -1)) + offset.reshape((groups, -1))).reshape(image.shape)
    )


def _trailing_axes(node: Node, x: Value) -> Sequence[int]:
    return range(x.axis(node.int("axis", -1)), x.rank)


@operator("LayerNormalization")
def layer_normalization(node: Node, x: Value, scale: Value, offset: Value | None = None) -> list[Value]:
    axes, wide = _trailing_axes(node, x), widened(x)
    y = statistics.normalize(wide, axes, _epsilon(node)).astype(x.dtype) * scale
    results = [y if offset is None else y + offset]
    if any(node.outputs[1:]):
        _, mean, variance = moments(wide.astype(node.dtype("stash_type", FLOAT32)), axes)
        results += [mean, 1 / (variance + _epsilon(node)).sqrt()]
    return results


@operator("RMSNormalization")
def rms_normalization(node: Node, x: Value, scale: Value) -> Value:
    y = statistics.normalize(widened(x), _trailing_axes(node, x), _epsilon(node), centers=False)
    return y.astype(scale.dtype) * scale


@operator("MeanVarianceNormalization")
def mean_variance_normalization(node: Node, x: Value) -> Value:
    centered, _, variance = moments(widened(x), node.ints("axes", (0, 2, 3)) or range(x.rank))
    return (centered / (statistics.root(variance, 2) + node.float("epsilon", 1e-9))).astype(x.dtype)


@operator("LpNormalization")
def lp_normalization(node: Node, x: Value) -> Value:
    if (order := node.int("p", 2)) not in (1, 2):
        raise ShapeError(f"its p must be 1 or 2, not {order}")
    norm = statistics.norm(widened(x), [node.int("axis", -1)], order)
    return (widened(x) / select(norm.apply(Equal(), 0), norm.lift(1), norm)).astype(x.dtype)


@operator("LRN")
def local_response(node: Node, x: Value) -> Value:
    if (size := node.int("size")) < 1:
        raise ShapeError(f"its size must be positive, not {size}")
    bias, alpha, beta = node.float("bias", 1.0), node.float("alpha", 1e-4), node.float("beta", 0.75)
    y = statistics.local_response(
        widened(channels_last(x)), (size - 1) // 2, size // 2, bias, alpha / size, beta
    )
    return channels_first(y.astype(x.dtype))


@operator("Dropout")
def dropout(
    node: Node, x: Value, ratio: Value | None = None, is_training: Value | None = None
) -> list[Value]:
    """Drops in training steps and never in inference, whichever mode the file was exported in."""
    rate = node.float("ratio", 0.5) if ratio is None else scalar(ratio, "ratio")
    kept = x.tracer.constant(np.ones((), BOOL if node.opset >= 10 else x.dtype)).broadcast_to(x.shape)
    always_drops = is_training is not None and _holds_only(is_training, 1)
    offset = tracer_of(x).inner_operands() - tracer_of(x).unsalted
    return [x.apply(Dropout(rate, always_drops, offset)) if rate else x, kept]
