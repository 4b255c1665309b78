"""The target of a compilation."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from onert_train.backends.contract import Backend
from onert_train.backends.machine import control_groups
from onert_train.backends.memory import Space
from onert_train.backends.registry import canonical_name, load_backend, load_backends
from onert_train.compiler.observer import Observer
from onert_train.ir import Graph
from onert_train.ir.arguments import parse_size, whole_number
from onert_train.ir.errors import OptionError
from onert_train.model.metadata import warn

MAX_THREADS = 256
_MOST_THREADS_IN_LIMIT = 8  # Each takes memory.
PRECISIONS = ("float32", "bf16")
EXECUTORS = ("linear", "dataflow", "parallel")
PLANNERS = ("wic", "firstfit", "bump", "squeeze")


class MemoryLimit(NamedTuple):
    """A bound on the whole process's resident memory, and its shares. `memory/limit.py` fills those in."""

    nbytes: int
    held: int | None = None  # By the process, apart from mapped files, before any step.
    peak: int = 0  # The most that the run has taken up to then.
    reserved: int = 0
    for_paging: int = 0  # What a paged step has left in the heap, which later steps count too.
    peak_cause: str = ""
    is_devices: bool = False  # Nobody gave it: it follows from the memory that was free.

    @property
    def left(self) -> int:
        """Returns what remains for a step."""
        return self.nbytes - (self.held or 0) - self.reserved


class RuntimeArguments(TypedDict, total=False):
    """The keywords that sessions and trainers share."""

    backends: str | Sequence[str | Backend] | None
    executor: str
    threads: int | None
    placement: Mapping[Any, str] | None
    planner: str
    sequence_limit: int | None
    observers: Sequence[Observer]
    memory_budget: str | int | None
    memory_limit: str | int | None
    precision: str


@dataclass(frozen=True)
class Target:
    """What a graph is compiled for. `parse` fills in what users choose, and the defaults suit this process."""

    backends: Mapping[str, Backend]  # In order of preference.
    executor: str
    threads: int
    placement: Mapping[int | str, str]  # Backends by operator position, operator kind or operation name.
    planner: str
    sequence_limit: int | None
    observers: tuple[Observer, ...]
    memory_budget: int | None  # In bytes.
    memory_limit: MemoryLimit | None = None
    # The bytes of mapped stored weights that a step may hold. It evicts the others as it goes. None keeps all.
    resident_weights: int | None = None
    pads: bool = True  # False if the batch is read where the caller has it, with no room for padding.
    constants_in_rom: bool = False  # They take no memory, and what set-up would make of them lies there too.
    weight_bytes: int = 0  # What the trainable weights take, whether or not a step reads them.
    state_bytes: int = 0  # Likewise for the optimizer's state.
    pages: bool = False  # What does not fit the budget may wait in a scratch file.
    pageable: Mapping[str, int] = field(default_factory=dict)  # The sizes of the variables that may.
    skipped: frozenset[str] = frozenset()  # Passes to leave out, from the pipeline's `OPTIONAL_PASSES`.
    purpose: str = "run"  # Completes the error "the model cannot be ...".

    @staticmethod
    def parse(
        backends: str | Sequence[str | Backend] | None = None,
        executor: str = "linear",
        threads: int | None = None,
        placement: Mapping[Any, str] | None = None,
        planner: str = "wic",
        sequence_limit: int | None = None,
        observers: Sequence[Observer] = (),
        memory_budget: str | int | None = None,
        memory_limit: str | int | MemoryLimit | None = None,
        precision: str = "float32",
        **unknown: object,
    ) -> Target:
        if unknown:
            raise OptionError(f"there is no argument {next(iter(unknown))!r}")
        if not isinstance(observers, Iterable) or not all(isinstance(each, Observer) for each in observers):
            raise OptionError(f"observers must be a list of ot.observers.Observer, but is {observers!r}")
        loaded = load_backends(backends)
        placed = _placement(placement, loaded)
        if _one_of("precision", precision, PRECISIONS) == "bf16":
            loaded = _in_bfloat16(loaded)
        return Target(
            placement=placed,
            backends=loaded,
            executor=_one_of("executor", executor, EXECUTORS),
            threads=min(usable_cores(), MAX_THREADS if memory_limit is None else _MOST_THREADS_IN_LIMIT)
            if threads is None
            else whole_number("threads", threads, 1, MAX_THREADS),
            planner=_one_of("planner", planner, PLANNERS),
            sequence_limit=None
            if sequence_limit is None
            else whole_number("sequence_limit", sequence_limit, 1),
            observers=tuple(observers),
            memory_budget=None if memory_budget is None else parse_size(memory_budget),
            memory_limit=memory_limit
            if isinstance(memory_limit, MemoryLimit | None)
            else MemoryLimit(parse_size(memory_limit, "memory_limit")),
        )

    @property
    def is_watched(self) -> bool:
        return any(observer.watches_layers for observer in self.observers)

    @property
    def shows_values(self) -> bool:
        return any(observer.needs_values for observer in self.observers)

    @property
    def allows_whole_steps(self) -> bool:
        """Tells whether a backend may be handed the whole body as one kernel."""
        return self.executor == "linear" and self.sequence_limit is None and not self.is_watched

    @property
    def stages_inputs(self) -> bool:
        """Tells whether a batch is read one micro-batch for each replica at a time, and never held whole."""
        return self.memory_budget is not None

    @property
    def spaces(self) -> dict[str, Space]:
        return {backend.space.name: backend.space for backend in self.backends.values() if backend.space}

    def space_of(self, backend: str) -> str:
        space = self.backends[backend].space
        return "" if space is None else space.name

    def show(self, stage: str, graph: Graph) -> Graph:
        for observer in self.observers:
            observer.on_compile(stage, graph)
        return graph


def _one_of(role: str, name: object, choices: Collection[str]) -> str:
    if not isinstance(name, str) or name.lower() not in choices:
        raise OptionError(f"there is no {role} {name!r}; choose from {', '.join(choices)}")
    return name.lower()


def _in_bfloat16(backends: Mapping[str, Backend]) -> dict[str, Backend]:
    rounding = {name: found for name, backend in backends.items() if (found := backend.in_bfloat16())}
    if not rounding:
        warn(
            "precision bf16 needs the native backend on a CPU with AVX512-BF16 or Arm's BF16 extension. "
            "Here it would only be slower, so this run computes in float32"
        )
    return {**backends, **rounding}


def _placement(given: Mapping[Any, str] | None, backends: dict[str, Backend]) -> dict[int | str, str]:
    """Adds the backends that only the placement names to `backends`, last."""
    if not isinstance(given, Mapping | None):
        raise OptionError(
            f"placement must be a dictionary such as {{'CONV_2D': 'xla', 3: 'native'}}, not {given!r}"
        )
    placement: dict[int | str, str] = {}
    for key, spec in (given or {}).items():
        name = canonical_name(spec) if isinstance(spec, str) else ""
        if name not in backends or ":" in spec:
            backend = load_backend(spec)
            name = backend.name
            if vars(backends.setdefault(name, backend)) != vars(backend):
                raise OptionError(f"{name} is named both as {spec!r} and with another option; choose one")
        placement[int(key) if isinstance(key, Integral) else key] = name
    return placement


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores to keep busy. Threads beyond a container's quota would spend it on waiting."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return max(int(min([_fastest_team(cores, root), *_quotas(root)])), 1)


def _fastest_team(cores: Collection[int], root: Path) -> int:
    """Leaves out the little cores where that is faster: shares are equal, so the slowest core sets the pace.

    Linux rates each core's speed, and moves busy threads to the fastest.
    """
    try:
        speeds = [
            int((root / f"sys/devices/system/cpu/cpu{core}/cpu_capacity").read_text()) for core in cores
        ]
    except (OSError, ValueError):
        return len(cores)
    return max((count * speed, count) for count, speed in enumerate(sorted(speeds, reverse=True), 1))[1]


def _quotas(root: Path) -> Iterator[float]:
    """Yields, in cores, the limit of the process's control group and of each one above it, in cgroup v2 or v1."""
    for folder, version in control_groups("cpu", root):
        files = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        # A missing file, "max" and -1 all mean that there is no limit.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
            if quota > 0 and period > 0:
                yield quota / period
