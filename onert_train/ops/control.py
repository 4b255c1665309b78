"""Operations whose work, or whose shapes, are decided while the model runs. `builtin` runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onert_train.ir import INT64, Array, Graph, Op, TensorType
from onert_train.ir.errors import ShapeError
from onert_train.ir.types import UNKNOWN
from onert_train.ops.comparison import require_bool


def require_condition(x: TensorType) -> None:
    require_bool(x, "condition")
    if not x.is_dynamic and x.size != 1:
        raise ShapeError(f"the condition must have one element, but is {x}")


def either(a: TensorType, b: TensorType) -> TensorType:
    """Returns the type of a tensor that may be of either type."""
    if a.dtype != b.dtype:
        raise ShapeError(f"one tensor cannot be {a} on one path and {b} on another")
    return a if a == b else a.made_dynamic()


def _require_takes(graph: Graph, arguments: Sequence[TensorType]) -> None:
    parameters = graph.types(graph.inputs)
    if len(parameters) != len(arguments):
        raise ShapeError(f"its subgraph takes {len(parameters)} input(s), but is given {len(arguments)}")
    for parameter, argument in zip(parameters, arguments, strict=True):
        if either(parameter, argument) != parameter:
            raise ShapeError(f"its subgraph takes {parameter}, but is given {argument}")


@dataclass(frozen=True)
class If(Op):
    """(condition, *arguments): the outputs of one of two graphs, which both take all the arguments."""

    then: Graph = field(repr=False)
    otherwise: Graph = field(repr=False)
    allows_dynamic = True

    def infer(self, condition: TensorType, *arguments: TensorType) -> tuple[TensorType, ...]:
        require_condition(condition)
        _require_takes(self.then, arguments)
        _require_takes(self.otherwise, arguments)
        first, second = (graph.types(graph.outputs) for graph in (self.then, self.otherwise))
        if len(first) != len(second):
            raise ShapeError(f"one branch gives {len(first)} output(s), and the other {len(second)}")
        return tuple(map(either, first, second))


@dataclass(frozen=True)
class While(Op):
    """(*carried, *invariant): replaces the carried values by the body's outputs while the condition holds.

    Both graphs take all the inputs. The outputs are the last carried values.
    """

    condition: Graph = field(repr=False)
    body: Graph = field(repr=False)
    allows_dynamic = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        if len(self.condition.outputs) != 1:
            raise ShapeError(f"the condition must give one output, not {len(self.condition.outputs)}")
        require_condition(*self.condition.types(self.condition.outputs))
        results = self.body.types(self.body.outputs)
        for graph in (self.condition, self.body):
            _require_takes(graph, inputs)
            _require_takes(graph, (*results, *inputs[len(results) :]))
        return self.body.types(self.body.inputs[: len(results)])


@dataclass(frozen=True)
class WhileGradient(Op):
    """(*the loop's inputs, *the derivatives of its `wanted` results): the derivatives of its `wanted` inputs.

    Runs the loop again, keeping the carried values of each trip, and then `backward` once for each in reverse.
    """

    loop: While = field(repr=False)
    backward: Graph = field(repr=False)  # The body's pullback, on the same inputs as this operation.
    wanted: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        _require_takes(self.backward, inputs)
        return tuple([inputs[at] for at in self.wanted])


class NonZero(Op):
    """The indices of the elements that are not zero, a row for each."""

    allows_dynamic = True

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(INT64, (UNKNOWN, UNKNOWN if x.is_dynamic else x.rank))


class Specialized(NamedTuple):
    graph: Graph  # Takes all of the operation's inputs, at the shapes that it was traced for.
    read: frozenset[int]  # The inputs whose content, too, it was traced for.


@dataclass(frozen=True)
class Deferred(Op):
    """An operator of a file that can be traced only once its inputs have arrived."""

    specialize: Callable[[Sequence[Array]], Specialized] = field(repr=False)
    outputs: tuple[TensorType, ...]
    kind: str = ""  # The operator's, where an importer has a use for it.
    allows_dynamic = True

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.outputs
