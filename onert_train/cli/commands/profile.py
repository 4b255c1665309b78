"""Time each layer of a training step, or of inference, on random data."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import onert_train as ot
from onert_train.cli.commands.trial import (
    TRIAL_FLAGS,
    Trial,
    open_for_training,
    open_without_data,
)
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count
from onert_train.observers import Profile
from onert_train.tasks.job import facts, limit, setup
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import names_in
from onert_train.tasks.job.saving import check_destination
from onert_train.tasks.task import loss_choices
from onert_train.training.default_losses import Choice
from onert_train.training.scheduling import measure

_WARM_UP_UPDATES = 2


FLAGS = Flags(
    "onert-train profile MODEL [--inference] [options]",
    [*TRIAL_FLAGS, *names_in("observers"), "inference", "runs", "exec_time"],
    help={"batch_size": "samples in a step (default: 32, or 1 for inference)"},
)


def run(job: Job) -> int:
    if job.options.exec_time and job.options.memory_limit:
        raise OptionError(
            "`exec_time` times whole backends, outside any plan, so `memory_limit` cannot be kept."
        )
    return limit.keep(job, _run) if job.options.memory_limit else _run(job)


def _run(job: Job) -> int:
    if job.options.inference:
        job.options = job.options.with_defaults({"batch_size": 1})
    model = open_without_data(job) if job.options.inference else open_for_training(job)
    limit.settle(job)
    with setup.watching(job) as watchers:
        losses = [] if job.options.inference else loss_choices(job, model)
        facts.state_losses(job, losses)
        if job.options.exec_time:
            _measure_backends(model, job, losses, job.options.exec_time)
        trial, profile = Trial(job, model, losses), Profile()
        unwatched = _milliseconds(trial.runner(watchers.compiling), job, profile)
        watched = _milliseconds(trial.runner([*watchers.timing, profile]), job, profile)
        if watchers.ranges:
            # In a run of its own, since it undoes fusions and takes time.
            trial.runner(watchers.ranges)()
        say(f"\n{profile}\n")
        if len({row.layer.position for row in profile.rows} - {-1}) < len(model.layers):
            say("Operators without a row were fused into another, or are not needed.\n")
        subject = "inference on" if job.options.inference else "a training step on"
        job.fact("Unwatched", f"{unwatched:.3f} ms for {subject} {count(job.options.batch_size, 'sample')}")
        job.fact("Watched", f"{watched:.3f} ms", "watching runs the layers one at a time, from Python")
    return 0


def _milliseconds(run: Callable[[], object], job: Job, profile: Profile) -> float:
    for _ in range(_WARM_UP_UPDATES * job.options.accumulate):
        run()
    profile.reset()
    started = perf_counter()
    for _ in range(job.options.runs):
        run()
    return float((perf_counter() - started) * 1e3 / job.options.runs)


def _measure_backends(model: ot.Model, job: Job, losses: list[Choice], path: Path) -> None:
    check_destination(job, "exec_time", may_replace="schedule")
    measure(model, path, **setup.workload(job, [loss.name for loss in losses]))
    job.fact("Measured", str(path), "--schedule places the layers by it")
