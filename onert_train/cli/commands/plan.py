"""Show the memory that a training step needs, how it is kept to a budget, and its arena."""

from __future__ import annotations

from onert_train.cli.commands.trial import (
    TRIAL_FLAGS,
    Trial,
    open_for_training,
    show_kinds,
    state_step,
)
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say
from onert_train.compiler.memory.budget import shown_size
from onert_train.files.atomic import replacing
from onert_train.ir.errors import OptionError
from onert_train.observers.arena import Arena
from onert_train.observers.arena_svg import draw_svg
from onert_train.tasks.job import facts
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.saving import check_destination
from onert_train.tasks.task import loss_choices

FLAGS = Flags(
    "onert-train plan MODEL [--memory-budget SIZE] [--picture FILE.svg] [options]", [*TRIAL_FLAGS, "picture"]
)


def run(job: Job) -> int:
    if job.options.picture:
        if job.options.picture.suffix.lower() != ".svg":
            raise OptionError(
                f"--picture {job.options.picture}: the drawing is SVG, so name a file ending in .svg"
            )
        check_destination(job, "picture")
    model = open_for_training(job)
    losses = loss_choices(job, model)
    facts.state_losses(job, losses)
    observer = Arena()
    plan = Trial(job, model, losses).trainer([observer]).plan
    state_step(job, plan)
    facts.state_memory(job, plan)
    say()
    show_kinds(plan)
    say()
    job.fact("Arena", observer.layout.caption, "" if job.options.picture else "--picture FILE.svg draws it")
    if job.options.picture:
        budget = (
            f"a budget of {shown_size(job.options.memory_budget)}"
            if job.options.memory_budget
            else "no budget"
        )
        with replacing(job.options.picture) as file:
            file.write(
                draw_svg(observer.layout, f"{model.name}, batch {job.options.batch_size}, {budget}").encode()
            )
        job.fact("Picture", str(job.options.picture), "in a browser, point at a block for its name")
    return 0
