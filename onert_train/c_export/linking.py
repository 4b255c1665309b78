"""Gives an artifact's tensors their final places, in the arena or in read-only memory, and has its commands made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from hashlib import sha256

import numpy as np

from onert_train.backends import memory as host
from onert_train.backends.memory import ALIGNMENT, Memory, Place, Variables
from onert_train.backends.native.backend import NativeContext
from onert_train.c_export.device import rom_constants
from onert_train.compiler.artifact import Artifact
from onert_train.ir import Array, Storage


class Region(IntEnum):
    """As in driver.h. Each of the caller's arrays is one more."""

    ARENA = 0
    REPLICA = 1
    CONSTANTS = 2
    KEEP = 3
    KEYS = 4
    VARIABLES = 5
    FIRST_ARGUMENT = 6


class Constants:
    """Read-only memory, in which equal arrays lie once."""

    def __init__(self) -> None:
        self.content = bytearray()
        self._offsets: dict[bytes, int] = {}

    def add(self, array: Array) -> int:
        data = array.tobytes()
        if (key := sha256(data).digest()) not in self._offsets:
            self.content += bytes(-len(self.content) % (ALIGNMENT if len(data) > 16 * ALIGNMENT else 16))
            self._offsets[key] = len(self.content)
            self.content += data
        return self._offsets[key]


class Linked:
    """A program, with all that driver.h must know to run it."""

    def __init__(
        self,
        artifact: Artifact,
        arguments: Sequence[int],
        others: Mapping[int, Place],
        variables: Mapping[str, int],
        constants: Constants,
    ) -> None:
        """Links a step. `arguments` are the operands in the caller's arrays, and `others` places the other inputs."""
        state_bytes = artifact.target.weight_bytes + artifact.target.state_bytes
        graph, plan, values = artifact.lowered.graph, artifact.memory, rom_constants(artifact)
        self.micro_batches = artifact.micro_batches
        self.strides = [type.nbytes for type in graph.types(arguments)]
        self.replica_offset, self.replica_bytes = state_bytes + plan.shared_bytes, plan.replica_bytes
        self.arena_bytes = self.replica_offset + plan.replica_bytes * artifact.choices.replicas

        starts = {host.SHARED: Place(Region.ARENA, state_bytes), host.REPLICA: Place(Region.REPLICA, 0)}
        for x, region in plan.regions.items():
            if x in arguments:
                starts[region] = Place(Region.FIRST_ARGUMENT + arguments.index(x), 0)
            elif graph.operands[x].storage is Storage.VARIABLE:
                starts[region] = Place(Region.VARIABLES, variables[graph.operands[x].name])
            else:
                starts[region] = (
                    others[x] if x in others else Place(Region.CONSTANTS, constants.add(values[x]))
                )
        self._places = {
            x: Place(int(starts[region].region), starts[region].offset + offset)
            for x, (region, offset) in plan.places.items()
        }
        context = artifact.lowered.contexts["native"]
        assert isinstance(context, NativeContext)
        running = [each for each in graph.operations if each.op.has_kernel]
        memory = Memory(graph, self._places, Region.FIRST_ARGUMENT + len(arguments), Variables({}))
        self.words: Array = np.array(context.generate(graph, running, memory).words)

    def offset_in_arena(self, operand: int) -> int:
        region, offset = self._places[operand]
        return offset + (self.replica_offset if region == Region.REPLICA else 0)
