"""onert_train with an adapter on every linear layer of a GGUF file's blocks."""

from __future__ import annotations

import onert_train as ot

from ..job import Job, Step
from ..workloads import LORA_ALPHA, LORA_LEARNING_RATE, LORA_RANK


def build(job: Job, memory_limit: str | None = None) -> Step:
    *x, y = job.load_arrays()
    model = ot.load(job.model, shapes=[each.shape for each in x])
    trainer = ot.Trainer(
        ot.add_lora(model, rank=LORA_RANK, alpha=LORA_ALPHA),
        loss=ot.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_label=-1),
        optimizer=ot.optimizers.Adam(LORA_LEARNING_RATE),
        batch_size=job.batch,
        threads=job.threads,
        memory_limit=memory_limit,
    )
    return lambda: trainer.step(x, y)
