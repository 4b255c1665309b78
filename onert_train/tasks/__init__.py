"""Whole jobs: what an expert would do around a `Trainer`. finetune.py is the way in, and task.py the contract."""

from onert_train.tasks.job.job import Job, Listener
from onert_train.tasks.job.reading import dataset
from onert_train.tasks.job.result import Fact, Result
from onert_train.tasks.table import TASKS
from onert_train.tasks.task import DecidingScore, Recipe, Task

__all__ = ["TASKS", "DecidingScore", "Fact", "Job", "Listener", "Recipe", "Result", "Task", "dataset"]
