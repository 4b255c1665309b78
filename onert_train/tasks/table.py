"""The table of tasks, and the choice among them."""

from __future__ import annotations

from onert_train.ir.errors import OptionError
from onert_train.model.model import Model
from onert_train.tasks.anomaly.task import Anomaly
from onert_train.tasks.chat.task import Chat
from onert_train.tasks.classify import Classify
from onert_train.tasks.detect.task import Detect
from onert_train.tasks.embed.task import Embed
from onert_train.tasks.job.job import Job
from onert_train.tasks.regress import Regress
from onert_train.tasks.segment.task import Segment
from onert_train.tasks.task import Task

# The general ones are asked in this order, and the last of them takes whatever is left.
TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        Chat(),
        Detect(),
        Segment(),
        Classify(),
        Regress(),
        Embed(),
        Anomaly(),
    )
}


def allowed_tasks(model: Model) -> list[Task]:
    """Lists the tasks that the model's inputs and outputs could serve."""
    found = [task for task in TASKS.values() if task.allows(model)]
    # A detector's outputs only look like rows of scores or values.
    return [task for task in found if isinstance(task, Detect)] or found


def choose_task(job: Job, model: Model) -> Task:
    """Returns the task that was named, or the one that fits, and gives the job its recipe's defaults."""
    task, reason = job.options.task, ""
    if task is None:
        task, reason = _inferred(job, model)
    elif not isinstance(task, Task):
        if not isinstance(task, str) or task.lower() not in TASKS:
            raise OptionError(f"there is no task {task!r:.60}. Give `task` one of {', '.join(TASKS)}.")
        task = TASKS[task.lower()]
    if job.purpose != "predict":
        job.fact("Task", task.name, reason and f"{reason}; `task` changes it")
    job.options = job.options.with_defaults(task.recipe(job, model).options)
    return task


def _inferred(job: Job, model: Model) -> tuple[Task, str]:
    specific = (task for task in TASKS.values() if not task.is_general and task.allows(model))
    found = [(task, reason) for task in specific if (reason := task.fits(job, model))]
    if len(found) > 1:
        choices = " or ".join(f"`task={task.name!r}` ({reason})" for task, reason in found)
        raise OptionError(f"the model and the data suit several tasks. Choose {choices}.")
    general = ((task, task.fits(job, model)) for task in TASKS.values() if task.is_general)
    return found[0] if found else next(pair for pair in general if pair[1])
