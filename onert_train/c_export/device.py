"""The target of an exported library: a device with its constants in ROM, and its batch in the caller's arrays."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onert_train.backends.contract import Team
from onert_train.backends.memory import Memory, Place, Variables, aligned_zeros
from onert_train.backends.native.backend import NativeBackend, NativeContext
from onert_train.backends.native.library import L1_SIZE, L2_SIZE, Isa
from onert_train.compiler.artifact import Artifact
from onert_train.compiler.target import Target
from onert_train.ir import Array, Stage


class _Native(NativeBackend):
    def __init__(self, isa: Isa) -> None:
        self._isa = isa

    def context(self, team: Team) -> NativeContext:
        return NativeContext(team, self._isa)


def device_target(isa: Isa, threads: int, budget: str | int | None, weights: int, state: int) -> Target:
    """Describes the device. The arena starts with so many bytes of `weights`, and then of other `state`."""
    isa = isa._replace(has_small_stack=True, l1_size=L1_SIZE, l2_size=L2_SIZE)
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
    graph, lowered = artifact.with_setup, artifact.lowered
    assert graph is not None
    arrays = {at: x.data for at, x in enumerate(lowered.graph.operands) if x.data is not None}
    arrays |= {at: np.asarray(x.data, order="C") for at, x in enumerate(graph.operands) if x.data is not None}
    setup = [each for each in graph.operations if each.stage is Stage.SETUP]
    for each in setup:
        for x in (*each.outputs, *([] if each.scratch is None else [each.scratch])):
            dtype, shape = graph.operands[x].type
            arrays[x] = (
                arrays[each.inputs[0]].reshape(shape) if each.op.is_view else aligned_zeros(shape, dtype)
            )
    if running := [each for each in setup if each.op.has_kernel]:
        memory = Memory(graph, {x: Place(at, 0) for at, x in enumerate(arrays)}, len(arrays), Variables({}))
        for region, array in enumerate(arrays.values()):
            memory.bind(region, array)
        lowered.contexts["native"].generate(graph, running, memory)(range(1))
    return arrays
