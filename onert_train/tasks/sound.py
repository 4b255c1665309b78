"""How a classifier of sound trains."""

from __future__ import annotations

import numpy as np

from onert_train.data.audio.augmentation import KINDS
from onert_train.model.model import Model
from onert_train.tasks.job.job import Job
from onert_train.tasks.task import Recipe

_CHEAP_WORK = 2e7  # Multiplications for one window.
_UPPER_RATE = 1e-4


def sound_recipe(job: Job, model: Model) -> Recipe:
    """Trains a small model whole, on augmented sounds, and a large one's last layers on cached features."""
    graph = model.graph.pruned()
    work = np.cumsum([graph.work(each) for each in graph.operations])
    if work[-1] <= _CHEAP_WORK:
        return Recipe({"augment": KINDS, "batch_size": 16})
    if job.options.lora or "trainable" in job.options.given:
        return Recipe({"batch_size": 16})
    first = graph.operations[int(np.searchsorted(work, work[-1] - _CHEAP_WORK))].origin.position
    return Recipe({"trainable": f"last:{len(model.layers) - first}", "batch_size": 16}, rates=(_UPPER_RATE,))
