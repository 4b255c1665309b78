"""Follows each constant of a graph to the layers that apply it to an activation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import NamedTuple

from onert_train.ir import Graph, Operation, Storage
from onert_train.ops.base import Differentiable
from onert_train.ops.comparison import Select
from onert_train.ops.elementwise import Sqrt
from onert_train.ops.maths import Cos, Pow, Sin
from onert_train.ops.movement import Concat
from onert_train.ops.normalization import BatchNorm
from onert_train.ops.stored import Decode


class Route(IntEnum):
    """The most that happens to a constant on the way to its layer."""

    MOVED = 0  # Reshaped, sliced, gathered, cast or dequantized.
    COMBINED = 1  # As in 1 + w, a resize, or a masked kernel.
    FED = 2  # It is the input of a layer, as learned queries and initial states are.
    STATISTIC = 3  # Subtracted, divided by, or under a root.
    ANGLE = 4


class Use(NamedTuple):
    kind: str
    operation: Operation
    position: int
    route: Route

    @property
    def result(self) -> int:
        return self.operation.outputs[0]


def upstream(graph: Graph, is_end: Callable[[Operation], bool]) -> set[int]:
    """Collects the operands that the operations at the end are computed from."""
    reached = set[int]()
    for operation in reversed(graph.operations):
        if not reached.isdisjoint(operation.outputs) or is_end(operation):
            reached.update(operation.inputs)
    return reached


def find_uses(graph: Graph, activations: set[int]) -> Iterator[tuple[int, Use]]:
    # For each operand that depends on constants alone: those constants, and the plainest route from each.
    made_of = {
        index: {index: Route.MOVED}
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
        if isinstance(op, Decode):
            # The bytes are the weight, and any scales are part of how it is stored.
            data = graph.operands[operation.inputs[0]]
            if data.storage is Storage.CONSTANT and data.name:
                made_of[operation.outputs[0]] = {operation.inputs[0]: Route.MOVED}
            continue
        if activations.isdisjoint(operation.inputs):
            routes = made_of[operation.outputs[0]] = {}
            for position, operand in enumerate(operation.inputs):
                for constant, route in made_of.get(operand, {}).items():
                    route = max(route, _step(op, position))
                    routes[constant] = min(route, routes.get(constant, route))
            continue
        for position, operand in enumerate(operation.inputs):
            joins = isinstance(op, Concat) or (isinstance(op, Select) and position > 0)
            for constant, route in made_of.get(operand, {}).items():
                if position in op.weight_kinds:
                    yield constant, Use(op.weight_kinds[position], operation, position, route)
                elif joins and graph.operands[constant].type.size > 1:
                    yield constant, Use("joined", operation, position, route)


def _step(op: Differentiable, position: int) -> Route:
    if op.preserves_values and (position == 0 or isinstance(op, Concat)):
        return Route.MOVED
    if isinstance(op, Sin | Cos):
        return Route.ANGLE
    is_parameter = op.preserves_values or (isinstance(op, BatchNorm) and position > 2)
    if is_parameter or isinstance(op, Sqrt | Pow) or op.weight_kinds.get(position) == "statistic":
        return Route.STATISTIC
    return Route.FED if position == 0 and "kernel" in op.weight_kinds.values() else Route.COMBINED
