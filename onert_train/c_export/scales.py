"""Prepares what templates/scales.h needs to move a quantized model's scales, as `Calibration` does in Python."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

import numpy as np

from onert_train.c_export.linking import Constants, Linked
from onert_train.compiler.passes.quantization import measuring_ranges, weight_ranges
from onert_train.compiler.pipeline import compile
from onert_train.compiler.target import Target
from onert_train.formats.state.c_state import StateLayout
from onert_train.ir import Graph, Shape
from onert_train.ir.errors import UnsupportedError
from onert_train.ir.quantization import Quantization
from onert_train.ops.movement import Concat
from onert_train.ops.reduction import Max
from onert_train.ops.value import Tracer, Value
from onert_train.training.calibration import is_activation, is_round
from onert_train.training.spec import TrainingSpec

Fields = Mapping[str, object]  # Of a C struct.


class Scales(NamedTuple):
    weights: Sequence[Fields]  # Each a `struct scaled_weight`.
    ranges: Sequence[Fields]  # Each a `struct moving_range`, in the order of the measuring program's output.
    measuring: Linked | None
    original: int  # Where among the constants the file's own weights lie, laid out as a state.


def link_scales(
    spec: TrainingSpec, target: Target, variables: Mapping[str, int], constants: Constants
) -> Scales:
    for name in weight_ranges(spec.graph, spec.ranges).values():
        raise UnsupportedError(
            f"the weight {name!r} is stored as floats and quantized as the model runs, and a library cannot move "
            "that scale. Leave it out of `trainable`, or convert the model with its weights stored as integers"
        )

    def scheme(own: Quantization, key: str) -> Fields:
        (scale, zero_point), (first, last) = map(variables.__getitem__, own.named(key)), own.levels
        return {
            "scale": scale,
            "zero": zero_point,
            "first": first,
            "last": last,
            "keeps_zero": own.keeps_zero_point,
        }

    weights = [
        {
            "scheme": scheme(own, name),
            "values": variables[name],
            **channel_layout(own, spec.initial_weights[name].shape),
            "own_scale": constants.add(own.scale),
            "own_zero": constants.add(own.zero_point),
        }
        for name, own in spec.rounded_weights.items()
        if not own.is_fixed and spec.initial_weights[name].size
    ]
    graph, keys = _measuring(spec) if spec.ranges else (None, [])
    if graph is None:
        return Scales(weights, [], None, 0)
    ranges = [
        {
            "scheme": scheme(own := spec.ranges[key], key),
            "own": {"scale": own.scale.item(), "zero": own.zero_point.item()},
            "is_activation": is_activation(own),
            "is_round": is_round(own),
        }
        for key in keys
    ]
    artifact = compile(graph, None, target)
    ends = [*artifact.lowered.graph.inputs, *artifact.lowered.graph.outputs]
    original = StateLayout(spec.initial_weights | spec.initial_statistics | spec.initial_scales, {}, "", "")
    start = constants.add(np.frombuffer(original.encode(0, 0), np.uint8))
    return Scales(weights, ranges, Linked(artifact, ends, {}, variables, constants), start)


def channel_layout(own: Quantization | None, shape: Shape) -> dict[str, int]:
    """Describes a tensor whose element `i` has the scale of channel `i / inner % channels`."""
    channels = own.scale.size if own else 1
    inner = prod(shape[int(np.argmax(own.scale.shape)) + 1 :] if own and channels > 1 else shape)
    return {"count": prod(shape), "channels": channels, "inner": inner}


def _measuring(spec: TrainingSpec) -> tuple[Graph | None, list[str]]:
    """Returns a graph with one output: for each key listed, how far its activations reach below zero and above."""
    graph, keys = measuring_ranges(spec.graph, spec.ranges, spec.model_batch_size)
    if not keys:
        return None, []
    tracer, found = Tracer(graph), defaultdict[tuple[str, int], list[Value]](list)
    for key, above, below in zip(keys, graph.outputs[::2], graph.outputs[1::2], strict=True):
        for side, x in enumerate((below, above)):
            found[key, side].append(tracer.value(x).reshape((1, -1)).reduce(Max, 1, keepdims=True))
    first, *others = (reduce(Value.maximum, each) for each in found.values())
    return tracer.finish([first.apply(Concat(1), *others).index]).pruned(), list(dict.fromkeys(keys))
