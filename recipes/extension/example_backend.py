"""A backend that runs matmuls on NumPy's BLAS, straight into the planned memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onert_train import extend


class BlasContext(extend.BackendContext):
    def generate(
        self, graph: extend.Graph, sequence: Sequence[extend.Operation], memory: extend.Memory
    ) -> extend.Kernel:
        def run(micro_batches: range) -> None:
            for operation in sequence:
                op: Any = operation.op
                a, b, out = (
                    memory.array(x, micro_batches.start) for x in (*operation.inputs, *operation.outputs)
                )
                a = a.swapaxes(-1, -2) if op.transpose_a else a
                b = b.swapaxes(-1, -2) if op.transpose_b else b
                np.matmul(a, b, out=out)

        return run


class BlasBackend(extend.Backend):
    name = "blas"

    def refusal(self, op: extend.Op, inputs: tuple[extend.TensorType, ...]) -> str | None:
        return None if op.name == "MatMul" else "only multiplies matrices"

    def context(self, team: extend.Team) -> extend.BackendContext:
        return BlasContext(team)
