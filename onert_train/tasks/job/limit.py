"""A job's limit on the whole process: the user's, or else the device's if the job would not fit that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import TypeVar
from warnings import warn

from onert_train.backends.machine import free_bytes
from onert_train.compiler.memory import room
from onert_train.compiler.memory.limit import (
    held_later,
    measured,
    refuse_jax,
    steadied,
    with_head_fit,
    with_merging,
    with_work,
)
from onert_train.compiler.target import MemoryLimit
from onert_train.files.resident import (
    evict_finished_code,
    give_back,
    keep_heap_small,
    limit_refused,
    limiting,
    mapped_bytes,
    peak_resident_bytes,
    postponed_bytes,
    resident_bytes,
)
from onert_train.formats.exporting.editor import KERNEL
from onert_train.ir import FLOAT32
from onert_train.ir.errors import LimitError, UnboundedError
from onert_train.ir.text import size
from onert_train.model.model import Model
from onert_train.tasks.job.job import Job

Outcome = TypeVar("Outcome")

_ROOMY = 2**31  # With so many bytes free, the readers of data need not count theirs.
_SHARES = "memory limit and what was held"  # Checkpoints store this key.


def keep(job: Job, run: Callable[[Job], Outcome]) -> Outcome:
    """Runs a job within its limit. Until it commits, `run` may be stopped and called again with a fresh job."""
    if room.is_watched():  # A command around this job keeps it.
        return run(job)
    if (nbytes := job.options.memory_limit) is not None:
        return _limited(job, run, nbytes)
    free = free_bytes()
    if (earlier := _resumed_limit(job)) and earlier.is_devices and earlier.nbytes <= free < inf:
        return _within_device(job, run, earlier.nbytes, free, "the run that is resumed had little memory")
    try:
        with room.watching(free), limiting(int(free) if free < _ROOMY else None):
            return _attempt(job, run, None)
    except (room.OutOfRoom, LimitError) as error:
        if job.attempts.is_committed:
            raise
        needed = size(error.smallest_bytes)
    cause = f"this job would take about {needed}, and the device has {size(int(free))} free"
    give_back()
    nbytes = room.steady_limit(int(free), resident_bytes() - mapped_bytes())
    return _within_device(job, run, nbytes, free, cause)


def _within_device(job: Job, run: Callable[[Job], Outcome], nbytes: int, free: float, cause: str) -> Outcome:
    warn(f"{cause}. It goes on under a limit, which is slower; `memory_limit` sets another", stacklevel=4)
    job.attempts.has_devices_limit = True
    while True:
        try:
            return _limited(job, run, nbytes)
        except LimitError as error:
            # A limit counts the libraries' code too, which the system can drop before it kills.
            most = free_bytes(with_swap=True) + mapped_bytes()
            if not nbytes < error.smallest_bytes <= most or job.attempts.is_committed:
                error.add_note(
                    f"The device has {size(int(free))} free. Free more, or give a limit to try anyway."
                )
                raise
            nbytes = error.smallest_bytes
        except UnboundedError:
            if job.attempts.is_committed:
                raise
            break
    warn("no limit can be kept with JAX, control flow or `minmax`, so the job has none", stacklevel=4)
    job.attempts.has_devices_limit = False
    with room.watching(inf):
        return _attempt(job, run, None)


def _limited(job: Job, run: Callable[[Job], Outcome], nbytes: int) -> Outcome:
    refuse_jax()
    keep_heap_small()
    job.attempts.earlier_peak = peak_resident_bytes()
    import numpy.random  # noqa: F401 (it loads OpenSSL, most of which can then go before the data comes)

    evict_finished_code()
    with room.watching(inf), limiting(nbytes):
        return _attempt(job, run, nbytes)


def _attempt(job: Job, run: Callable[[Job], Outcome], nbytes: int | None) -> Outcome:
    if job.attempts.told:
        give_back()
    options = job.options
    if nbytes is not None:
        options = replace(options, given={**options.given, "memory_limit": nbytes}, memory_limit=nbytes)
    fresh = replace(job, options=options, facts=[], cautions=[], memo={})
    try:
        return run(fresh)
    finally:
        job.attempts.told |= {*fresh.facts, *fresh.cautions}


def settle(job: Job, model: Model | None = None, samples: int = 0) -> None:
    """Measures once for all the job's steps, so that the figure in a refusal serves every later stage too."""
    options = job.options
    later = held_later(samples, bool(options.report), bool(options.trace or options.minmax))
    room.note_held(later)
    if (nbytes := job.options.memory_limit) is not None:
        if samples and options.minmax:
            raise UnboundedError(
                "`memory_limit` cannot be kept with `minmax`, which holds every step's ranges. Leave one out."
            )
        peak = max(_own_peak(job), postponed_bytes())
        limit = measured(MemoryLimit(nbytes, peak=peak, is_devices=job.attempts.has_devices_limit))
        job.limit = steadied(limit._replace(held=(limit.held or 0) + later), _resumed_limit(job))
        if model is not None and (values := new_kernel_values(model)):
            job.limit = with_head_fit(job.limit, model.graph, FLOAT32.itemsize * values)
        if model is not None and model.is_adapted and options.export:
            from onert_train.adapt.lora import largest_kernel

            job.limit = with_merging(job.limit, model.graph, largest_kernel(model))
    elif postponed_bytes():
        raise room.OutOfRoom(postponed_bytes())


def new_kernel_values(model: Model) -> int:
    """Counts the values of a new head's largest kernel."""
    new = (x for x in model.graph.operands if x.name in model.added and x.name.startswith(KERNEL))
    return max((x.type.size for x in new), default=0)


def require(job: Job, nbytes: int, cause: str) -> None:
    """Refuses a limit without room for work that is not planned, and takes at most so much."""
    settle(job)
    if job.limit and (limit := with_work(job.limit, nbytes, cause)).peak > limit.nbytes:
        raise limit_refused(limit.nbytes, limit.peak, limit.peak_cause or "opening the model took that much")


def commit(job: Job) -> None:
    """Marks the point from which starting again would lose work."""
    job.attempts.is_committed = True
    room.commit()


def to_remember(job: Job) -> dict[str, str]:
    """Returns what a checkpoint keeps, so that a resumed run gets the same plan although memory has drifted."""
    limit = job.limit
    return {_SHARES: f"{limit.nbytes} {limit.held} {limit.is_devices:d}"} if limit else {}


def _resumed_limit(job: Job) -> MemoryLimit | None:
    match job.resumed_choices.get(_SHARES, "").split():
        case [nbytes, held, is_devices] if (nbytes + held).isdecimal() and len(nbytes + held) < 40:
            return MemoryLimit(int(nbytes), int(held), is_devices=is_devices == "1")
    return None


def state_peak(job: Job) -> None:
    if (nbytes := job.options.memory_limit) is not None and (peak := _own_peak(job)):
        job.fact("Peak", f"{size(peak)} for the whole process, of {size(nbytes)}")
        if peak > nbytes:
            job.caution("The run took more than `memory_limit`. Give a limit that is lower by the excess.")


def _own_peak(job: Job) -> int:
    """Returns 0 if the process's peak is still the one from before the job."""
    return peak if (peak := peak_resident_bytes()) > job.attempts.earlier_peak else 0
