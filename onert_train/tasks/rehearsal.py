"""Predicts a job's peak memory by going through its stages, with only a few batches in each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from onert_train.compiler.artifact import Plan
from onert_train.compiler.memory import room
from onert_train.compiler.memory.limit import BYTES_PER_SAMPLE
from onert_train.compiler.observer import Observer
from onert_train.data import Dataset
from onert_train.data.buckets import bucket, lengths_of
from onert_train.files.scratch import scratch_folder
from onert_train.ir import Array
from onert_train.ir.types import ceil_div
from onert_train.model.model import Model
from onert_train.observers.arena import Arena, ArenaLayout
from onert_train.tasks.finetune import run_job
from onert_train.tasks.job.job import Job, Listener
from onert_train.tasks.job.saving import Judge
from onert_train.tasks.recipe.probe import fit_bytes
from onert_train.tasks.task import Task
from onert_train.tasks.training import Training
from onert_train.training.fit.loop import History

_WRITTEN = ("export", "save_adapter", "checkpoint", "report", "log", "trace", "minmax", "dump")
_BATCHES = 3  # One is trained on while others are read ahead.


class Step(NamedTuple):
    model: Model
    plan: Plan
    layout: ArenaLayout


def rehearse(job: Job) -> Step:
    """Runs a short form of a job, silently and in a temporary folder. The process's peak is then the job's.

    The job gets its recipe's options.
    """
    with TemporaryDirectory(dir=scratch_folder()) as folder:
        moved: dict[str, Any] = {}
        for name, path in job.options.pick(*_WRITTEN).items():
            Path(folder, name).mkdir()
            moved[name] = Path(folder, name, path.name)
        options = replace(job.options, resume=False, time_limit=None, **moved)
        short = replace(job, options=options, listener=Listener(), facts=[], is_rehearsal=True)
        run_job(short, False, _Rehearsal)
    job.options = short.options
    step: Step = short.memo[Step]
    return step


class _Rehearsal(Training):
    def __init__(
        self,
        job: Job,
        task: Task,
        model: Model,
        train: Dataset,
        held_out: Dataset | None,
        observers: Sequence[Observer],
    ) -> None:
        super().__init__(job, task, model, train, held_out, [*observers, arena := Arena()])
        job.memo[Step] = Step(model, self.trainer.plan, arena.layout)
        job.options = replace(job.options, force=True)  # The model learns nothing, and is still written.

    def _initial_weights(self, task: Task) -> Mapping[str, Array]:
        """Leaves out the trials, which hold what the training does, and only holds what a head's fit would."""
        np.ones(fit_bytes(self._model, self._train), np.uint8)
        self._recipe = replace(self._recipe, rates=self._recipe.rates[:1])
        return {}

    def start(self) -> Judge:
        options, self._whole = self._job.options, (self._train, self._held_out)
        self._train = _few(self._train, options.batch_size)
        self._held_out = self._held_out and _few(self._held_out, options.batch_size)
        self._epochs = ceil_div(options.accumulate * options.batch_size, self._train.size)
        return super().start()

    def fit(self, progress: bool) -> History:
        # As much is held as all the samples and their cached features would take. Those of the few go to disk.
        nbytes = BYTES_PER_SAMPLE * sum(data.size for data in self._whole if data)
        nbytes += self._cached_bytes() if self._job.options.cache else 0
        self._ballast: Array | None = np.ones(nbytes, np.uint8)
        with room.watching(0):
            room.commit()
            history = super().fit(progress)
        self._ballast = None
        return history

    def _cached_bytes(self) -> int:
        engine, taken = self.trainer.engine, 0
        for data in filter(None, self._whole):
            with closing(engine.loader(data)) as loader:
                taken += loader.cache_features(
                    engine.cache_bytes() - taken, data is self._whole[0], engine.lock
                )
        return taken


def _few(data: Dataset, batch_size: int) -> Dataset:
    """Takes a few batches of samples, or one for each length that has steps of its own."""
    lengths = lengths_of(data.x)
    kinds = np.zeros(data.size) if lengths is None else np.array([bucket(each) for each in lengths])
    groups = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    most = batch_size * ceil_div(_BATCHES, len(groups))
    return data.subset(np.sort(np.concatenate([rows[:: ceil_div(len(rows), most)] for rows in groups])))
