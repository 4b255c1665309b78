"""Traces branches and loops, for any format.

A branch or body is a function that emits into the caller's own tracer, and may use any value of it. Its
operations are then cut out into a graph. The outer values and named constants that they read become inputs
of the If or While, so every weight stays a constant of the main graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from onert_train.formats.importing.tracing import FileTracer, tracer_of
from onert_train.ir import Graph, Op, Operation, Storage
from onert_train.ir.errors import ShapeError
from onert_train.ops.control import If, While, either, require_condition
from onert_train.ops.subgraphs import extract
from onert_train.ops.value import Value

Branch: TypeAlias = Callable[[], Sequence[Value]]
Step: TypeAlias = Callable[[Sequence[Value]], Sequence[Value]]
# Emits something better than the loop, given its condition, body and carried values, or returns None.
Recogniser: TypeAlias = Callable[[Step, Step, Sequence[Value]], Sequence[Value] | None]

# Beyond these, compiling an unrolled loop costs more than running it as a While.
MAX_UNROLLED_TRIPS = 256
MAX_UNROLLED_OPERATIONS = 10_000


class _Region(NamedTuple):
    """Operations that were taken out of the tracer again, and what they give."""

    operations: tuple[Operation, ...]
    results: Sequence[Value]


class Rolled(NamedTuple):
    """A loop, traced once."""

    parameters: dict[int, Value]  # For the carried values that the body changes, by position.
    condition: _Region
    body: _Region  # Gives the next value of each parameter.


def trace_if(condition: Value, then: Branch, otherwise: Branch) -> Sequence[Value]:
    """Traces an If, or inlines the branch that is taken if the condition is known now."""
    if (holds := _decision(condition)) is not None:
        return then() if holds else otherwise()
    tracer = tracer_of(condition)
    return _emit(tracer, If, [set_aside(tracer, then), set_aside(tracer, otherwise)], [], [condition])


def trace_while(
    condition: Step, body: Step, carried: Sequence[Value], recognise: Recogniser | None = None
) -> Sequence[Value]:
    """Traces a loop and returns the last carried values. A short one with a known trip count is unrolled."""
    if not carried:
        raise ShapeError("the loop carries no values")
    tracer = tracer_of(carried[0])

    def test(state: Sequence[Value]) -> Sequence[Value]:
        if len(results := condition(state)) != 1:
            raise ShapeError(f"the condition must give one output, not {len(results)}")
        return results

    def advance(state: Sequence[Value]) -> Sequence[Value]:
        if len(results := body(state)) != len(state):
            raise ShapeError(f"the loop carries {len(state)} value(s), but its body gives {len(results)}")
        return results

    if recognise and (final := recognise(test, advance, carried)) is not None:
        return final
    start = len(tracer.operations)
    if (unrolled := _unroll(tracer, test, advance, carried)) is not None:
        return unrolled
    del tracer.operations[start:]
    parameters, *regions = roll(test, advance, carried)
    outputs = _emit(tracer, While, regions, list(parameters.values()), [carried[at] for at in parameters])
    changed = dict(zip(parameters, outputs, strict=True))
    return [changed.get(at, value) for at, value in enumerate(carried)]


def _decision(condition: Value) -> bool | None:
    tracer = tracer_of(condition)
    if tracer.is_guessed(condition):
        return None
    require_condition(condition.type)
    content = tracer.known(condition)
    return None if content is None else bool(content.item())


def _unroll(tracer: FileTracer, test: Step, advance: Step, state: Sequence[Value]) -> Sequence[Value] | None:
    for trip in range(MAX_UNROLLED_TRIPS + 1):
        start = len(tracer.operations)
        holds = _decision(*test(state))
        if holds is False:
            return state
        if holds is None or start > MAX_UNROLLED_OPERATIONS or not tracer.may_unroll:
            break
        state = advance(state if trip else as_initial_state(tracer, advance, state))
    return None


def as_initial_state(tracer: FileTracer, advance: Step, state: Sequence[Value]) -> Sequence[Value]:
    """Unnames the constants that the loop goes on to change, or the first trip would make them weights."""
    contents = [tracer.known(value) if value.type.is_float else None for value in state]
    if all(content is None for content in contents):
        return state
    following = set_aside(tracer, lambda: advance(state)).results
    return [
        value if content is None or value.index == later.index else tracer.constant(content)
        for value, content, later in zip(state, contents, following, strict=True)
    ]


def roll(test: Step, advance: Step, initial: Sequence[Value]) -> Rolled:
    """Traces the body until the types that it carries settle."""
    tracer, types = tracer_of(initial[0]), {at: value.type for at, value in enumerate(initial)}
    while True:
        parameters = {at: tracer.parameter(type, like=initial[at]) for at, type in types.items()}
        state = [parameters.get(at, value) for at, value in enumerate(initial)]
        body = set_aside(tracer, lambda: advance(state))  # noqa: B023 (called at once)
        # What is only handed on is an outer value like any other, and may be a weight or a shape.
        settled = {at: type for at, type in types.items() if body.results[at].index != state[at].index}
        if settled == types:
            settled = {at: either(type, body.results[at].type) for at, type in types.items()}
        if settled == types:
            break
        types = settled
    changed = body._replace(results=[body.results[at] for at in types])
    return Rolled(parameters, set_aside(tracer, lambda: test(state)), changed)


def set_aside(tracer: FileTracer, trace: Branch) -> _Region:
    start = len(tracer.operations)
    results = trace()
    operations = tuple(tracer.operations[start:])
    del tracer.operations[start:]
    return _Region(operations, results)


def _emit(
    tracer: FileTracer,
    kind: Callable[[Graph, Graph], Op],
    regions: Sequence[_Region],
    parameters: Sequence[Value],
    leading: Sequence[Value],
) -> Sequence[Value]:
    """Emits the operation on `leading` and the captured values. Its graphs take `parameters` and the same."""
    graphs = [
        Graph((), each.operations, (), tuple(x.index for x in each.results)).pruned() for each in regions
    ]
    operations = [operation for graph in graphs for operation in graph.operations]
    inside = {x.index for x in parameters}.union(*(operation.outputs for operation in operations))
    read = [x for each in operations for x in each.inputs] + [x for each in graphs for x in each.outputs]
    captured = [
        index
        for index in dict.fromkeys(read)
        if index not in inside
        and (tracer.operands[index].name or tracer.operands[index].storage is not Storage.CONSTANT)
    ]
    inputs = [*(x.index for x in parameters), *captured]
    first, second = (extract(tracer.operands, each.operations, inputs, each.outputs) for each in graphs)
    outputs = tracer.emit(kind(first, second), *leading, *map(tracer.value, captured))
    if any(tracer.is_guessed(result) for region in regions for result in region.results):
        tracer.mark_guessed(outputs)
    return outputs
