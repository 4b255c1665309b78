"""A whole job on the folder's photographs, with the job's budget as its memory limit, and then further steps."""

from __future__ import annotations

import numpy as np

import onert_train as ot

from ..job import Job, Step
from ..workloads import LEARNING_RATE


def build(job: Job) -> Step:
    trainer = ot.finetune(
        job.model,
        job.folder / "photographs",
        new_head=True,
        trainable="all",
        scale=1 / 255,
        learning_rate=LEARNING_RATE,
        batch_size=job.batch,
        epochs=1,
        threads=job.threads,
        memory_limit=job.budget,
        export=job.folder / "tuned.tflite",
        force=True,
        progress=False,
    ).trainer
    # One image stands for all, since a limit does not cover the caller's arrays.
    image = job.load_arrays()[0][0].copy()
    x, y = np.broadcast_to(image, (job.batch, *image.shape)), np.arange(job.batch) % 2
    return lambda: trainer.step(x, y)
