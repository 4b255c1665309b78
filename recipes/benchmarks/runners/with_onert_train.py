"""onert_train, through its public interface and with its defaults."""

from __future__ import annotations

import onert_train as ot

from ..job import Job, Step
from ..workloads import LEARNING_RATE


def build(job: Job) -> Step:
    *x, y = job.load_arrays()
    trainer = ot.Trainer(
        ot.load(job.model),
        loss=job.loss,
        optimizer=ot.optimizers.Adam(LEARNING_RATE),
        batch_size=len(y),
        trainable="all" if job.last is None else f"last:{job.last}",
        threads=job.threads,
    )
    return lambda: trainer.step(x, y)
