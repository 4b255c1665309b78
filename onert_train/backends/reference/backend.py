"""Runs reference kernels on planned memory."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.backends.contract import Backend, BackendContext, Kernel, Team
from onert_train.backends.memory import Memory
from onert_train.backends.reference.registry import KERNELS, compute
from onert_train.ir import Graph, Op, Operation, TensorType
from onert_train.ops.elementwise import Cast

# No kernel holds more temporaries than this, each as large as its operands together, besides NumPy's buffers.
_TEMPORARIES = 8
_SMALL_CHANGE = 2**18


class ReferenceContext(BackendContext):
    def generate(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> Kernel:
        def run(micro_batches: range) -> None:
            for operation in sequence:
                inputs = [memory.array(operand, micro_batches.start) for operand in operation.inputs]
                for operand, result in zip(operation.outputs, compute(operation.op, inputs), strict=True):
                    memory.array(operand, micro_batches.start)[...] = result

        return run


class ReferenceBackend(Backend):
    name = "reference"

    def refusal(self, op: Op, inputs: tuple[TensorType, ...]) -> str | None:
        return None if type(op) in KERNELS else "has no kernel for it"

    def allocated_bytes(self, graph: Graph, operation: Operation) -> int:
        window = getattr(operation.op, "window", None)
        # Padding can outweigh a small image, and the gradient of a maximum holds a copy for each tap.
        copies = _TEMPORARIES + (0 if window is None else 2 * window.span(0) * window.span(1))
        copies = 1 if isinstance(operation.op, Cast) else copies
        return (
            copies * sum(x.nbytes for x in graph.types((*operation.inputs, *operation.outputs)))
            + _SMALL_CHANGE
        )

    def context(self, team: Team) -> BackendContext:
        return ReferenceContext(team)
