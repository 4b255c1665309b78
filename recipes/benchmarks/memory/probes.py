"""Trainers in processes of their own, so that each has its own peak, and yet they can take turns."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from ..frameworks import ROOT, environment, thread_variables
from ..job import Job
from ..network import BenchmarkError
from ..run import write_job
from ..turns import median_seconds
from ..workloads import Workload
from .server import OUR_RUNNER, Reading


class Probe:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._process, self._log = process, log
        self.readings: list[Reading] = []

    def step(self, count: int = 1) -> Reading:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"%d\n" % count)
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            self._log.seek(0)
            raise BenchmarkError(
                f"a trainer ended with status {status}:\n{self._log.read().decode(errors='replace')}"
            )
        self.readings.append(Reading(*json.loads(line)))
        return self.readings[-1]


@contextmanager
def probe(job: Job, runner: str = OUR_RUNNER) -> Iterator[Probe]:
    """Starts a process, which gets ready while the caller goes on."""
    with (
        TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.server", runner, json.dumps(job)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=ROOT,
            env=environment(**thread_variables(job.threads)),
        ) as process,
    ):
        try:
            yield Probe(process, log)
        finally:
            process.kill()


@contextmanager
def probes(jobs: Sequence[Job], runner: str = OUR_RUNNER) -> Iterator[list[Probe]]:
    with ExitStack() as stack:
        yield [stack.enter_context(probe(job, runner)) for job in jobs]


def step_ms(started: Sequence[Probe], seconds: float) -> list[float]:
    """Returns the median step of each, after a first that is not timed."""
    for each in started:
        if not each.readings:
            each.step()
    return [
        1e3 * median for median in median_seconds([each.step for each in started], seconds, least_rounds=2)
    ]


@contextmanager
def job_for(workload: Workload, model: Path, threads: int) -> Iterator[Job]:
    with TemporaryDirectory() as scratch:
        job = Job(str(model), scratch, workload.last, threads, 0)
        write_job(job, workload.batch)
        yield job
