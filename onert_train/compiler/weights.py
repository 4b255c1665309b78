"""Finds the constants of a graph that are weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onert_train.ir import Graph, Operation, Origin, Shape, Storage
from onert_train.ops.base import Differentiable
from onert_train.ops.subgraphs import flattened

# A constant of these kinds is a weight only by its use: any number might be added or multiplied.
_AFFINE = ("offset", "scale")


@dataclass(frozen=True)
class Weight:
    name: str
    kind: str  # "kernel", "bias", "scale" or "offset".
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
        if use.kind == "kernel":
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
        layers = {frozenset(kernels_at.get(use.operation.origin, ())) for use in uses[constant]}
        if "bias" in kinds and len(layers) > 1 and operand.data is not None and not operand.data.any():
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


def _weight_uses(graph: Graph, activations: set[int]) -> Iterator[tuple[int, _Use]]:
    # For each operand that depends on constants alone: those constants, and whether it only rearranges them.
    made_of = {
        index: {index: True}
        for index, operand in enumerate(graph.operands)
        if operand.storage is Storage.CONSTANT
        and operand.name
        and operand.type.is_float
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
            if op.rearranges or is_affine:
                raw.update(operation.outputs)
    return raw
