"""The process in which one framework runs one job. It imports no other framework."""

from __future__ import annotations

import json
import os
import resource
import sys
import time
from importlib import import_module
from pathlib import Path
from types import ModuleType

from .job import Job, Measurement

MIN_TIMED_STEPS = 3
# Keeps the list of times out of the peak memory.
MAX_TIMED_STEPS = 20_000


def status_mib(key: str) -> float:
    """One of Linux's figures for this process."""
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


def measure(runner: ModuleType, job: Job, started: float) -> Measurement:
    step = runner.build(job)
    losses = [step()]
    first_step_s = time.monotonic() - started
    losses += [step() for _ in range(job.checked_steps - 1)]
    times: list[float] = []
    deadline = time.perf_counter() + job.seconds
    while len(times) < MIN_TIMED_STEPS or (time.perf_counter() < deadline and len(times) < MAX_TIMED_STEPS):
        before = time.perf_counter()
        step()
        times.append(time.perf_counter() - before)
    median = sorted(times)[len(times) // 2]
    return Measurement(losses, 1e3 * median, len(times), peak_resident_mib(), first_step_s)


def main(action: str, module: str, job_json: str, started: str) -> None:
    """`started` is the parent's `time.monotonic()`, a clock that all processes share."""
    job = Job(*json.loads(job_json))
    keep_to_cores(job.threads)
    runner = import_module(f".runners.{module}", __package__)
    answer = measure(runner, job, float(started)) if action == "measure" else runner.convert(job)
    # Frameworks print too, so the answer goes to a file.
    (job.folder / "answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
