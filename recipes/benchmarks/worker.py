"""The process in which one framework runs one job. It imports no other framework."""

from __future__ import annotations

import json
import os
import resource
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

from .job import Job, Measurement

# Keeps the list of times out of the peak memory.
MAX_STEPS_IN_A_TURN = 2_000


def status_mib(key: str) -> float:
    """Returns one of Linux's figures for this process."""
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) / 2**10


def keep_to_cores(count: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        # XLA has no thread setting, and sizes its pool by this. All get the same cores.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def peak_resident_mib() -> float:
    if sys.platform == "linux":
        # getrusage would give the parent's peak, if that is higher: Linux carries it across exec.
        return status_mib("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(runner: ModuleType, job: Job, started: float) -> Iterator[Measurement]:
    """Yields the figures after the checked steps, and after each turn, whose seconds a line of input gives."""
    step = runner.build(job)
    losses = [step()]
    first_step_s = time.monotonic() - started
    losses += [step() for _ in range(job.checked_steps - 1)]
    yield Measurement(losses, 0.0, 0, peak_resident_mib(), first_step_s)
    times: list[float] = []
    for line in sys.stdin:
        deadline = time.perf_counter() + float(line)
        for _ in range(MAX_STEPS_IN_A_TURN):
            before = time.perf_counter()
            step()
            times.append(time.perf_counter() - before)
            if time.perf_counter() >= deadline:
                break
        yield Measurement(
            losses, 1e3 * sorted(times)[len(times) // 2], len(times), peak_resident_mib(), first_step_s
        )


def main(action: str, module: str, job_json: str, started: str) -> None:
    """Runs a job. `started` is the parent's `time.monotonic()`, a clock that all processes share."""
    # Frameworks print too, so all but the answers goes to stderr.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job = Job(*json.loads(job_json))
    keep_to_cores(job.threads)
    runner = import_module(f".runners.{module}", __package__)
    for answer in measure(runner, job, float(started)) if action == "measure" else [runner.convert(job)]:
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
