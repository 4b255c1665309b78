"""Reverse-mode differentiation: asks each operation for its rule, and does what all rules share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onert_train.ir import Graph, Operation, Shape
from onert_train.ops.base import Differentiable
from onert_train.ops.value import Tracer, Value


def active_operands(operations: Iterable[Operation], tracer: Tracer, weights: Iterable[int]) -> set[int]:
    """The weights, and the floating-point operands that depend on them."""
    active = set(weights)
    for operation in operations:
        if not active.isdisjoint(operation.inputs):
            active.update(out for out in operation.outputs if tracer.operands[out].type.is_float)
    return active


def without_gradient(graph: Graph, weights: Iterable[int]) -> Iterator[Operation]:
    """The operations between a weight and an output that have no gradient rule."""
    active = active_operands(graph.operations, Tracer(graph), weights)
    needed = active.intersection(graph.outputs)
    for operation in reversed(graph.operations):
        if not needed.isdisjoint(operation.outputs):
            needed.update(active.intersection(operation.inputs))
            if not isinstance(operation.op, Differentiable):
                yield operation


class Backward:
    """The derivative operands of a graph under construction. Only `active` operands get one."""

    def __init__(self, tracer: Tracer, active: set[int]) -> None:
        self.derivatives: dict[int, Value] = {}
        self._tracer = tracer
        self._active = active

    def contribute(self, operand: int, gradient: Value) -> None:
        if operand in self._active:
            gradient = unbroadcast(gradient, self._tracer.operands[operand].type.shape)
            earlier = self.derivatives.get(operand)
            self.derivatives[operand] = gradient if earlier is None else gradient + earlier

    def through(self, operation: Operation) -> None:
        """Passes the derivative of an operation's output, which must be complete, to its inputs."""
        tracer, op = self._tracer, operation.op
        if not any(output in self.derivatives for output in operation.outputs):
            return
        assert isinstance(op, Differentiable), "`without_gradient` reports these first"
        tracer.origin = operation.origin
        (output,) = operation.outputs
        gradients = op.gradient(self.derivatives[output], *map(tracer.value, (output, *operation.inputs)))
        for operand, gradient in zip(operation.inputs, gradients, strict=True):
            if gradient is not None:
                self.contribute(operand, gradient)


def unbroadcast(gradient: Value, shape: Shape) -> Value:
    """Sums over the axes along which an operand of `shape` was broadcast."""
    if gradient.shape == shape:
        return gradient
    aligned = (1,) * (gradient.rank - len(shape)) + shape
    axes = [axis for axis, size in enumerate(aligned) if size != gradient.shape[axis]]
    return gradient.sum(axes, keepdims=True).reshape(shape)
