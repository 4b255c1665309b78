"""Times several frameworks in short turns, since a machine's speed can double from one second to the next."""

from __future__ import annotations

import json
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile
from time import perf_counter
from typing import IO

from .frameworks import ROOT, Framework, environment, thread_variables
from .job import Job, Measurement
from .network import BenchmarkError

TURNS = 12
MIN_TIMED_STEPS = 3
# One whose single steps outlast a turn stops early, once it has had this many times the job's seconds.
OVERTIME = 4


class Contestant:
    """A framework's process. It is stopped between its turns, so that no idle thread of it spins."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._name, self._process, self._log = name, process, log
        self.seconds = 0.0
        self.latest = self._answer()

    def take_turn(self, seconds: float) -> None:
        assert self._process.stdin
        started = perf_counter()
        self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{seconds}\n".encode())
        self.latest = self._answer()
        self.seconds += perf_counter() - started

    def _answer(self) -> Measurement:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            self._log.seek(0)
            raise BenchmarkError(
                f"{self._name} ended with status {status}:\n{self._log.read().decode(errors='replace')}"
            )
        self._process.send_signal(signal.SIGSTOP)
        return Measurement(*json.loads(line))


@contextmanager
def _started(framework: Framework, job: Job) -> Iterator[Contestant]:
    if framework.converts:
        framework.convert(job)
    command, variables = framework.command("measure", job), environment(**thread_variables(job.threads))
    pipe = subprocess.PIPE
    with (
        TemporaryFile() as log,
        subprocess.Popen(
            command, bufsize=0, stdin=pipe, stdout=pipe, stderr=log, cwd=ROOT, env=variables
        ) as process,
    ):
        try:
            yield Contestant(framework.name, process, log)
        finally:
            process.kill()


def measure_in_turns(frameworks: Sequence[Framework], job: Job) -> dict[str, Measurement]:
    with ExitStack() as stack:
        # One after another, so that each has the machine to itself on the way to its first step.
        contestants = {
            framework.name: stack.enter_context(_started(framework, job)) for framework in frameworks
        }
        for _ in range(TURNS):
            for each in contestants.values():
                if each.latest.timed_steps < MIN_TIMED_STEPS or each.seconds < OVERTIME * job.seconds:
                    each.take_turn(job.seconds / TURNS)
        return {name: each.latest for name, each in contestants.items()}
