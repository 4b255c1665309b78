"""Reverse-mode differentiation: asks each operation for its rule, and does what all rules share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from onert_train.compiler.passes.simplify import simplify
from onert_train.ir import Graph, Operation, Phase, Shape, Storage
from onert_train.ops.base import Differentiable
from onert_train.ops.composite import Composite, outlined
from onert_train.ops.control import If, While, WhileGradient
from onert_train.ops.elementwise import StopGradient
from onert_train.ops.movement import Concat, SliceGradient
from onert_train.ops.rewriting import Match, Rewriter, Rule, rewrite
from onert_train.ops.value import Tracer, Value


def active_operands(graph: Graph, sources: Iterable[int]) -> set[int]:
    """Returns the sources, and the floating-point operands that depend on them."""
    active = set(sources)
    for operation in graph.operations:
        if not active.isdisjoint(operation.inputs) and not isinstance(operation.op, StopGradient):
            active.update(out for out in operation.outputs if graph.operands[out].type.is_float)
    return active


def with_saved_values(graph: Graph, sources: Iterable[int]) -> Graph:
    """Has each composite that depends on a source also give what its gradient rule needs."""
    active = active_operands(graph, sources)

    def save(rewriter: Rewriter, match: Match) -> list[Value] | None:
        op, inputs, outputs, *_ = match.operation
        assert isinstance(op, Composite)
        if active.isdisjoint(inputs) or (saving := op.for_training()) is op:
            return None
        return list(rewriter.emit(saving, *rewriter.values(inputs))[-len(outputs) :])

    return rewrite(graph, [Rule(Composite, save)])


def without_gradient(graph: Graph, sources: Iterable[int]) -> Iterator[Operation]:
    """Yields the operations between a source and an output that have no gradient rule."""
    graph = outlined(graph)
    active = active_operands(graph, sources)
    needed = active.intersection(graph.outputs)
    for operation in reversed(graph.operations):
        if needed.isdisjoint(operation.outputs):
            continue
        needed.update(active.intersection(operation.inputs))
        is_static = not any(type.is_dynamic for type in graph.types((*operation.inputs, *operation.outputs)))
        if isinstance(operation.op, If | While) and is_static:
            for inner, positions in _differentiated_subgraphs(operation, active):
                yield from without_gradient(inner, [inner.inputs[at] for at in positions])
        elif not isinstance(operation.op, Differentiable):
            yield operation


def _differentiated_subgraphs(operation: Operation, active: Collection[int]) -> list[tuple[Graph, list[int]]]:
    """Lists the graphs of an If or While that a gradient passes through, with their active inputs' positions."""
    op = operation.op
    if isinstance(op, If):
        positions = [at for at, operand in enumerate(operation.inputs[1:]) if operand in active]
        return [(op.then, positions), (op.otherwise, positions)]
    assert isinstance(op, While)
    # A carried value that starts out inactive becomes active once the body mixes a weight into it.
    found = {at for at, operand in enumerate(operation.inputs) if operand in active}
    while True:
        inside = active_operands(op.body, [op.body.inputs[at] for at in found])
        more = {at for at, result in enumerate(op.body.outputs) if result in inside} - found
        if not more:
            return [(op.body, sorted(found))]
        found |= more


class Backward:
    """The derivative operands of a graph under construction. Only `active` operands get one."""

    def __init__(self, tracer: Tracer, active: set[int]) -> None:
        self.derivatives: dict[int, Value] = {}
        self._tracer = tracer
        self._active = active
        # Gradients of slices, not yet placed in their whole.
        self._pieces: dict[int, list[tuple[SliceGradient, Value]]] = {}

    def contribute(self, operand: int, gradient: Value) -> None:
        if operand not in self._active:
            return
        last = self._tracer.operations[-1] if self._tracer.operations else None
        shape = self._tracer.operands[operand].type.shape
        # An Add hands its gradient on as it is, also to an operand that it broadcast.
        if (
            last
            and isinstance(last.op, SliceGradient)
            and last.outputs == (gradient.index,)
            and gradient.shape == shape
        ):
            self._pieces.setdefault(operand, []).append((last.op, self._tracer.value(last.inputs[0])))
        else:
            self._add(operand, unbroadcast(gradient, shape))

    def complete(self, operand: int) -> Value | None:
        """Returns the derivative of an operand that will get no more contributions."""
        if pieces := self._pieces.pop(operand, None):
            self._add(operand, _assemble(pieces))
        return self.derivatives.get(operand)

    def _add(self, operand: int, gradient: Value) -> None:
        earlier = self.derivatives.get(operand)
        self.derivatives[operand] = gradient if earlier is None else gradient + earlier

    def through(self, operation: Operation) -> None:
        """Passes the derivatives of an operation's outputs, which must be complete, to its inputs."""
        tracer, op = self._tracer, operation.op
        tracer.origin = operation.origin
        dys = [self.complete(output) for output in operation.outputs]
        if all(dy is None for dy in dys):
            return
        if isinstance(op, If | While):
            gradients = self._through_subgraphs(operation, dys)
        else:
            assert isinstance(op, Differentiable), "`without_gradient` reports these first"
            gradients = op.gradient(*dys, *map(tracer.value, (*operation.outputs, *operation.inputs)))
        for operand, gradient in zip(operation.inputs, gradients, strict=True):
            if gradient is not None:
                self.contribute(operand, gradient)

    def _through_subgraphs(self, operation: Operation, dys: Sequence[Value | None]) -> Sequence[Value | None]:
        """Runs the subgraphs again, since the forward pass keeps nothing from inside them."""
        op, inputs = operation.op, list(map(self._tracer.value, operation.inputs))
        subgraphs = _differentiated_subgraphs(operation, self._active)
        wanted = subgraphs[0][1]
        if isinstance(op, While):
            seeded = [at for at in wanted if at < len(dys)]
            backward: If | WhileGradient = WhileGradient(op, pullback(op.body, seeded, wanted), tuple(wanted))
        else:
            seeded = [at for at, dy in enumerate(dys) if dy is not None]
            backward = If(*(pullback(branch, seeded, wanted) for branch, _ in subgraphs))
            wanted = [at + 1 for at in wanted]
        seeds = [_or_zeros(dys[at], self._tracer.value(operation.outputs[at])) for at in seeded]
        found = dict(zip(wanted, self._tracer.emit(backward, *inputs, *seeds), strict=True))
        return [found.get(at) for at in range(len(inputs))]


def pullback(graph: Graph, seeded: Sequence[int], wanted: Sequence[int]) -> Graph:
    """Builds the graph from the inputs and the derivatives of the `seeded` outputs to those of the `wanted` inputs."""
    graph = simplify(graph)
    tracer, sources = Tracer(graph), [graph.inputs[at] for at in wanted]
    tracer.phase = Phase.BACKWARD
    backward = Backward(tracer, active_operands(graph, sources))
    for output in (graph.outputs[at] for at in seeded):
        backward.contribute(output, tracer.declare(Storage.INPUT, graph.operands[output].type))
    for operation in reversed(graph.operations):
        backward.through(operation)
    return tracer.finish([_or_zeros(backward.complete(x), tracer.value(x)).index for x in sources]).pruned()


def _or_zeros(derivative: Value | None, like: Value) -> Value:
    return like.lift(np.zeros(like.shape)) if derivative is None else derivative


def _assemble(pieces: Sequence[tuple[SliceGradient, Value]]) -> Value:
    """Joins pieces that tile one axis. Padding each to the whole would cost a sequence its length squared."""
    whole = [range(size) for size in pieces[0][0].shape]
    for axis in range(len(whole)) if len(pieces) > 1 else ():
        ordered = sorted(pieces, key=lambda piece: piece[0].ranges[axis].start)
        along = [op.ranges[axis] for op, _ in ordered]
        is_full = all([*op.ranges[:axis], whole[axis], *op.ranges[axis + 1 :]] == whole for op, _ in pieces)
        ends = [0, *(taken.stop for taken in along)]
        if is_full and ends[-1] == len(whole[axis]) and along == list(map(range, ends, ends[1:])):
            first, *rest = (dy for _, dy in ordered)
            return first.apply(Concat(axis), *rest)
    padded = (dy.apply(op) for op, dy in pieces)
    return reduce(Value.__add__, padded)


def unbroadcast(gradient: Value, shape: Shape) -> Value:
    """Sums over the axes along which an operand of `shape` was broadcast."""
    if gradient.shape == shape:
        return gradient
    aligned = (1,) * (gradient.rank - len(shape)) + shape
    axes = [axis for axis, size in enumerate(aligned) if size != gradient.shape[axis]]
    return gradient.sum(axes, keepdims=True).reshape(shape)
