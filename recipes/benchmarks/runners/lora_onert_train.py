"""onert_train with an adapter on every dense layer, and otherwise with its defaults."""

from __future__ import annotations

import onert_train as ot

from ..job import Job, Step
from ..workloads import LORA_ALPHA, LORA_LEARNING_RATE, LORA_RANK


def adapted(job: Job) -> ot.Model:
    return ot.add_lora(ot.load(job.model), rank=LORA_RANK, alpha=LORA_ALPHA)


def trainer_for(job: Job) -> ot.Trainer:
    adam = ot.optimizers.Adam(LORA_LEARNING_RATE)
    return ot.Trainer(
        adapted(job),
        loss=job.loss,
        optimizer=adam,
        trainable="new",
        batch_size=job.batch,
        threads=job.threads,
    )


def build(job: Job) -> Step:
    (*x, y), trainer = job.load_arrays(), trainer_for(job)
    return lambda: trainer.step(x, y)
