"""The backend, its context and its simplest kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onert_train.backends.contract import Backend, BackendContext, Kernel, Team
from onert_train.backends.memory import Memory, Space
from onert_train.ir import Array, Graph, Op, Operation, TensorType
from onert_train.ops.external import JaxCall
from onert_train.ops.layout import Permute

Function: TypeAlias = Callable[..., Sequence[Any]]


class Services(NamedTuple):
    """What the compiler lends to `builtin`, since no backend may import it."""

    spaces: Mapping[str, Space]
    # Compiles a graph into a function from its inputs to new arrays of its outputs.
    compile: Callable[[Graph], Callable[..., list[Array]]]


def _permute(op: Permute, services: Services) -> Function:
    source, destination = services.spaces.get(op.source), services.spaces.get(op.destination)

    def permute(tensor: Any) -> list[Any]:
        array = tensor if source is None else source.download(tensor)
        return [array if destination is None else destination.upload(array)]

    return permute


def _jax_call(op: JaxCall, services: Services) -> Function:
    # JAX may read its inputs in place, so all results are awaited before one of them is overwritten.
    return lambda *arrays: [np.array(result) for result in op.function(*arrays)]


# Each makes the function that computes one operation.
FUNCTIONS: dict[type[Op], Callable[[Any, Services], Function]] = {Permute: _permute, JaxCall: _jax_call}


class BuiltinContext(BackendContext):
    def __init__(self, team: Team, services: Services) -> None:
        super().__init__(team)
        self._services = services

    def generate(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> Kernel:
        steps = [(each, FUNCTIONS[type(each.op)](each.op, self._services)) for each in sequence]

        def run(slices: range) -> None:
            for operation, function in steps:
                results = function(*[memory.read(operand, slices.start) for operand in operation.inputs])
                for operand, result in zip(operation.outputs, results, strict=True):
                    memory.write(operand, result, slices.start)

        return run


class BuiltinBackend(Backend):
    name = "builtin"

    def __init__(self, services: Services) -> None:
        self._services = services

    def refusal(self, op: Op, inputs: tuple[TensorType, ...]) -> str | None:
        return None if type(op) in FUNCTIONS else "has no kernel for it"

    def context(self, team: Team) -> BackendContext:
        return BuiltinContext(team, self._services)
