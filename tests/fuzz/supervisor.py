"""Keeps a worker under caps on time and memory, and starts another when one dies."""

import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.fuzz import sanitizers

MEMORY_MIB = 2048
SECONDS = 20  # Of the processor's time, so that a busy machine makes no findings.
_PATIENCE = 10  # A worker that only waits is given this many times as long.


class Supervisor:
    def __init__(self, sanitize=False, seconds=SECONDS):
        self._command = [sys.executable, "-m", "tests.fuzz.worker", str(MEMORY_MIB)]
        self._environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        if sanitize:
            self._command.append(str(sanitizers.build()))
            self._environment |= sanitizers.environment(MEMORY_MIB // 4)
        self._seconds, self._process = seconds, None

    def run(self, target, path):
        """The outcome: "clean", "refused" or "finding", with its kind."""
        if self._process is None:
            self._start()
        self._log.truncate(0)
        print(json.dumps([target, str(path)]), file=self._process.stdin, flush=True)
        if (broken := self._broken_cap(self._seconds)) is None and (line := self._process.stdout.readline()):
            return json.loads(line)
        if broken:
            self._process.send_signal(signal.SIGUSR1)  # It writes where it is.
            time.sleep(0.3)
        else:
            broken = f"exit status {self._process.wait()}"
        log = self.close()
        place = re.search(r"SUMMARY: (.*)", log) or re.search(r'onert_train/(\S+)", line \d+ (in \w+)', log)
        kind = " ".join([broken, *(place.groups() if place else ())])
        return {"outcome": "finding", "kind": kind, "detail": log[:3000], "native": False}

    def close(self):
        """Ends the worker, and returns what it wrote during its last case."""
        if self._process is None:
            return ""
        with self._process, self._log:
            self._process.kill()
            self._process = None
            self._log.seek(0)
            return self._log.read().decode(errors="replace")

    def _start(self):
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as the worker)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        root = Path(__file__).parents[2]
        self._process = subprocess.Popen(self._command, cwd=root, env=self._environment, text=True, **pipes)
        if self._broken_cap(SECONDS) or not self._process.stdout.readline():
            raise RuntimeError(f"the worker did not start:\n{self.close()}")

    def _usage(self):
        """Seconds of the processor, and resident MiB."""
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        ticks, pages = int(fields[11]) + int(fields[12]), int(fields[21])
        return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") >> 20

    def _broken_cap(self, cap):
        """Waits for an answer."""
        before, deadline = self._usage()[0], time.monotonic() + _PATIENCE * cap
        while not select.select([self._process.stdout], [], [], 0.05)[0]:
            seconds, resident = self._usage()
            if resident > MEMORY_MIB:
                return "memory cap"
            if seconds - before > cap or time.monotonic() > deadline:
                return "timeout"
        return None
