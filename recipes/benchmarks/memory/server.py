"""A process that holds one trainer. For each line of its input it takes so many steps, and gives a reading."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from ..job import Job
from ..worker import keep_to_cores, status_mib

OUR_RUNNER = "with_onert_train"


class Reading(NamedTuple):
    loss: float
    resident_mib: float
    peak_mib: float
    # The rest is known for onert_train only.
    before_mib: float = 0.0  # Resident with the model loaded and the batch in hand, but no trainer.
    planned_mib: float = 0.0


def _read(loss: float, *more: float) -> Reading:
    return Reading(loss, status_mib("VmRSS"), status_mib("VmHWM"), *more)


def _ours(job: Job) -> Callable[[], Reading]:
    import onert_train as ot
    from onert_train.backends.registry import load_backends

    from ..runners.with_onert_train import trainer_for

    (*x, y), model = job.load_arrays(), ot.load(job.model)
    load_backends(None)  # Their modules are imported only when needed.
    before = status_mib("VmRSS")
    trainer = trainer_for(model, job, len(y))
    return lambda: _read(trainer.step(x, y), before, trainer.plan.peak_bytes / 2**20)


def _peer(runner: str, job: Job) -> Callable[[], Reading]:
    step = import_module(f"..runners.{runner}", __package__).build(job)
    return lambda: _read(step())


def main(runner: str, job_json: str) -> None:
    # Frameworks print too, so all but the readings goes to stderr.
    readings = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    job = Job(*json.loads(job_json))
    keep_to_cores(job.threads)
    step = _ours(job) if runner == OUR_RUNNER else _peer(runner, job)
    for line in sys.stdin:
        for _ in range(int(line)):
            reading = step()
        print(json.dumps(reading), file=readings, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
