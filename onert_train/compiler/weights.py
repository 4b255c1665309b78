"""Finds the constants of a graph that are weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onert_train.ir import Array, Graph, Operation, Origin, Shape, Storage
from onert_train.ops.base import Differentiable
from onert_train.ops.subgraphs import flattened

# A constant of these kinds is a weight only by its use: any number might be added or multiplied.
_AFFINE = ("offset", "scale", "statistic")
_LAYERS = ("kernel", "embedding")
_MASKED = -1e4  # Added to a logit, this or less takes it out of a softmax.


@dataclass(frozen=True)
class Weight:
    name: str
    kind: str  # "kernel", "embedding", "bias", "scale", "offset", "slope" or "statistic".
    shape: Shape
    layers: tuple[Origin, ...]
    frozen_because: str | None  # Why it trains only when asked for by its exact name.
    operand: int = field(repr=False)


class _Use(NamedTuple):
    kind: str
    operation: Operation
    is_direct: bool  # Nothing but rearrangements lie between the constant and its layer.


def find_weights(graph: Graph) -> list[Weight]:
    """Every named constant that a layer applies to an activation, in the order of first use."""
    graph = flattened(graph)
    activations = graph.downstream(graph.inputs)
    uses: dict[int, list[_Use]] = defaultdict(list)
    kernels_at: dict[Origin, set[int]] = defaultdict(set)
    for constant, use in _weight_uses(graph, activations):
        uses[constant].append(use)
        if use.kind in _LAYERS:
            kernels_at[use.operation.origin].add(constant)
    normalised = _normalised_inputs(graph, activations) if kernels_at else set()

    def frozen_because(constant: int) -> str | None:
        operand, kinds = graph.operands[constant], {use.kind for use in uses[constant]}
        if not any(use.is_direct for use in uses[constant]):
            return "arithmetic lies between it and its layer, as with a mask or running statistics"
        if kinds <= set(_AFFINE) and operand.type.size == 1:
            return "a scalar"
        if all(use.operation.outputs[0] in normalised for use in uses[constant]):
            return "input normalisation"
        if kinds == {"statistic"}:
            return "subtracted or divided by, as running statistics are"
        values = None if "kernel" in kinds else operand.real
        if values is not None and "bias" not in kinds and (table := _fixed_table(values)):
            return table
        layers = {frozenset(kernels_at.get(use.operation.origin, ())) for use in uses[constant]}
        if "bias" in kinds and len(layers) > 1 and values is not None and not values.any():
            return "zeros that the converter shared among layers without a bias"
        return None

    return [
        Weight(
            name=graph.operands[constant].name,
            kind=max(its_uses, key=lambda use: use.is_direct).kind,
            shape=graph.operands[constant].type.shape,
            layers=tuple(dict.fromkeys(use.operation.origin for use in its_uses)),
            frozen_because=frozen_because(constant),
            operand=constant,
        )
        for constant, its_uses in uses.items()
    ]


def _is_mask(values: Array, kept: int) -> bool:
    """Ones and zeros to multiply by, or zeros and huge negative numbers to add."""
    return bool(((values == kept) | (values == 0 if kept else values <= _MASKED)).all())


def _fixed_table(data: Array) -> str | None:
    """Recognises what was computed and not learnt. The first elements rule out most weights without reading more."""
    flat = data.ravel()
    for kept in (0, 1):
        if _is_mask(flat[:64], kept) and _is_mask(flat, kept) and 0 < (flat == kept).sum() < flat.size:
            return "a mask"
    rows = data.squeeze()
    if rows.ndim == 2 and np.isin(rows[0], (0, 1)).all() and len(rows) > 2:
        # A sampled sine or cosine f of step w has f(t - 1) + f(t + 1) = 2 cos(w) f(t) for all t.
        middle, sides = rows[1:-1], rows[:-2] + rows[2:]
        twice_cosine = (sides * middle).sum(0) / np.maximum((middle * middle).sum(0), 1e-30)
        if (
            0 < np.abs(middle).max() <= 1
            and np.ptp(rows, 0).any()
            and np.allclose(sides, twice_cosine * middle, atol=1e-2)
        ):
            return "a table of sines and cosines of positions"
    return None


def _weight_uses(graph: Graph, activations: set[int]) -> Iterator[tuple[int, _Use]]:
    # For each operand that depends on constants alone: those constants, and whether it only rearranges them.
    made_of = {
        index: {index: True}
        for index, operand in enumerate(graph.operands)
        if operand.storage is Storage.CONSTANT
        and operand.name
        and (operand.type.is_float or operand.quantization)
        and operand.type.size
    }
    for operation in graph.operations:
        op = operation.op
        if not isinstance(op, Differentiable):
            continue
        if activations.isdisjoint(operation.inputs):
            made_of[operation.outputs[0]] = {
                constant: is_direct and op.rearranges
                for operand in operation.inputs
                for constant, is_direct in made_of.get(operand, {}).items()
            }
            continue
        for position, operand in enumerate(operation.inputs):
            if position in op.weight_kinds:
                for constant, is_direct in made_of.get(operand, {}).items():
                    yield constant, _Use(op.weight_kinds[position], operation, is_direct)


def _normalised_inputs(graph: Graph, activations: set[int]) -> set[int]:
    """The inputs, and what constant scales, offsets and rearrangements alone make of them."""
    raw = set(graph.inputs)
    for operation in graph.operations:
        op, varying = operation.op, [operand for operand in operation.inputs if operand in activations]
        if isinstance(op, Differentiable) and varying and raw.issuperset(varying):
            is_affine = len(varying) == 1 and any(kind in _AFFINE for kind in op.weight_kinds.values())
            is_lookup = op.weight_kinds.get(0) == "embedding" and operation.inputs[0] not in activations
            if (op.rearranges and not is_lookup) or is_affine:
                raw.update(operation.outputs)
    return raw
