"""Assembles commands into a program: gives each its threads, and puts barriers where memory needs them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from onert_train.backends.contract import Team
from onert_train.backends.memory import Memory
from onert_train.backends.native import library
from onert_train.backends.native.commands import ELEMENT_BYTES, Command, integers
from onert_train.ir import Graph, Stage
from onert_train.ir.errors import NonFiniteError, OptionError
from onert_train.ops.indexing import out_of_range

# These follow runtime.h.
SECTIONS = (Stage.PROLOGUE, Stage.BODY, Stage.EPILOGUE, Stage.UPDATE)
ALL_THREADS, NO_REGION = -1, -1
NOT_FINITE, NO_THREADS, OUT_OF_RANGE = 1, 2, 3
HEADER_WORDS = 4 + len(SECTIONS)
KERNEL_WORD = 1  # In a command.
Lookup = ctypes.c_int64 * 2

# Below this, a barrier and moving the data between cores cost more than sharing saves.
SHARED_WORK = 8192
# A needless barrier now and then keeps the search for hazards short.
MAX_PENDING = 48


# A region, the start and the end in it, and whether they are written.
Access: TypeAlias = tuple[int, int, int, bool]


class Scheduler:
    """Tracks what the threads may still be doing since the last barrier."""

    def __init__(self, threads: int) -> None:
        self._pending: dict[int, list[tuple[int, Access]]] = {}  # By region, each with its thread.
        self._count = 0
        self._loads = [0] * threads

    def place(self, accesses: list[Access], work: int) -> tuple[int, bool]:
        """Returns the thread for the next command, and whether a barrier must precede it."""
        rivals = {
            thread
            for region, start, end, writes in accesses
            for thread, (_, other_start, other_end, other_writes) in self._pending.get(region, ())
            if start < other_end and other_start < end and (writes or other_writes)
        }
        shared = work >= SHARED_WORK
        # A small command needs no barrier if it can follow, on the same thread, all that it depends on.
        follows = not shared and len(rivals) == 1 and ALL_THREADS not in rivals
        barrier = (bool(rivals) and not follows) or self._count > MAX_PENDING
        if barrier:
            self._pending, self._count, self._loads = {}, 0, [0] * len(self._loads)
        thread = ALL_THREADS
        if not shared:
            thread = rivals.pop() if follows else self._loads.index(min(self._loads))
            self._loads[thread] += work
        for access in accesses:
            self._pending.setdefault(access[0], []).append((thread, access))
        self._count += len(accesses)
        return thread, barrier


def _accesses(command: Command, graph: Graph, memory: Memory) -> list[Access]:
    accesses = []
    for position, tensor in enumerate(command.tensors):
        if tensor is not None:
            region, start = memory.places[tensor[0]]
            end = start + graph.operands[tensor[0]].type.nbytes
            accesses.append((region, start, end, position < command.writes))
    return accesses


def _encode(commands: Sequence[Command], threads: int, graph: Graph, memory: Memory) -> bytes:
    kernels, scheduler, parts = library.load().kernels, Scheduler(threads), []
    for command in commands:
        thread, barrier = 0, False
        if threads > 1:
            thread, barrier = scheduler.place(_accesses(command, graph, memory), command.work)
        words = [0, kernels[command.kernel], thread, barrier, len(command.tensors)]
        for tensor in command.tensors:
            if tensor is None:
                words += NO_REGION, 0
            else:
                region, offset = memory.places[tensor[0]]
                words += region, offset + tensor[1] * ELEMENT_BYTES
        words[0] = len(words) + len(command.parameters) // 8
        parts += [integers(*words), command.parameters]
    return b"".join(parts)


def command_starts(words: Sequence[int]) -> Iterator[int]:
    """Returns where each command begins in a program's words."""
    at = HEADER_WORDS
    while at < len(words):
        yield at
        at += words[at]


class Program:
    """A `struct ot_program`, bound to the table of regions that it runs on."""

    def __init__(
        self,
        sections: Mapping[Stage, Sequence[Command]],
        graph: Graph,
        memory: Memory,
        team: Team,
        isa: library.Isa,
    ) -> None:
        encoded = [_encode(sections[stage], team.threads_for(stage), graph, memory) for stage in SECTIONS]
        starts = accumulate((len(section) // 8 for section in encoded), initial=0)
        self._threads = team.threads
        header = integers(isa.number, team.threads, team.lanes, *starts)
        self.words = np.frombuffer(b"".join([header, *encoded]), np.int64)
        self._memory = memory  # Keeps the table and the regions alive.
        self._addresses = self.words.ctypes.data, memory.table.ctypes.data
        self._run = library.load().run

    def __call__(self, micro_batches: range) -> None:
        lookup = Lookup()
        status = self._run(*self._addresses, micro_batches.start, micro_batches.stop, lookup)
        if status == OUT_OF_RANGE:
            raise out_of_range(lookup[0], lookup[1])
        if status == NOT_FINITE:
            raise NonFiniteError
        if status == NO_THREADS:
            raise OptionError(f"the system refused to start {self._threads} threads; ask for fewer")
