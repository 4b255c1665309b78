"""Rewrites a graph by a list of rules, and walks through the operations that preserve values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from onert_train.ir import Graph, Op, Operation, Shape
from onert_train.ops.base import Differentiable
from onert_train.ops.elementwise import Add, Elementwise, Mul
from onert_train.ops.indexing import Gather
from onert_train.ops.movement import Reshape
from onert_train.ops.value import Tracer, Value

Kinds: TypeAlias = type[Op] | tuple[type[Op], ...]
OperationTest: TypeAlias = Callable[[Operation], bool]


class Pattern:
    """An operation of some kinds and, optionally, its inputs. Those of an Add or a Mul match in either order.

    An input is a pattern for the operation that computes it for no other reader, or a name for the operand.
    A name that stands twice must be one operand. `name` names the operation's result.
    """

    def __init__(self, kinds: Kinds, *inputs: Pattern | str, name: str = "") -> None:
        self.kinds, self.inputs, self.name = kinds, inputs, name


class Match(NamedTuple):
    """Where a pattern was found."""

    at: int  # The position of the pattern's last operation,
    operation: Operation  # and that operation.
    members: tuple[int, ...]  # The positions of the others, which the rule's result replaces too.
    operands: dict[str, int]  # By the pattern's names.


# What takes a match's place, after whatever the rule emitted: the values of its outputs, or an operation that
# defines them. None leaves the match as it is, and an empty list just removes it.
Replacement: TypeAlias = Operation | Value | list[Value] | None


class Rule(NamedTuple):
    pattern: Pattern | Kinds
    apply: Callable[[Rewriter, Match], Replacement]


class Rewriter(Tracer):
    """The tracer that rules emit into. `graph` stays as it was, so that rules can look around in it."""

    def __init__(self, graph: Graph, scope: OperationTest | None, external: Collection[int]) -> None:
        super().__init__()
        self.graph, self.operands, self.inputs = graph, list(graph.operands), list(graph.inputs)
        self.external = {*graph.outputs, *external}  # Operands that must stay defined.
        self._scope = scope
        self._replaced: dict[int, Sequence[Operation]] = {}
        self._absorbed: Sequence[int] = ()
        self._aliases: dict[int, int] = {}

    def values(self, operands: Iterable[int]) -> list[Value]:
        return [Value(self, x) for x in operands]

    def shape(self, operand: int) -> Shape:
        return self.operands[operand].type.shape

    def can_join(self, at: int, other: Operation) -> bool:
        """Tells whether the operation at a position is still free to be fused with another."""
        operation = self.graph.operations[at]
        is_free = at not in self._replaced and (self._scope is None or self._scope(operation))
        return is_free and operation.stage == other.stage

    def sole_user(self, operation: Operation) -> int | None:
        """Returns the position of the only reader of an operation's result, if the two can be fused."""
        users = self.graph.users[result := operation.outputs[0]]
        is_sole = len(users) == 1 and result not in self.external
        return users[0] if is_sole and self.can_join(users[0], operation) else None

    def can_read(self, operands: Iterable[int], at: int, fused: Collection[int] = ()) -> bool:
        """Tells whether reads can move to a later position: whether no other operation overwrites them before."""
        for x in operands:
            if (
                position := self._overwritten_at.get(self.graph.viewed(x), at)
            ) < at and position not in fused:
                return False
        return True

    def absorb(self, positions: Sequence[int]) -> None:
        """Adds operations to the current match. The replacement stands where the last of them all stood."""
        self._absorbed = positions

    def put(self, at: int, *operations: Operation) -> None:
        """Puts operations, or nothing, in the place of one outside the match. The rule must then give a result."""
        self._replaced[at] = operations

    @cached_property
    def _overwritten_at(self) -> dict[int, int]:
        overwriting = [(at, each) for at, each in enumerate(self.graph.operations) if each.op.overwrites]
        return {
            self.graph.viewed(x): at
            for at, each in reversed(overwriting)
            for x in each.inputs[: each.op.overwrites]
        }

    def run(self, rules: Sequence[Rule], backwards: bool) -> Graph:
        operations, by_kind = self.graph.operations, dict[type[Op], list[tuple[Pattern, Rule]]]()
        patterns = [x if isinstance(x, Pattern) else Pattern(x) for x, _ in rules]
        for at in range(len(operations))[:: -1 if backwards else 1]:
            operation = operations[at]
            if (candidates := by_kind.get(kind := type(operation.op))) is None:
                pairs = zip(patterns, rules, strict=True)
                candidates = by_kind[kind] = [pair for pair in pairs if issubclass(kind, pair[0].kinds)]
            if candidates and self.can_join(at, operation):
                self.origin, self.phase = operation.origin, operation.phase
                self._apply_first(candidates, at)
        return self._rebuilt() if self._replaced else self.graph

    def _apply_first(self, candidates: Iterable[tuple[Pattern, Rule]], at: int) -> None:
        operation = self.graph.operations[at]
        for pattern, rule in candidates:
            for members, operands in self._matches(pattern, operation, (), {}):
                self.operations, self._absorbed, first_new = [], (), len(self.operands)
                result = rule.apply(self, Match(at, operation, members, operands))
                if result is None:
                    continue
                *gone, last = sorted([at, *members, *self._absorbed])
                if isinstance(result, Operation):
                    self.operations.append(result)
                elif result != []:
                    results = [result] if isinstance(result, Value) else result
                    self._define(self.graph.operations[last], results, first_new)
                if gone and not self.can_read(
                    (x for each in self.operations for x in each.inputs), last, gone
                ):
                    continue
                if backend := operation.backend:
                    self.operations = [
                        each if each.backend else each._replace(backend=backend, stage=operation.stage)
                        for each in self.operations
                    ]
                self._replaced.update(dict.fromkeys(gone, ()))
                self._replaced[last] = self.operations
                return

    def _matches(
        self, pattern: Pattern, operation: Operation, members: tuple[int, ...], operands: dict[str, int]
    ) -> Iterable[tuple[tuple[int, ...], dict[str, int]]]:
        if pattern.name:
            operands = {**operands, pattern.name: operation.outputs[0]}
        if not pattern.inputs:
            return [(members, operands)]
        inputs, found = operation.inputs, list[tuple[tuple[int, ...], dict[str, int]]]()
        for order in (inputs, inputs[::-1]) if type(operation.op) in (Add, Mul) else (inputs,):
            partial = [(members, operands)]
            for wanted, x in zip(pattern.inputs, order, strict=True):
                if isinstance(wanted, str):
                    partial = [(m, {**o, wanted: x}) for m, o in partial if o.get(wanted, x) == x]
                    continue
                at = self.graph.producer.get(x)
                if at is None or not isinstance((inner := self.graph.operations[at]).op, wanted.kinds):
                    break
                if len(self.graph.users[x]) > 1 or x in self.external or not self.can_join(at, operation):
                    break
                partial = [each for m, o in partial for each in self._matches(wanted, inner, (*m, at), o)]
            else:
                found += partial
        return found

    def _define(self, old: Operation, results: Sequence[Value], first_new: int) -> None:
        """Gives the results the indices of the outputs that they replace, through a view if they have their own."""
        made = {x for each in self.operations for x in each.outputs if x >= first_new}
        renamed: dict[int, int] = {}
        for output, result in zip(old.outputs, results, strict=True):
            if result.index in made and result.index not in renamed:
                renamed[result.index] = output
            else:
                source = self._aliases[output] = renamed.get(result.index, result.index)
                self.operations.append(
                    old._replace(op=Reshape(result.shape), inputs=(source,), outputs=(output,))
                )
        self.operations = _renumbered(self.operations, renamed)

    def _rebuilt(self) -> Graph:
        operations = list(self.graph.operations[: (start := min(self._replaced))])
        for at, operation in enumerate(self.graph.operations[start:], start):
            operations += self._replaced.get(at, (operation,))
        # A view that changes nothing would still hide one operation from the next.
        sources: dict[int, int] = {}
        for at, operation in enumerate(operations) if self._aliases else ():
            if not sources.keys().isdisjoint(operation.inputs):
                inputs = tuple([sources.get(x, x) for x in operation.inputs])
                operations[at] = operation = operation._replace(inputs=inputs)
            if operation.op.is_view and operation.outputs[0] in self._aliases:
                sources[operation.outputs[0]] = operation.inputs[0]
        return replace(
            self.graph, operands=tuple(self.operands), operations=tuple(operations), inputs=tuple(self.inputs)
        )


def rewrite(
    graph: Graph,
    rules: Sequence[Rule],
    *,
    backwards: bool = False,
    scope: OperationTest | None = None,
    external: Collection[int] = (),
) -> Graph:
    """Replaces each operation by the first rule that matches it and gives a result, in one sweep.

    Operands keep their indices, and a graph that no rule changes is returned itself. Rules that fuse go
    `backwards`, so that the largest match wins. They touch only operations in `scope`, and leave the graph's
    outputs and the `external` operands defined.
    """
    return Rewriter(graph, scope, external).run(rules, backwards)


def _renumbered(operations: Iterable[Operation], numbers: dict[int, int]) -> list[Operation]:
    old = numbers.keys()
    return [
        each
        if old.isdisjoint(each.inputs) and old.isdisjoint(each.outputs)
        else each._replace(
            inputs=tuple([numbers.get(x, x) for x in each.inputs]),
            outputs=tuple([numbers.get(x, x) for x in each.outputs]),
        )
        for each in operations
    ]


def preserves_values(operation: Operation) -> bool:
    """Tells whether an operation only moves, casts or rounds values, in a way that no other tensor steers."""
    op = operation.op
    return isinstance(op, Differentiable) and op.preserves_values and not isinstance(op, Gather)


def converts(operation: Operation) -> bool:
    """Tells whether an operation only casts, rounds or dequantizes, leaving each element in its place."""
    return isinstance(operation.op, Elementwise) and operation.op.preserves_values


def walk_back(
    graph: Graph,
    operand: int,
    through: OperationTest = preserves_values,
    follow: Callable[[Operation], int] = lambda operation: operation.inputs[0],
) -> tuple[int, list[Operation]]:
    """Returns the operand that this one comes from, and the operations between, in running order."""
    passed: list[Operation] = []
    while (operation := graph.definition(operand)) and through(operation):
        passed.append(operation)
        operand = follow(operation)
    return operand, passed[::-1]


def walk_forward(
    graph: Graph, operand: int, through: OperationTest = preserves_values
) -> Iterator[tuple[int, int, tuple[Operation, ...]]]:
    """Yields each reader at which an operand's values end: its position, what it reads, and the operations between."""
    pending = [(at, operand, tuple[Operation, ...]()) for at in reversed(graph.users[operand])]
    while pending:
        at, x, passed = pending.pop()
        if through(operation := graph.operations[at]) and (
            operation.inputs[0] == x or not converts(operation)
        ):
            y = operation.outputs[0]
            pending += [(user, y, (*passed, operation)) for user in reversed(graph.users[y])]
        else:
            yield at, x, passed
