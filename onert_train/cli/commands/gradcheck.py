"""Check a model's gradients against finite differences, on random data."""

from __future__ import annotations

import onert_train as ot
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import names_in
from onert_train.tasks.job.setup import one_or_each, open_model

FLAGS = Flags(
    "onert-train gradcheck MODEL [options]",
    [*names_in("model"), "loss", "outputs", "trainable", "freeze", "input_shape", "backends", "seed"],
    help={"loss": "as for training (default: mse)"},
)


def run(job: Job) -> int:
    loss = one_or_each(job.options.loss or ["mse"])
    report = ot.gradcheck(
        open_model(job), loss=loss, trainable=job.trainable, **job.options.pick("backends", "seed")
    )
    say(str(report))
    return 0 if report.ok else 1
