"""Puts trained values into a graph, as an export puts them into a file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onert_train.ir import Array, Graph
from onert_train.ir.quantization import Quantization, without_parameters
from onert_train.ops.quantization import FLOAT16, FLOAT16_MAX, Dequantize, FakeQuantize
from onert_train.ops.rewriting import (
    Match,
    Replacement,
    Rewriter,
    Rule,
    rewrite,
)


def with_values(graph: Graph, values: Mapping[str, Array]) -> Graph:
    """Stores real weights and activations' parameters, given by name, each in the scheme that it has."""
    if not values:
        return graph
    operands = list(graph.operands)
    changed: dict[int, Quantization] = {}
    for at, x in enumerate(graph.operands):
        if x.data is not None and x.name in values:
            real, own = values[x.name], x.quantization
            if own:
                changed[at] = own = own.covering(real)
            elif x.type.dtype == FLOAT16:
                real = np.clip(real, -FLOAT16_MAX, FLOAT16_MAX)
            data = own.stored(real) if own else np.asarray(real, x.type.dtype)
            operands[at] = x._replace(data=data, quantization=own)
    for at, own in _ranges(graph).items():
        if (new := own.updated(values)) is not own:
            changed[at], operands[at] = new, graph.operands[at]._replace(quantization=new)

    def requantize(rewriter: Rewriter, match: Match) -> Replacement:
        op, inputs, outputs, *_ = match.operation
        if not (own := changed.get(inputs[0] if isinstance(op, Dequantize) else outputs[0])):
            return None
        parameters = (rewriter.constant(each).index for each in (own.scale, own.zero_point))
        return match.operation._replace(inputs=(inputs[0], *parameters))

    return rewrite(replace(graph, operands=tuple(operands)), [Rule((Dequantize, FakeQuantize), requantize)])


def combined(graph: Graph, values: Mapping[str, Array], later: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the values that do to `graph` what `later` does to `with_values(graph, values)`."""
    both = without_parameters({**values, **later})
    # A range goes by its numbers, so one that has moved has another name in `later`.
    for own in _ranges(graph).values():
        if not (new := own.updated(values).updated(later)).has_parameters_of(own):
            both |= new.named(own.key)
    return both


def _ranges(graph: Graph) -> dict[int, Quantization]:
    rounded = (each.outputs[0] for each in graph.operations if isinstance(each.op, FakeQuantize))
    return {at: own for at in rounded if (own := graph.operands[at].quantization) and not own.scale.ndim}
