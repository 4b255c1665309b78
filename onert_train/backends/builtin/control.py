"""Runs branches, loops and deferred operators, each subgraph compiled on the user's backends."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from onert_train.backends.builtin.services import Function, RunSite
from onert_train.backends.memory import require_memory
from onert_train.ir import INT64, Array, Graph, Storage
from onert_train.ir.errors import DataError, FileError, GraphError, UnsupportedError
from onert_train.ops.control import Deferred, If, NonZero, While, WhileGradient

MAX_TRIPS = 100_000  # Of a loop and all the loops inside it together.
MAX_COMPILING_TRIPS = 10_000  # Of those, the slow ones that meet new shapes.
MAX_SPECIALIZATIONS = 32  # Kept for each deferred operator.


class _Trips:
    """Shared by a running loop and all that runs inside it."""

    def __init__(self) -> None:
        self.has_compiled = False
        self._all = self._compiling = 0

    def begin(self, site: RunSite) -> None:
        self._all += 1
        self._compiling += self.has_compiled
        self.has_compiled = False
        if self._all > MAX_TRIPS:
            done = f"{MAX_TRIPS:,} trips"
        elif self._compiling >= MAX_COMPILING_TRIPS:
            done = f"{MAX_COMPILING_TRIPS:,} trips with new shapes"
        else:
            return
        raise DataError(
            f"{site.origin} has not ended after {done}, which is the limit. "
            "Check the inputs that its condition depends on"
        )


_trips: ContextVar[_Trips | None] = ContextVar("trips", default=None)


def branch(op: If, site: RunSite) -> Function:
    then, otherwise = (_compile(graph, site.constants[1:], site) for graph in (op.then, op.otherwise))
    return lambda condition, *arguments: (then if _holds(condition, site) else otherwise)(*arguments)


def _runner(
    op: While, site: RunSite
) -> Callable[[Sequence[Array], Callable[[list[Array]], None]], list[Array]]:
    """Makes a function that runs the loop, and shows the carried values to a visitor before each trip."""
    carried = len(op.body.outputs)
    constants = [*[None] * carried, *site.constants[carried : len(op.body.inputs)]]
    condition, body = (_compile(graph, constants, site) for graph in (op.condition, op.body))

    def run(inputs: Sequence[Array], visit: Callable[[list[Array]], None]) -> list[Array]:
        # A copy, since the results of a loop without trips must outlive its inputs' memory.
        state, invariant = [np.array(array) for array in inputs[:carried]], inputs[carried:]
        trips = _trips.get() or _Trips()
        outer = _trips.set(trips)
        try:
            while _holds(condition(*state, *invariant)[0], site):
                trips.begin(site)
                visit(state)
                state = body(*state, *invariant)
        finally:
            _trips.reset(outer)
        return state

    return run


def loop(op: While, site: RunSite) -> Function:
    run = _runner(op, site)
    return lambda *inputs: run(inputs, lambda state: None)


def loop_gradient(op: WhileGradient, site: RunSite) -> Function:
    carried, taken, run = len(op.loop.body.outputs), len(op.loop.body.inputs), _runner(op.loop, site)
    constants = [data if carried <= at < taken else None for at, data in enumerate(site.constants)]
    backward = _compile(op.backward, constants, site)

    def differentiate(*inputs: Array) -> Sequence[Array]:
        states: list[list[Array]] = []

        def keep(state: list[Array]) -> None:
            states.append(state)
            if len(states).bit_count() <= 2:  # Ever more rarely, since asking the system is slow.
                require_memory(len(states) * sum(array.nbytes for array in state))

        run(inputs[:taken], keep)
        seeds = [np.array(seed) for seed in inputs[taken:]]
        sums = [np.zeros_like(inputs[at]) for at in op.wanted[len(seeds) :]]
        while states:
            results = backward(*states.pop(), *inputs[carried:taken], *seeds)
            seeds = results[: len(seeds)]
            for total, share in zip(sums, results[len(seeds) :], strict=True):
                total += share
        return [*seeds, *sums]

    return differentiate


def non_zero(op: NonZero, site: RunSite) -> Function:
    return lambda x: [np.argwhere(x).astype(INT64)]


def deferred(op: Deferred, site: RunSite) -> Function:
    compiled: OrderedDict[Hashable, Function] = OrderedDict()
    read: set[int] = set()

    def key(arrays: Sequence[Array]) -> Hashable:
        return tuple([(x.shape, x.tobytes() if at in read else None) for at, x in enumerate(arrays)])

    def run(*arrays: Array) -> Sequence[Array]:
        if (known := key(arrays)) not in compiled:
            try:
                specialized = op.specialize(arrays)
            except (GraphError, FileError) as error:
                raise DataError(
                    f"{site.origin} does not fit what it was given: {error}. Check the inputs"
                ) from None
            except UnsupportedError as error:
                raise UnsupportedError(f"{site.origin} cannot be run: {error}") from None
            if trips := _trips.get():
                trips.has_compiled = True
            read.update(specialized.read)
            compiled[known := key(arrays)] = _compile(specialized.graph, site.constants, site)
            if len(compiled) > MAX_SPECIALIZATIONS:
                compiled.popitem(last=False)
        compiled.move_to_end(known)
        return compiled[known](*arrays)

    return run


def _holds(condition: Array, site: RunSite) -> bool:
    if condition.size != 1:
        raise DataError(
            f"the condition of {site.origin} must have one element, but has {condition.size}. Check the inputs"
        )
    return bool(condition.item())


def _compile(graph: Graph, constants: Sequence[Array | None], site: RunSite) -> Callable[..., list[Array]]:
    """Compiles a subgraph. Constant inputs become constants inside, so that they are packed only once."""
    operands, varying = list(graph.operands), []
    for position, (operand, data) in enumerate(zip(graph.inputs, constants, strict=True)):
        if data is None:
            varying.append(position)
        else:
            operands[operand] = operands[operand]._replace(storage=Storage.CONSTANT, data=data)
    inputs = tuple([graph.inputs[at] for at in varying])
    run = site.services.compile(replace(graph, operands=tuple(operands), inputs=inputs))
    return lambda *arrays: run(*[arrays[at] for at in varying])
