"""Check a model's gradients against finite differences, on random data."""

from __future__ import annotations

import onert_train as ot
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say
from onert_train.compiler.memory.limit import gradient_check_bytes
from onert_train.tasks.job import limit
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import names_in
from onert_train.tasks.job.setup import one_or_each, open_model

FLAGS = Flags(
    "onert-train gradcheck MODEL [options]",
    [
        *names_in("model"),
        "loss",
        "outputs",
        "trainable",
        "freeze",
        "input_shape",
        "backends",
        "seed",
        "memory_limit",
    ],
    help={
        "loss": "as for training (default: mse)",
        "memory_limit": "the most memory for the process (default: no limit)",
    },
)


def run(job: Job) -> int:
    return limit.keep(job, _run) if job.options.memory_limit else _run(job)


def _run(job: Job) -> int:
    model = open_model(job)
    limit.require(job, gradient_check_bytes(model.graph), "the check's float64 copies take that much")
    loss = one_or_each(job.options.loss or ["mse"])
    report = ot.gradcheck(model, loss=loss, trainable=job.trainable, **job.options.pick("backends", "seed"))
    say(str(report))
    return 0 if report.ok else 1
