"""Show the memory that a training step needs, how it is kept to a budget, and a picture of the arena."""

from __future__ import annotations

import argparse
from pathlib import Path

from onert_train.cli import arena, optimizer, options, runtime, shapes, summary
from onert_train.cli.destinations import check_destination, other_files
from onert_train.cli.display import field, say
from onert_train.cli.trial import Trial
from onert_train.compiler.memory.budget import shown_size
from onert_train.files.atomic import replacing
from onert_train.ir.errors import OptionError
from onert_train.observers.arena import Arena
from onert_train.observers.arena_svg import draw_svg
from onert_train.training.default_losses import infer_losses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "onert-train plan MODEL [--memory-budget SIZE] [--picture FILE.svg] [options]"
    options.add_model(parser)
    parser.add_argument(
        "--picture", type=Path, metavar="FILE.svg", help="draw the arena here, tensor by tensor"
    )
    shapes.add_step_arguments(parser)
    optimizer.add_arguments(parser)
    runtime.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.picture:
        if arguments.picture.suffix.lower() != ".svg":
            raise OptionError(
                f"--picture {arguments.picture}: the picture is SVG, so name a file ending in .svg"
            )
        check_destination("--picture", arguments.picture, Path.touch, other_files(arguments, "picture"))
    model = shapes.load_model(arguments)
    summary.show_model(model)
    shapes.show_assumed(model, arguments)
    losses = options.given_losses(arguments) or infer_losses(model)
    summary.show_losses(losses)
    observer = Arena()
    plan = Trial(model, arguments, [loss.name for loss in losses]).trainer([observer]).plan
    summary.show_step(plan, arguments.optimizer, arguments.batch_size)
    summary.show_memory(plan, arguments.memory_budget)
    say()
    summary.show_kinds(plan)
    say()
    field("Arena", observer.layout.caption)
    arena.show(observer.layout)
    if arguments.picture:
        budget = (
            f"a budget of {shown_size(arguments.memory_budget)}" if arguments.memory_budget else "no budget"
        )
        with replacing(arguments.picture) as file:
            file.write(
                draw_svg(observer.layout, f"{model.name}, batch {arguments.batch_size}, {budget}").encode()
            )
        say()
        field("Picture", str(arguments.picture), "in a browser, point at a block for its name")
    return 0
