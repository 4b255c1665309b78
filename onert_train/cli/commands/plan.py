"""Show the memory that a job needs: the whole process's peak, the training step's share, and its arena."""

from __future__ import annotations

from contextlib import suppress

from onert_train.cli.commands.trial import TRIAL_FLAGS, Trial, open_for_training, show_kinds, state_step
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say
from onert_train.compiler.memory.budget import shown_size
from onert_train.compiler.memory.limit import USUAL_READING_BYTES, likely_peak
from onert_train.files.atomic import replacing
from onert_train.files.resident import peak_resident_bytes, resident_bytes
from onert_train.ir.errors import LimitError, OptionError
from onert_train.ir.text import size
from onert_train.observers.arena import Arena
from onert_train.observers.arena_svg import draw_svg
from onert_train.tasks.job import facts, limit
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import FINETUNE
from onert_train.tasks.job.saving import check_destination
from onert_train.tasks.rehearsal import Step, rehearse
from onert_train.tasks.task import loss_choices

FLAGS = Flags(
    "onert-train plan MODEL [--data PATH] [--memory-limit SIZE] [--picture FILE.svg] [options]",
    [*FINETUNE, "input_shape", "picture"],
    help={
        "data": "rehearse the job with these and its other flags, and measure its peak. No file is written"
    },
)


def run(job: Job) -> int:
    options = job.options
    if options.picture:
        if options.picture.suffix.lower() != ".svg":
            raise OptionError(
                f"--picture {options.picture}: the drawing is SVG, so name a file ending in .svg"
            )
        check_destination(job, "picture")
    if options.data is not None:
        return limit.keep(job, _with_data)
    for name in sorted(options.given.keys() - {*TRIAL_FLAGS, "picture"}):
        raise OptionError(f"`{name}` is a part of a job. Add the job's `data`, or leave it out.")
    try:
        return limit.keep(job, _without_data)
    except LimitError as error:
        error.add_note("This allows for small data. `data` and the job's other flags give the whole figure.")
        raise


def _with_data(job: Job) -> int:
    step, peak = rehearse(job), 0
    with suppress(OptionError):  # Only Linux counts it.
        peak = peak_resident_bytes()
    facts.state_model(job, step.model)
    return _show(job, step, peak, "measured in a rehearsal of a few steps")


def _without_data(job: Job) -> int:
    model = open_for_training(job)
    losses = loss_choices(job, model)
    facts.state_losses(job, losses)
    limit.settle(job)
    arena, held = Arena(), 0
    with suppress(OptionError):
        held = resident_bytes() + USUAL_READING_BYTES
    if job.limit:
        job.limit = job.limit._replace(held=held)
    trainer = Trial(job, model, losses).trainer([arena])
    step = Step(model, trainer.plan, arena.layout)
    peak = held and likely_peak(trainer.engine.factory.target, model.graph, held, step.plan.peak_bytes)
    return _show(job, step, peak, "an estimate; `data` and the job's other flags measure it")


def _show(job: Job, step: Step, peak: int, source: str) -> int:
    options = job.options
    state_step(job, step.plan)
    facts.state_memory(job, step.plan)
    if peak:
        job.fact("Peak", f"about {size(peak)} for the whole process", source)
    say()
    show_kinds(step.plan)
    say()
    job.fact("Arena", step.layout.caption, "" if options.picture else "--picture FILE.svg draws it")
    if options.picture:
        budget = f"a budget of {shown_size(options.memory_budget)}" if options.memory_budget else "no budget"
        with replacing(options.picture) as file:
            file.write(
                draw_svg(step.layout, f"{step.model.name}, batch {options.batch_size}, {budget}").encode()
            )
        job.fact("Picture", str(options.picture), "in a browser, point at a block for its name")
    return 0
