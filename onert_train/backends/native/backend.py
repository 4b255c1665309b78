"""The backend and its context."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from copy import copy
from typing import Any

from onert_train.backends.contract import Backend, BackendContext, PartialGraph, Team
from onert_train.backends.memory import Memory
from onert_train.backends.native.activations import WithSlope
from onert_train.backends.native.attention import ATTENTION_RULES
from onert_train.backends.native.chains import Chain, fuse_chains
from onert_train.backends.native.commands import ELEMENT_BYTES, LOWERINGS, SCRATCH, Command, Site, reals
from onert_train.backends.native.convolution import bordered_size
from onert_train.backends.native.depthwise import DepthwiseGradients, fuse_depthwise_gradients
from onert_train.backends.native.fused import UNFUSED, Fused
from onert_train.backends.native.fusion import fusion_rules
from onert_train.backends.native.gemm import matmul_scratch
from onert_train.backends.native.library import Isa, chosen_isa
from onert_train.backends.native.paging import with_evictions
from onert_train.backends.native.patterns import NORM_SUMS
from onert_train.backends.native.program import SECTIONS, Program
from onert_train.backends.native.recurrent import PackedRecurrent
from onert_train.backends.native.support import unsupported_reason
from onert_train.ir import Graph, Op, Operation, Stage, TensorType
from onert_train.ops.comparison import Select
from onert_train.ops.composites.attention import Attention, AttentionGradient, RoPE
from onert_train.ops.composites.batch_norm import BatchNormGradient
from onert_train.ops.elementwise import Elementwise
from onert_train.ops.normalization import NormalizeGradient


class NativeContext(BackendContext):
    def __init__(self, team: Team, isa: Isa) -> None:
        super().__init__(team)
        self.isa = isa

    def optimize(self, part: PartialGraph) -> None:
        kinds = {type(each.op) for each in part.graph.operations}
        if NormalizeGradient in kinds:
            part.rewrite([NORM_SUMS])
        if not kinds.isdisjoint((Attention, AttentionGradient)):
            for rule in ATTENTION_RULES:
                part.rewrite([rule])
        part.rewrite(fusion_rules(self.isa))
        fuse_depthwise_gradients(part, self.team)
        fuse_chains(part)

    def scratch_bytes(self, graph: Graph, operation: Operation) -> int:
        threads = self.team.threads_for(operation.stage)
        if size_of := SCRATCH.get(type(operation.op)):
            return size_of(operation.op, graph.types(operation.inputs), threads) * ELEMENT_BYTES
        size = matmul_scratch(graph, operation, threads) or bordered_size(graph, operation, self.isa, threads)
        return size * ELEMENT_BYTES

    def overwritable(self, graph: Graph, operation: Operation) -> Sequence[int]:
        if isinstance(operation.op, RoPE | BatchNormGradient | WithSlope | PackedRecurrent):
            return operation.inputs[:1]
        if isinstance(operation.op, DepthwiseGradients):
            return [x for x in operation.inputs[2:] if x not in operation.inputs[:2]]
        if isinstance(operation.op, Chain):
            return operation.inputs if operation.op.result else ()
        # Select takes two passes, and the first would overwrite what the second reads.
        return (
            operation.inputs
            if isinstance(operation.op, Elementwise) and not isinstance(operation.op, Select)
            else ()
        )

    def generate(self, graph: Graph, sequence: Sequence[Operation], memory: Memory) -> Program:
        sections: dict[Stage, list[Command]] = {stage: [] for stage in SECTIONS}
        # Deep models repeat their layers, whose commands then differ only in their operands.
        known: dict[Hashable, tuple[tuple[Any, ...], list[Command]]] = {}
        for operation in sequence:
            ends, stage = (*operation.inputs, *operation.outputs), max(operation.stage, Stage.PROLOGUE)
            operands = (*ends, operation.scratch)
            key = operation.op, stage, graph.types(ends), operation.scratch is None, *map(ends.index, ends)
            if (found := known.get(key)) is None:
                op, site = self._site(graph, operation)
                found = known[key] = operands, list(LOWERINGS[type(op)](op, site))
            own: dict[Any, Any] = dict(zip(found[0], operands, strict=True))
            for command in found[1]:
                tensors = [x and (own[x[0]], x[1]) for x in command.tensors]
                sections[stage].append(Command(command.kernel, tensors, *command[2:]))
        if (resident := memory.resident_weights) is not None:
            sections = {
                stage: list(with_evictions(each, graph, resident)) for stage, each in sections.items()
            }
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
            inputs,
            shapes,
            operation.outputs,
            out_shape,
            dtypes,
            out_dtype,
            operation.scratch,
            self.isa,
            threads,
            *fused,
        )


class NativeBackend(Backend):
    name = "native"
    runs_micro_batches = True
    evicts_pages = True
    uses_bfloats = False

    def refusal(self, op: Op, inputs: tuple[TensorType, ...]) -> str | None:
        return None if op.is_view else unsupported_reason(op, inputs)

    def allocated_bytes(self, graph: Graph, operation: Operation) -> int:
        return 0

    def context(self, team: Team) -> BackendContext:
        return NativeContext(team, chosen_isa()._replace(uses_bfloats=self.uses_bfloats))

    def in_bfloat16(self) -> Backend | None:
        rounding = copy(self)
        rounding.uses_bfloats = True
        return rounding if chosen_isa().has_bfloats else None
