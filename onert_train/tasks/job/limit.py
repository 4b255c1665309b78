"""A job's limit on the whole process: in force from its start, measured once its data is read, and accounted for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from onert_train.compiler.memory.limit import measured, refuse_jax
from onert_train.compiler.target import MemoryLimit
from onert_train.files.resident import evict_finished_code, limiting, peak_resident_bytes, postponed_bytes
from onert_train.ir.text import size
from onert_train.tasks.job.job import Job

Outcome = TypeVar("Outcome")


def keep(job: Job, run: Callable[[Job], Outcome]) -> Outcome:
    """Runs a job within its limit."""
    with limited(job):
        return run(job)


@contextmanager
def limited(job: Job) -> Iterator[None]:
    if job.options.memory_limit is not None:
        refuse_jax()
        job.earlier_peak = peak_resident_bytes()
        import numpy.random  # noqa: F401 (it loads OpenSSL, most of which can then go before the data comes)

        evict_finished_code()
    with limiting(job.options.memory_limit):
        yield


def settle(job: Job) -> None:
    """Measures once for all the job's steps, so that the figure in a refusal serves every later stage too."""
    if (nbytes := job.options.memory_limit) is not None:
        job.limit = measured(MemoryLimit(nbytes, peak=max(_own_peak(job), postponed_bytes())))


def state_peak(job: Job) -> None:
    if (nbytes := job.options.memory_limit) is not None and (peak := _own_peak(job)):
        job.fact("Peak", f"{size(peak)} for the whole process, of {size(nbytes)}")
        if peak > nbytes:
            job.caution("The run took more than `memory_limit`. Give a limit that is lower by the excess.")


def _own_peak(job: Job) -> int:
    """Returns 0 if the process's peak is still the one from before the job."""
    return peak if (peak := peak_resident_bytes()) > job.earlier_peak else 0
