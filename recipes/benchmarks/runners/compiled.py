"""The same as `exported`, with the model and its loss under torch.compile."""

from __future__ import annotations

import torch

from ..job import Job, Step
from .exported import objective
from .with_pytorch import adam_step, use_threads


def build(job: Job) -> Step:
    use_threads(job.threads)
    model, loss = objective(job)
    return adam_step(list(model.parameters()), torch.compile(loss))
