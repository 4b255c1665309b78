"""Runs reference kernels on planned memory."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.backends.contract import Backend, BackendContext, Kernel, Team
from onert_train.backends.memory import Memory
from onert_train.backends.reference.registry import KERNELS, compute
from onert_train.ir import Graph, Op, Operation, TensorType


class ReferenceContext(BackendContext):
    def generate(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> Kernel:
        def run(slices: range) -> None:
            for operation in sequence:
                inputs = [memory.array(operand, slices.start) for operand in operation.inputs]
                for operand, result in zip(operation.outputs, compute(operation.op, inputs), strict=True):
                    memory.array(operand, slices.start)[...] = result

        return run


class ReferenceBackend(Backend):
    name = "reference"

    def refusal(self, op: Op, inputs: tuple[TensorType, ...]) -> str | None:
        return None if type(op) in KERNELS else "has no kernel for it"

    def context(self, team: Team) -> BackendContext:
        return ReferenceContext(team)
