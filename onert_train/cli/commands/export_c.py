"""Write a C library that trains a model on a device without Python."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onert_train as ot
from onert_train.adapt.selectors import select_weights
from onert_train.cli.commands.trial import (
    STEP_FLAGS,
    open_without_data,
)
from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say
from onert_train.compiler import output_activation
from onert_train.compiler.memory.limit import c_export_bytes
from onert_train.data import Dataset
from onert_train.data.matching import sized_for
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count, size
from onert_train.tasks.classify import Classify
from onert_train.tasks.job import facts, limit, optimizer, setup
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import names_in
from onert_train.tasks.recipe.scaling import require_scaling
from onert_train.tasks.task import loss_choices, named_losses
from onert_train.training.default_losses import Choice, infer_losses

_WITH_DATA = (
    *("labels", "skip_bad", "force", "new_head", "add_classes"),
    *names_in("preprocessing", "tables"),
)
FLAGS = Flags(
    "onert-train export-c MODEL --out DIR [options]",
    [
        *STEP_FLAGS,
        "data",
        *_WITH_DATA,
        "class_names",
        "out",
        "name",
        "isa",
        "state",
        "adapter",
        "export",
        "memory_limit",
        "memory_budget",
        "threads",
        "seed",
        "learning_rate",
    ],
    help={
        "data": "samples like the device's, which give the classes and the preprocessing; nothing is trained on them",
        "new_head": "replace the last layer, for the data's classes; by default only it trains",
        "force": "go on though the data's scaling seems wrong",
        "out": "a new folder for the library, or an earlier export's",
        "export": "write the model with the weights of `state`",
        "memory_limit": "the most memory for this command itself (default: no limit)",
        "memory_budget": "the largest arena, such as 256KiB; frozen weights and your batch lie outside it "
        "(default: no limit)",
        "threads": "more than 1 needs pthreads (default: 1)",
        "learning_rate": "the size of updates (default: 0.001; 0.01 for sgd, 0.0001 for lion)",
    },
)


def run(job: Job) -> int:
    return limit.keep(job, _run) if job.options.memory_limit else _run(job)


def _run(job: Job) -> int:
    if not (job.options.out or job.options.export):
        raise OptionError("name a folder for the library with --out DIR.")
    if job.options.export and not job.options.state:
        raise OptionError("--export writes the weights of a saved state. Name it with --state FILE.")
    trainer = make_trainer(job)
    if job.options.state:
        trainer.load_checkpoint(job.options.state)
        job.fact("State", f"{job.options.state}, after {count(trainer.steps, 'step')}")
    if job.options.export:
        trainer.export(job.options.export)
        job.fact("Exported", str(job.options.export))
    if job.options.out:
        _write_library(
            trainer, job.options.name or _identifier(trainer.engine.model.name), job.options.out, job
        )
    return 0


def make_trainer(job: Job, schedule: Callable[[int], float] | None = None) -> ot.Trainer:
    """Makes the trainer whose step is exported. A `schedule` replaces the constant learning rate."""
    model = open_without_data(job)
    if job.options.data is not None:
        model, data = _fitted_to_data(job, model)
        losses = loss_choices(job, model, data)
    else:
        for name in (name for name in _WITH_DATA if name in job.options.given):
            raise OptionError(f"`{name}` needs `data`, such as a folder with a sample or more of each class.")
        losses = loss_choices(job, model) if job.options.loss else _losses(model)
    facts.state_losses(job, losses)
    rate = optimizer.peak_rate(job.options)
    job.fact(
        "Optimizer", f"{job.options.optimizer}, learning rate {rate:g}, batches of {job.options.batch_size}"
    )
    if job.options.memory_limit:
        trained = {weight.operand for weight in select_weights(model, job.trainable)}
        limit.require(job, c_export_bytes(model.graph, trained), "writing the weights as C takes that much")
    made = named_losses(job, [loss.name for loss in losses])
    trainer = setup.make_trainer(job, model, made, optimizer.make(job.options, schedule or rate))
    facts.state_trained(job, trainer, ot.list_weights(model))
    return trainer


def _fitted_to_data(job: Job, model: ot.Model) -> tuple[ot.Model, Dataset]:
    """Gives the model the data's classes, shapes and preprocessing."""
    task = Classify()
    if job.options.new_head or job.options.add_classes:
        model = task.change_head(job, model)
        job.options = job.options.with_defaults({"trainable": "new"})
    data = task.read(job, model)
    model = sized_for(model, [x.shape for x in data.x])
    if not job.options.force:
        require_scaling(model, data, job.resources)
    return replace(model, classes=data.classes or model.classes, preprocessing=data.preprocessing), data


def _write_library(trainer: ot.Trainer, name: str, folder: Path, job: Job) -> None:
    library = ot.export_c(trainer, folder, name=name, **job.options.pick("memory_budget", "threads", "isa"))
    job.fact(
        "Arena", f"{size(library.arena_bytes)}, of which {size(library.state_bytes)} is the state to save"
    )
    facts.state_choices(job, library.choices)
    job.fact("Stack", f"at most {size(library.stack_bytes)}")
    job.fact(
        "Read-only",
        f"{size(library.constant_bytes)}, and the code of {count(len(library.kernels), 'kernel')}",
    )
    if library.model_file:
        job.fact("Deploy", str(library.model_file), f"{name}_patch_model writes the trained weights into it")
    else:
        job.fact("Deploy", "by `state` and `export`", f"not in place: {library.unpatched_because}")
    job.fact("Wrote", str(folder), f"{name}_train.h documents it")
    out, build = (shlex.quote(str(path)) for path in (folder, folder / "build"))
    say(f"\ncmake -S {out} -B {build} && cmake --build {build} && {build}/example")


def _losses(model: ot.Model) -> list[Choice]:
    """Chooses the losses for a device, which has its labels as class numbers."""
    by_class = Choice("sparse_categorical_crossentropy", "the output is a softmax")
    pairs = zip(model.graph.outputs, infer_losses(model), strict=True)
    return [by_class if output_activation(model.graph, x) == "softmax" else usual for x, usual in pairs]


def _identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text.lower(), flags=re.ASCII).strip("_")[:32]
    return name if name[:1].isalpha() and name != "ot" else "model"
