"""The whole job: from a model file and raw data to the tuned file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

from onert_train.data import Dataset
from onert_train.data.matching import sized_for
from onert_train.ir.errors import WorseModelError
from onert_train.ir.progress import showing
from onert_train.model.model import Model
from onert_train.tasks.job import facts, limit, reading, saving, setup
from onert_train.tasks.job.clock import Clock
from onert_train.tasks.job.job import Job, Listener, listener_for
from onert_train.tasks.job.options import FINETUNE, Options
from onert_train.tasks.job.reporting import write_report
from onert_train.tasks.job.result import Result
from onert_train.tasks.table import choose_task
from onert_train.tasks.task import Task
from onert_train.tasks.training import Training


def finetune(
    model: Any, data: Any, *, progress: bool = True, listener: Listener | None = None, **options: Any
) -> Result:
    """Fine-tunes a model as `onert-train` does. Each of the command's flags is a keyword, such as `new_head=True`.

    `model` is a path or a `Model`. `data` is a path, a DataFrame, or arrays as `(x, y)`. The run is printed unless
    `progress` is False; a `listener` gets its facts instead. A model that is worse than the original is not
    exported: that raises `WorseModelError`, whose `result` is what would have been returned.
    """
    given = Options.parse({"model": model, "data": data, **options}, FINETUNE)
    job = Job(given, listener_for(listener, progress), clock=Clock(given.time_limit or inf))
    return limit.keep(job, lambda job: run_job(job, progress))


def run_job(job: Job, progress: bool, begin: Callable[..., Training] = Training) -> Result:
    model = setup.open_model(job)
    with job.clock.rehearsing(2):
        saving.check_destinations(job, model)
    with showing(progress), setup.watching(job) as watchers:
        facts.state_model(job, model)
        saving.state_unsaved(job, model)
        task, model, train, held_out = prepare(job, model)

        training = begin(job, task, model, train, held_out, watchers.all)  # Compiles the step.
        trainer, planned = training.trainer, tuple(job.facts)
        saving.check_adapter(job, trainer)
        judge = training.start()
        limit.commit(job)
        with saving.rescuing(job, trainer):
            told = len(job.facts)
            history = training.fit(progress)

            trainer.engine.factory.make_room()
            if recorded := task.record(job, trainer, judge.data):
                tuned = trainer.engine.model
                trainer.engine.model = tuned.with_preprocessing({**tuned.preprocessing, **recorded})
            faults = task.faults(job, model, trainer, judge.data)
            known = (*planned, *job.facts[told:]), tuple(job.cautions)
            comparison, written, not_written = saving.deliver(job, trainer, judge, faults)
            result = Result(
                task.name,
                trainer,
                *known,
                history,
                comparison,
                judge.is_held_out,
                written,
                not_written,
                task.unit,
            )
            if path := job.options.report:
                trainer.engine.factory.make_room()
                illustration = task.illustrate(job, model, trainer, judge.data)
                trainer.engine.factory.make_room()
                write_report(job, result, training.curve, illustration, path)
            limit.state_peak(job)
            job.listener.on_result(result)
            if not_written:
                raise WorseModelError(not_written, comparison, result)
    return result


def prepare(job: Job, model: Model) -> tuple[Task, Model, Dataset, Dataset | None]:
    """Returns the task, the model with its head and adapters, and the training and held-out samples."""
    task = choose_task(job, model)
    if job.options.new_head or job.options.add_classes:
        model = task.change_head(job, model)
    if job.is_node:  # The server has settled what the head's outputs stand for, so readers must not.
        model = replace(model, changes=model.changes._replace(head_calls=()))
    model, train, held_out = _read(job, task, task.attach(job, model))
    model = setup.with_adapters(job, model)
    limit.settle(job, model, train.size + (held_out.size if held_out else 0))
    return task, model, train, held_out


def _read(job: Job, task: Task, model: Model) -> tuple[Model, Dataset, Dataset | None]:
    """Reads the training and held-out samples, and gives the model their shapes, classes and preprocessing."""
    train = task.read(job, model)
    if kinds := job.options.augment:
        train = task.augment(job, train)
        job.fact("Augment", ", ".join(kinds), "training samples only, anew in each epoch")
    is_split = job.options.validation_split is not None and job.options.validation is None
    if not is_split and (given := task.read_held_out(job, model, train)) is not None:
        held_out: Dataset | None = reading.without_copies(job, given, train)
    else:
        train, held_out = task.split(job, train)
    model = sized_for(model, [x.shape for x in train.x])
    if not (job.options.force or job.is_node):
        task.check(job, model, train)
    return (
        replace(model, classes=train.classes or model.classes, preprocessing=train.preprocessing),
        train,
        held_out,
    )
