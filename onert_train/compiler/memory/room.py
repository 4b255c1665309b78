"""Notices, as steps are compiled, that a run without a limit would not fit the device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

from onert_train.compiler.memory.limit import MIB, likely_peak
from onert_train.compiler.target import Target
from onert_train.files.resident import mapped_bytes, resident_bytes
from onert_train.ir import Graph

_MARGIN = 0.1  # For the estimate's error, and the system's page tables.
_OWN_BYTES = 64 * MIB  # What the process holds or maps beyond this is data, or its caller's.


class OutOfRoom(Exception):
    """The run would take more than the device has free. It has not taken that yet."""

    def __init__(self, smallest_bytes: int) -> None:
        self.smallest_bytes = smallest_bytes


@dataclass
class _Room:
    nbytes: float
    held: int = 0  # Before any trainer. Until that is known, the process is measured at each check.
    taken: int = 0
    is_committed: bool = False


_room = ContextVar[_Room | None]("room", default=None)


@contextmanager
def watching(nbytes: float) -> Iterator[None]:
    """Has compilations within the block raise `OutOfRoom`, until `commit`."""
    token = _room.set(_Room(nbytes))
    try:
        yield
    finally:
        _room.reset(token)


def is_watched() -> bool:
    return _room.get() is not None


def note_held(later: int) -> None:
    if (room := _room.get()) and room.nbytes < inf:
        room.held = _held() + later


def _held() -> int:
    """Leaves out mapped data, which the system drops when it needs the room."""
    return resident_bytes() - max(mapped_bytes() - _OWN_BYTES, 0)


def commit() -> None:
    """Ends the checks, since starting again would lose work from now on."""
    if room := _room.get():
        room.is_committed = True


def require_room(target: Target, graph: Graph, step_bytes: int) -> None:
    if (room := _room.get()) and room.nbytes < inf and not room.is_committed:
        held = room.held or _held()
        peak = likely_peak(target, graph, held, step_bytes)
        room.taken = max(room.taken, peak + int(_MARGIN * (peak - max(held - _OWN_BYTES, 0))))
        if room.taken > room.nbytes:
            raise OutOfRoom(peak)


def spare_bytes() -> float:
    """Returns what the device has beyond the run's needs, for what might as well be on disk."""
    room = _room.get()
    return inf if room is None else max(room.nbytes - room.taken, 0)


def steady_limit(free: int, held: int) -> int:
    """Rounds down by at most a quarter of what is not `held` yet, so that a drift seldom changes a run."""
    step = max(1 << max(max(free - held, 0).bit_length() - 3, 0), MIB)
    return max(free // step * step, MIB)
