"""The target of an exported library: a device with its constants in ROM, and its batch in the caller's arrays."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onert_train.backends.contract import Team
from onert_train.backends.memory import Memory, Place, Variables, aligned_zeros
from onert_train.backends.native.backend import NativeBackend, NativeContext
from onert_train.backends.native.fused import Fused
from onert_train.backends.native.gemm import packing
from onert_train.backends.native.library import Isa, load
from onert_train.backends.native.recurrent import PackedRecurrent
from onert_train.compiler.artifact import Artifact
from onert_train.compiler.lowering.lowered_graph import add_scratch
from onert_train.compiler.target import Target
from onert_train.ir import Array, Graph, Op, Operand, Stage


class _Native(NativeBackend):
    def __init__(self, isa: Isa) -> None:
        self._isa = isa

    def context(self, team: Team) -> NativeContext:
        return NativeContext(team, self._isa)


def device_target(isa: Isa, threads: int, budget: str | int | None, weights: int, state: int) -> Target:
    """Describes the device. The arena starts with so many bytes of `weights`, and then of other `state`."""
    isa = isa._replace(has_small_stack=True)
    target = Target.parse([_Native(isa)], threads=threads, memory_budget=budget)
    return replace(
        target,
        planner="squeeze",
        pads=False,
        constants_in_rom=True,
        weight_bytes=weights,
        state_bytes=state,
        purpose="exported as C",
    )


def rom_constants(artifact: Artifact) -> dict[int, Array]:
    """Returns the values of all the constants by operand, after running the set-up stage here."""
    assert artifact.with_setup is not None
    context = NativeContext(Team(), next(iter(load().isas.values())))
    graph = add_scratch(_setup_for(context.isa, artifact.with_setup), {"native": context})
    arrays = {at: x.data for at, x in enumerate(artifact.lowered.graph.operands) if x.data is not None}
    own = {at: np.asarray(x.data, order="C") for at, x in enumerate(graph.operands) if x.data is not None}
    for each in graph.operations:
        for x in (*each.outputs, *([] if each.scratch is None else [each.scratch])):
            dtype, shape = graph.operands[x].type
            own[x] = own[each.inputs[0]].reshape(shape) if each.op.is_view else aligned_zeros(shape, dtype)
    if running := [each for each in graph.operations if each.op.has_kernel]:
        memory = Memory(graph, {x: Place(at, 0) for at, x in enumerate(own)}, len(own), Variables({}))
        for region, array in enumerate(own.values()):
            memory.bind(region, array)
        context.generate(graph, running, memory)(range(1))
    return arrays | {x: array for x, array in own.items() if x < len(artifact.with_setup.operands)}


def _setup_for(host: Isa, graph: Graph) -> Graph:
    """Returns the set-up stage alone. It packs for the device, but for `host` what it goes on to read itself."""
    operands, operations = list(graph.operands), []
    for each in (x._replace(scratch=None) for x in graph.operations if x.stage is Stage.SETUP):
        op = each.op
        pack: Op | None = None
        if isinstance(op, PackedRecurrent):
            op = replace(op, pack=(pack := replace(op.pack, lanes=host.lanes)))
        elif isinstance(op, Fused) and op.packed:
            pack = packing(op.head, op.inputs, host)
        if pack and (packer := graph.definition(each.inputs[1])):
            operands.append(Operand(pack.output_types(*graph.types(packer.inputs))[0]))
            operations.append(packer._replace(op=pack, outputs=(len(operands) - 1,)))
            each = each._replace(op=op, inputs=(each.inputs[0], len(operands) - 1, *each.inputs[2:]))
        operations.append(each)
    return replace(graph, operands=tuple(operands), operations=tuple(operations))
