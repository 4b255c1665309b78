"""Operations that carry their decomposition: a backend with a fused kernel takes the whole, any other the parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, TypeAlias
from weakref import WeakKeyDictionary

from onert_train.ir import BatchAxes, Graph, Op, Operation, Storage, TensorType
from onert_train.ops.base import Differentiable
from onert_train.ops.batching import batch_axes
from onert_train.ops.control import If, While
from onert_train.ops.rewriting import Match, Replacement, Rewriter, Rule, rewrite
from onert_train.ops.value import Tracer, Value

# Tells whether a composite operation of a graph stays whole.
Keeps: TypeAlias = Callable[[Graph, Operation], bool]

# By the positions of the composites that stay. Analyses and compilations of one graph share the result.
_decomposed: WeakKeyDictionary[Graph, dict[tuple[frozenset[int], bool], Graph]] = WeakKeyDictionary()


class Composite(Differentiable):
    """An operation that `decompose` defines. Its shape, batching and cost rules follow from that by default.

    Subclasses are frozen dataclasses. Batches lie along axis 0, and no attribute depends on their size. To run
    one whole, give a backend a kernel for it and, for training, give it a `gradient` rule.
    """

    # The rule covers the first so many inputs, or all. Where a later one trains, the parts run.
    differentiated: ClassVar[int | None] = None

    def decompose(self, *inputs: Any, **unused: Any) -> Value | Sequence[Value]:
        """Emits the outputs as simpler operations, given one `Value` per input. Raises `ShapeError`."""
        raise NotImplementedError

    def outline(self, *inputs: Any, **unused: Any) -> Value | Sequence[Value]:
        """Emits the parts for analysis only. It may leave out repeats, and so compute other values."""
        return self.decompose(*inputs)

    def for_training(self) -> Differentiable:
        """Returns what runs where a gradient passes. It may give what its rule needs before the same outputs."""
        return self

    @property
    def has_gradient(self) -> bool:
        return type(self.for_training()).gradient is not Differentiable.gradient

    def infer(self, *inputs: Any, **unused: Any) -> TensorType | tuple[TensorType, ...]:
        graph = parts(self, inputs)
        return graph.types(graph.outputs)

    def rebatch(self, copies: int, axes: BatchAxes, inputs: tuple[TensorType, ...]) -> tuple[Op, int] | None:
        graph = self.sample(inputs)
        given = {x: 0 for x, axis in zip(graph.inputs, axes, strict=True) if axis is not None}
        followed = None if any(axes) else batch_axes(graph, copies, given)
        return (self, 0) if followed and all(followed[1].get(y) == 0 for y in graph.outputs) else None

    def sample(self, inputs: tuple[TensorType, ...]) -> Graph:
        """Returns the parts, or a shorter form of them that has the same kinds of operation and batch axis."""
        return parts(self, inputs)

    def multiply_adds(self, inputs: tuple[TensorType, ...], output: TensorType) -> int:
        graph = parts(self, inputs)
        return sum(map(graph.work, graph.operations))

    def part_count(self, inputs: tuple[TensorType, ...]) -> int:
        """Counts the operations of the decomposition, for the limit on a model's size."""
        return len(parts(self, inputs).operations)

    def inner_operands(self, inputs: tuple[TensorType, ...]) -> int:
        """Counts the operands that the decomposition adds to a graph."""
        graph = parts(self, inputs)
        return len(graph.operands) - len(graph.inputs) - len(graph.outputs)


_HOLDERS = (Composite, If, While)


@lru_cache(16)
def parts(op: Composite, inputs: tuple[TensorType, ...]) -> Graph:
    """Traces a composite's decomposition as a graph of its own."""
    tracer = Tracer()
    outputs = emit_parts(op, [tracer.declare(Storage.INPUT, type) for type in inputs])
    return tracer.finish(y.index for y in outputs)


def emit_parts(op: Composite, inputs: Sequence[Value], outlines: bool = False) -> list[Value]:
    outputs = op.outline(*inputs) if outlines else op.decompose(*inputs)
    return [outputs] if isinstance(outputs, Value) else list(outputs)


def outlined(graph: Graph) -> Graph:
    """Replaces each composite by its outline. The result is for analysis, and must not run."""
    return decompose(graph, outlines=True)


def decompose(graph: Graph, keeps: Keeps | None = None, outlines: bool = False) -> Graph:
    """Replaces by its parts each composite that is not kept whole, in subgraphs too. Operands keep their indices."""
    holders = [at for at, each in enumerate(graph.operations) if isinstance(each.op, _HOLDERS)]
    composites = (at for at in holders if isinstance(graph.operations[at].op, Composite))
    kept = frozenset(at for at in composites if keeps and keeps(graph, graph.operations[at]))
    if len(kept) == len(holders):
        return graph

    def expand(rewriter: Rewriter, match: Match) -> Replacement:
        op = match.operation.op
        assert isinstance(op, Composite)
        return None if match.at in kept else emit_parts(op, rewriter.values(match.operation.inputs), outlines)

    def descend(rewriter: Rewriter, match: Match) -> Replacement:
        match op := match.operation.op:
            case If(first, second) | While(first, second):
                inner = decompose(first, None, outlines), decompose(second, None, outlines)
                if inner != (first, second):
                    return match.operation._replace(op=type(op)(*inner))
        return None

    if (key := (kept, outlines)) not in (known := _decomposed.setdefault(graph, {})):
        if (expanded := rewrite(graph, [Rule(Composite, expand), Rule((If, While), descend)])) is graph:
            return graph
        known[key] = expanded
    return decompose(known[key], keeps, outlines)  # Parts may be composites themselves.
