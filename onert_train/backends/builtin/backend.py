"""The backend, its context and its simplest kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onert_train.backends.builtin import control
from onert_train.backends.builtin.paging import PageIn, PageOut, transfer
from onert_train.backends.builtin.services import Function, RunSite, Services
from onert_train.backends.contract import Backend, BackendContext, Kernel, Team
from onert_train.backends.memory import Memory
from onert_train.ir import Graph, Op, Operation, TensorType
from onert_train.ops.control import Deferred, If, NonZero, While, WhileGradient
from onert_train.ops.external import JaxCall
from onert_train.ops.layout import Permute


def _permute(op: Permute, site: RunSite) -> Function:
    source, destination = map(site.services.spaces.get, (op.source, op.destination))

    def permute(tensor: Any) -> list[Any]:
        array = tensor if source is None else source.download(tensor)
        return [array if destination is None else destination.upload(array)]

    return permute


def _jax_call(op: JaxCall, site: RunSite) -> Function:
    # JAX may read its inputs in place, so all results are awaited before one of them is overwritten.
    return lambda *arrays: [np.array(result) for result in op.function(*arrays)]


# Each makes the function that computes one operation.
FUNCTIONS: dict[type[Op], Callable[[Any, RunSite], Function]] = {
    Permute: _permute,
    JaxCall: _jax_call,
    If: control.branch,
    While: control.loop,
    WhileGradient: control.loop_gradient,
    NonZero: control.non_zero,
    Deferred: control.deferred,
}


class BuiltinContext(BackendContext):
    def __init__(self, team: Team, services: Services) -> None:
        super().__init__(team)
        self._services = services

    def generate(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> Kernel:
        functions = [self._function(graph, operation, memory) for operation in sequence]
        steps = list(zip(functions, _last_uses(graph, sequence), strict=True))

        def run(micro_batches: range) -> None:
            for function, finished in steps:
                function(micro_batches.start)
                for operand in finished:
                    del memory.loose[operand]

        return run

    def _function(self, graph: Graph, operation: Operation, memory: Memory) -> Callable[[int], None]:
        """Makes what runs an operation for the micro-batch with a given number."""
        if isinstance(operation.op, PageIn | PageOut):
            return transfer(operation, memory)
        constants = [graph.operands[operand].data for operand in operation.inputs]
        function = FUNCTIONS[type(operation.op)](
            operation.op, RunSite(self._services, operation.origin, constants)
        )

        def compute(index: int) -> None:
            results = function(*[memory.read(operand, index) for operand in operation.inputs])
            for operand, result in zip(operation.outputs, results, strict=True):
                memory.write(operand, result, index)

        return compute


def _last_uses(graph: Graph, sequence: Sequence[Operation]) -> list[list[int]]:
    """Lists the dynamic tensors that end with each operation. The job frees those that leave the sequence."""
    uses = Counter(operand for operation in sequence for operand in operation.inputs)
    last = {x: at for at, operation in enumerate(sequence) for x in (*operation.inputs, *operation.outputs)}
    finished: list[list[int]] = [[] for _ in sequence]
    for x in (output for operation in sequence for output in operation.outputs):
        if graph.operands[x].type.is_dynamic and x not in graph.outputs and uses[x] == len(graph.users[x]):
            finished[last[x]].append(x)
    return finished


class BuiltinBackend(Backend):
    name = "builtin"

    def __init__(self, services: Services) -> None:
        self._services = services

    def refusal(self, op: Op, inputs: tuple[TensorType, ...]) -> str | None:
        return None if type(op) in FUNCTIONS else "has no kernel for it"

    def context(self, team: Team) -> BackendContext:
        return BuiltinContext(team, self._services)
