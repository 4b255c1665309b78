"""Time each layer of a training step, or of inference, on random data."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import onert_train as ot
from onert_train.cli import optimizer, options, runtime, shapes, summary, watching
from onert_train.cli.destinations import check_destination, other_files
from onert_train.cli.display import field, say
from onert_train.cli.trial import Trial
from onert_train.ir.text import count
from onert_train.observers import Profile
from onert_train.training.default_losses import Choice, infer_losses
from onert_train.training.scheduling import measure

_WARM_UP_UPDATES = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "onert-train profile MODEL [--inference] [options]"
    options.add_model(parser)
    work = parser.add_argument_group("what to time")
    work.add_argument("--inference", action="store_true", help="inference instead of a training step")
    work.add_argument(
        "--runs", type=options.at_least(1), default=10, metavar="N", help="after the warm-up (default: 10)"
    )
    options.add_batch_size(work, "32, or 1 for inference")
    shapes.add_argument(work)
    options.add_modes(work)
    options.add_objective(work, default_loss="chosen from the model")
    work.add_argument(
        "--exec-time",
        type=Path,
        metavar="FILE",
        help="also time each of --backends, and add the times to this exec_time.json, for --schedule",
    )
    parser.set_defaults(batch_size=None)
    optimizer.add_arguments(parser)
    runtime.add_arguments(parser)
    watching.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    arguments.batch_size = arguments.batch_size or (1 if arguments.inference else options.BATCH_SIZE)
    model = shapes.load_model(arguments)
    with watching.watchers(arguments) as watchers:
        summary.show_model(model)
        shapes.show_assumed(model, arguments)
        losses = [] if arguments.inference else options.given_losses(arguments) or infer_losses(model)
        summary.show_losses(losses)
        if arguments.exec_time:
            _measure_backends(model, arguments, losses)
        trial, profile = Trial(model, arguments, [loss.name for loss in losses]), Profile()
        unwatched = _milliseconds(trial.runner(watchers.compiling), arguments, profile)
        watched = _milliseconds(trial.runner([*watchers.timing, profile]), arguments, profile)
        if watchers.ranges:
            # In a run of its own, since it undoes fusions and takes time.
            trial.runner(watchers.ranges)()
        say(f"\n{profile}\n")
        if len({row.layer.position for row in profile.rows} - {-1}) < len(model.layers):
            say("Operators without a row were fused into another, or are not needed.\n")
        subject = "inference on" if arguments.inference else "a training step on"
        field("Unwatched", f"{unwatched:.3f} ms for {subject} {count(arguments.batch_size, 'sample')}")
        field("Watched", f"{watched:.3f} ms", "watching runs the layers one at a time, from Python")
    return 0


def _milliseconds(run: Callable[[], object], arguments: argparse.Namespace, profile: Profile) -> float:
    for _ in range(_WARM_UP_UPDATES * arguments.accumulate):
        run()
    profile.reset()
    started = perf_counter()
    for _ in range(arguments.runs):
        run()
    return float((perf_counter() - started) * 1e3 / arguments.runs)


def _measure_backends(model: ot.Model, arguments: argparse.Namespace, losses: list[Choice]) -> None:
    path = arguments.exec_time
    check_destination("--exec-time", path, Path.touch, other_files(arguments, "exec_time", "schedule"))
    measure(model, path, **runtime.workload(arguments, [loss.name for loss in losses]))
    field("Measured", str(path), "--schedule places the layers by it")
