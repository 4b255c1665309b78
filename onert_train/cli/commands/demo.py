"""Adapt a small bundled model to a new camera. Needs no files and no network."""

from __future__ import annotations

import shlex

from onert_train import demo
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say
from onert_train.compiler.memory.budget import shown_size
from onert_train.tasks.finetune import finetune
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import flag

FLAGS = Flags(
    "onert-train demo [options]",
    ["epochs", "export", "memory_limit"],
    help={"epochs": "passes over the data (default: 3)"},
)


def _words(name: str, value: object) -> tuple[str, object]:
    return flag(name), shown_size(value) if name == "memory_limit" and isinstance(value, int) else value


def run(job: Job) -> int:
    options = {"data": demo.DATA, "scale": "1/255", "epochs": 3, **job.options.given}
    words = [str(word) for name, value in options.items() for word in _words(name, value)]
    say(f"{demo.STORY}\n\n$ onert-train {shlex.join([str(demo.MODEL), *words])}\n")
    finetune(demo.MODEL, options.pop("data"), progress=True, listener=job.listener, **options)
    return 0
