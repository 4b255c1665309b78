"""`finetune`, with a strategy's rounds in place of the epochs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from flwr.app import ArrayRecord

from onert_train.federated.arrays import set_arrays, with_terms
from onert_train.federated.task_node import AUGMENT, RATE, fleet_options
from onert_train.federated.terms import Terms
from onert_train.ir.errors import OptionError
from onert_train.tasks import Job, Listener, Result, Task
from onert_train.tasks.finetune import run_job
from onert_train.tasks.job import limit
from onert_train.tasks.job.clock import Clock
from onert_train.tasks.job.job import listener_for
from onert_train.tasks.training import Training
from onert_train.training.fit.loop import History


def finetune_fleet(
    model: Any,
    data: Any,
    rounds: Callable[[ArrayRecord], ArrayRecord],
    *,
    progress: bool = True,
    listener: Listener | None = None,
    **options: Any,
) -> Result:
    """Fine-tunes as `finetune` does, but on the data of a fleet of `TaskNode`. This runs on the server.

    `data` is the server's own sample, with every class. It settles the classes, the preprocessing, a new head's
    start and the learning rate, and judges the export. `rounds` takes the first arrays and returns the last.
    """
    if not callable(rounds):
        raise OptionError("`rounds` must be a function, such as lambda x: FedAvg().start(grid, x, 10).arrays")
    given = fleet_options({"model": model, "data": data, **options})
    job = Job(given, listener_for(listener, progress), clock=Clock(given.time_limit or inf))
    return limit.keep(job, lambda job: run_job(job, progress, partial(_Rounds, rounds)))


class _Rounds(Training):
    def __init__(
        self, rounds: Callable[[ArrayRecord], ArrayRecord], job: Job, task: Task, *rest: Any
    ) -> None:
        super().__init__(job, task, *rest)
        self._rounds, self._task_name = rounds, task.name

    def fit(self, progress: bool) -> History:
        options, trainer = self._job.options, self.trainer
        defaults: dict[str, Any] = {AUGMENT: options.augment} if options.augment else {}
        defaults |= {RATE: self.rate} if options.optimizer == "adam" else {}
        terms = replace(Terms.of(trainer), task=self._task_name, defaults=defaults)
        trainer.engine.factory.make_room()
        self._job.listener.on_section()
        set_arrays(trainer, self._rounds(with_terms(trainer, terms)))
        trainer.engine.calibrate(self._train)
        self._job.listener.on_section()
        return History()

    def _state_epochs(self) -> None:
        self._job.fact("Rounds", "as the strategy runs them, on the nodes' data")

    def _course(self) -> str:
        return "in every round"
