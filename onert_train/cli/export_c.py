"""Write a C library that trains a model on a device without Python."""

from __future__ import annotations

import argparse
import re
import shlex
from pathlib import Path

import onert_train as ot
from onert_train.cli import changes, optimizer, options, runtime, shapes, summary
from onert_train.cli.display import field, say
from onert_train.compiler import output_activation
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count, size
from onert_train.training.default_losses import Choice, infer_losses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    group = parser.add_argument_group("library")
    group.add_argument("--out", type=Path, metavar="DIR", help="a new folder, or an earlier export's")
    group.add_argument("--name", help="begins its files' and functions' names (default: from the model's)")
    group.add_argument(
        "--memory-budget",
        type=runtime.memory_size,
        metavar="SIZE",
        help="the largest arena, such as 256KiB; frozen weights and your batch lie outside it (default: no limit)",
    )
    group.add_argument(
        "--threads",
        type=options.at_least(1),
        default=1,
        metavar="N",
        help="more than 1 needs pthreads (default: 1)",
    )
    group.add_argument(
        "--isa",
        default="baseline",
        metavar="NAME",
        help="baseline for any processor, or one that this machine runs: avx2, avx512 or neon (default: baseline)",
    )
    group = shapes.add_step_arguments(parser)
    options.add_seed(group)
    changes.add_adapter(group)
    group.add_argument(
        "--state",
        type=Path,
        metavar="FILE",
        help="start from a checkpoint, or a state that such a library saved",
    )
    group.add_argument("--export", type=Path, metavar="OUT", help="write the model with that state's weights")
    optimizer.add_learning_rate(optimizer.add_arguments(parser))


def run(arguments: argparse.Namespace) -> int:
    if not (arguments.out or arguments.export):
        raise OptionError("name a folder for the library with --out DIR.")
    if arguments.export and not arguments.state:
        raise OptionError("--export writes the weights of a saved state. Name it with --state FILE.")
    model = shapes.load_model(arguments)
    summary.show_model(model)
    shapes.show_assumed(model, arguments)
    losses = options.given_losses(arguments) or _losses(model)
    summary.show_losses(losses)
    rate = optimizer.peak_rate(arguments)
    field("Optimizer", f"{arguments.optimizer}, learning rate {rate:g}, batches of {arguments.batch_size}")
    trainer = ot.Trainer(
        model,
        loss=options.one_or_each([loss.name for loss in losses]),
        optimizer=optimizer.make(arguments, rate),
        batch_size=arguments.batch_size,
        trainable=options.trainable(arguments),
        seed=arguments.seed,
        **options.modes(arguments),
    )
    summary.show_trained(trainer, ot.list_weights(model))
    if arguments.state:
        trainer.load_checkpoint(arguments.state)
        field("State", f"{arguments.state}, after {count(trainer.steps, 'step')}")
    if arguments.export:
        trainer.export(arguments.export)
        field("Exported", str(arguments.export))
    if arguments.out:
        _write_library(trainer, arguments.name or _identifier(model.name), arguments)
    return 0


def _write_library(trainer: ot.Trainer, name: str, arguments: argparse.Namespace) -> None:
    settings = {key: getattr(arguments, key) for key in ("memory_budget", "threads", "isa")}
    library = ot.export_c(trainer, arguments.out, name=name, **settings)
    field("Arena", f"{size(library.arena_bytes)}, of which {size(library.state_bytes)} is the state to save")
    summary.show_choices(library.choices)
    field("Stack", f"at most {size(library.stack_bytes)}")
    field(
        "Read-only",
        f"{size(library.constant_bytes)}, and the code of {count(len(library.kernels), 'kernel')}",
    )
    field("Wrote", str(arguments.out), f"{name}_train.h documents it")
    out, build = (shlex.quote(str(path)) for path in (arguments.out, arguments.out / "build"))
    say(f"\ncmake -S {out} -B {build} && cmake --build {build} && {build}/example")


def _losses(model: ot.Model) -> list[Choice]:
    """A device has its labels as class numbers."""
    by_class = Choice("sparse_categorical_crossentropy", "the output is a softmax")
    pairs = zip(model.graph.outputs, infer_losses(model), strict=True)
    return [by_class if output_activation(model.graph, x) == "softmax" else usual for x, usual in pairs]


def _identifier(text: str) -> str:
    name = re.sub(r"\W+", "_", text.lower(), flags=re.ASCII).strip("_")[:32]
    return name if name[:1].isalpha() and name != "ot" else "model"
