"""The frameworks, and how to run a job in a process of theirs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from .job import Job
from .network import BenchmarkError

ROOT = Path(__file__).resolve().parents[2]
OURS = "onert_train"
NOT_INSTALLED = 3

# Imports the runner, which also warms the caches that the time to the first step would otherwise depend on.
_PROBE = f"""
import importlib, importlib.metadata as metadata, sys
try:
    version = metadata.version(sys.argv[1])
except metadata.PackageNotFoundError:
    if sys.argv[1] != "onert-train":
        sys.exit({NOT_INSTALLED})
    version = "(checkout)"
importlib.import_module(sys.argv[2])
print(version)
"""


def environment(**variables: str) -> dict[str, str]:
    return {**os.environ, "JAX_PLATFORMS": "cpu", **variables}


def thread_variables(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUM_THREADS"), str(threads))


class Framework(NamedTuple):
    name: str
    distribution: str
    runner: str  # A module of `runners`.
    converts: bool = False  # Its runner has a `convert`, for work that a device would not do.
    python: str = sys.executable

    def version(self) -> str | None:
        """Returns the version, or None if it is not installed."""
        process = self._python("-c", _PROBE, self.distribution, f"{__package__}.runners.{self.runner}")
        return None if process.returncode == NOT_INSTALLED else self._output(process).split()[-1]

    def convert(self, job: Job) -> Any:
        process = self._python(*self.command("convert", job)[1:], **thread_variables(job.threads))
        return json.loads(self._output(process))

    def command(self, action: str, job: Job) -> list[str]:
        """Starts a worker. The time to its first step counts from this call."""
        arguments = (action, self.runner, json.dumps(job), repr(time.monotonic()))
        return [self.python, "-m", f"{__package__}.worker", *arguments]

    def _python(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.python, *arguments],
                cwd=ROOT,
                env=environment(**variables),
                capture_output=True,
                text=True,
            )
        except OSError as error:
            raise BenchmarkError(f"cannot start {self.python} for {self.name}: {error.strerror}") from None

    def _output(self, process: subprocess.CompletedProcess[str]) -> str:
        if process.returncode:
            raise BenchmarkError(f"{self.name} ended with status {process.returncode}:\n{process.stderr}")
        return process.stdout


FRAMEWORKS = {
    framework.name: framework
    for framework in (
        Framework(OURS, "onert-train", "with_onert_train"),
        Framework("pytorch", "torch", "with_pytorch"),
        Framework("onert", "onert", "with_onert"),
        Framework("ort", "onnxruntime-training-cpu", "with_ort", converts=True),
        Framework("jax", "jax", "with_jax"),
    )
}
# PyTorch's two ways to run the models that are exported from it.
EAGER = Framework("eager", "torch", "exported")
COMPILED = Framework("compiled", "torch", "compiled")
PEERS = [name for name in FRAMEWORKS if name != OURS]
