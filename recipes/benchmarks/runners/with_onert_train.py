"""onert_train, through its public interface and with its defaults."""

from __future__ import annotations

import onert_train as ot

from ..job import Job, Step
from ..workloads import LEARNING_RATE


def trainer_for(model: ot.Model, job: Job, batch: int) -> ot.Trainer:
    return ot.Trainer(
        model,
        loss=job.loss,
        optimizer=ot.optimizers.Adam(LEARNING_RATE),
        batch_size=batch,
        trainable="all" if job.last is None else f"last:{job.last}",
        threads=job.threads,
        memory_budget=job.budget,
        batch_norm=job.batch_norm,
    )


def build(job: Job) -> Step:
    *x, y = job.load_arrays()
    trainer = trainer_for(ot.load(job.model), job, len(y))
    return lambda: trainer.step(x, y)
