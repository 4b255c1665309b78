"""The backend and its context."""

from __future__ import annotations

from collections.abc import Sequence

from onert_train.backends.contract import Backend, BackendContext, PartialGraph, Team
from onert_train.backends.memory import Memory
from onert_train.backends.native.commands import ELEMENT_BYTES, LOWERINGS, Command, Site, reals
from onert_train.backends.native.convolution import bordered_size
from onert_train.backends.native.fused import UNFUSED, Fused
from onert_train.backends.native.fusion import fusion_rules
from onert_train.backends.native.library import Isa, chosen_isa
from onert_train.backends.native.loops import SCALAR_FUNCTIONS
from onert_train.backends.native.program import SECTIONS, Program
from onert_train.backends.native.quantization import STORED_TYPES
from onert_train.backends.native.scalars import ELEMENTS, MOVED_SIZES
from onert_train.ir import FLOAT32, INT32, Graph, Op, Operation, Stage, TensorType
from onert_train.ops.comparison import Select
from onert_train.ops.elementwise import Elementwise
from onert_train.ops.indexing import Gather, ScatterAdd
from onert_train.ops.labels import AgainstLabels, OneHot
from onert_train.ops.movement import BroadcastTo, Movement, Slice
from onert_train.ops.narrow import Widen
from onert_train.ops.normalization import DropoutMask
from onert_train.ops.quantization import Dequantize
from onert_train.ops.step import Assign


class NativeContext(BackendContext):
    def __init__(self, team: Team, isa: Isa) -> None:
        super().__init__(team)
        self.isa = isa

    def optimize(self, part: PartialGraph) -> None:
        part.rewrite(fusion_rules(self.isa))

    def scratch_bytes(self, graph: Graph, operation: Operation) -> int:
        return bordered_size(graph, operation) * ELEMENT_BYTES

    def overwritable(self, graph: Graph, operation: Operation) -> Sequence[int]:
        # Select takes two passes, and the first would overwrite what the second reads.
        return (
            operation.inputs
            if isinstance(operation.op, Elementwise) and not isinstance(operation.op, Select)
            else ()
        )

    def generate(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> Program:
        sections: dict[Stage, list[Command]] = {stage: [] for stage in SECTIONS}
        for operation in sequence:
            op, site = self._site(graph, operation)
            sections[max(operation.stage, Stage.PROLOGUE)] += LOWERINGS[type(op)](op, site)
        return Program(sections, graph, memory, self.team, self.isa)

    def _site(self, graph: Graph, operation: Operation) -> tuple[Op, Site]:
        op, out = operation.op, operation.outputs[0] if operation.outputs else -1
        if isinstance(op, Fused):
            inputs, bias, addend, mask, keep = op.split(operation.inputs)
            shapes, out_shape = [x.shape for x in op.inputs], op.natural.shape
            fused = (op.packed, bias, addend, mask, keep, reals(*op.clip, *(op.mask or UNFUSED)))
            op = op.head
        else:
            inputs = operation.inputs
            shapes = [graph.operands[x].type.shape for x in inputs]
            out_shape = graph.operands[out].type.shape if operation.outputs else ()
            fused = (False, None, None, None, None, reals(*UNFUSED, *UNFUSED))
        dtypes, threads = [x.dtype for x in graph.types(inputs)], self.team.threads_for(operation.stage)
        out_dtype = graph.operands[out].type.dtype if operation.outputs else dtypes[0]
        return op, Site(
            inputs, shapes, out, out_shape, dtypes, out_dtype, operation.scratch, self.isa, threads, *fused
        )


class NativeBackend(Backend):
    name = "native"
    runs_micro_batches = True

    def refusal(self, op: Op, inputs: tuple[TensorType, ...]) -> str | None:
        if op.is_view:
            return None
        if type(op) not in LOWERINGS:
            return "has no kernel for it"
        if any(0 in x.shape for x in inputs) or _gives_nothing(op, inputs):
            return "does not take empty tensors"
        dtype = inputs[0].dtype
        if isinstance(op, OneHot):
            return (
                None if (dtype, op.dtype) == (INT32, FLOAT32) else "needs int32 indices and a float32 result"
            )
        if isinstance(op, AgainstLabels) and inputs[1].dtype != INT32:
            return "needs int32 labels"
        if isinstance(op, Dequantize):
            return (
                None if dtype in STORED_TYPES and inputs[1].dtype == FLOAT32 else f"cannot dequantize {dtype}"
            )
        if isinstance(op, DropoutMask):
            return None if op.dtype == FLOAT32 else f"computes only in float32, not {op.dtype}"
        if isinstance(op, Gather | ScatterAdd) and inputs[1].dtype not in ELEMENTS:
            return f"takes no indices of {inputs[1].dtype}"
        if isinstance(op, Movement | Assign | Gather | Select):
            moved = inputs[-1].dtype if isinstance(op, Select) else dtype
            return None if moved.itemsize in MOVED_SIZES else f"cannot move elements of {moved}"
        if type(op) in SCALAR_FUNCTIONS:
            others = [x.dtype for x in (*inputs, *op.output_types(*inputs)) if x.dtype not in ELEMENTS]
            return f"computes only in {', '.join(map(str, ELEMENTS))}, not {others[0]}" if others else None
        return None if dtype == FLOAT32 or type(op) is Widen else f"computes only in float32, not {dtype}"

    def allocated_bytes(self, graph: Graph, operation: Operation) -> int:
        return 0

    def context(self, team: Team) -> BackendContext:
        return NativeContext(team, chosen_isa())


def _gives_nothing(op: Op, inputs: tuple[TensorType, ...]) -> bool:
    # Only these can make an empty tensor from full ones.
    return (
        isinstance(op, Slice | BroadcastTo | OneHot | ScatterAdd | DropoutMask)
        and op.output_types(*inputs)[0].size == 0
    )
