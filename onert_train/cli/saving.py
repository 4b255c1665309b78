"""The flags for checkpoints, and what is saved when a run ends before its result is written."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import onert_train as ot
from onert_train.cli.display import field, say, warn
from onert_train.ir.errors import OptionError
from onert_train.training.checkpoints.autosave import parse_interval, previous
from onert_train.training.fit.signals import Signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("losing nothing")
    group.add_argument(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="save the run here: regularly, at the end, and on Ctrl-C, SIGTERM or an error",
    )
    group.add_argument(
        "--checkpoint-every",
        type=_interval,
        metavar="WHEN",
        help="a number of steps, a time such as 30s or 10min, or epoch (default: 1min)",
    )
    group.add_argument(
        "--resume",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="go on from this checkpoint until the run has --epochs (default: from --checkpoint, if it exists yet)",
    )
    group.add_argument(
        "--non-finite",
        choices=("stop", "skip"),
        default="stop",
        help="what a batch with a NaN loss or gradient does; it never reaches the weights (default: stop)",
    )


def _interval(text: str) -> int | str:
    every = int(text) if text.isdecimal() else text
    try:
        parse_interval(every)
    except OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return every


def check(arguments: argparse.Namespace) -> None:
    if not arguments.checkpoint and (arguments.checkpoint_every or arguments.resume is True):
        raise OptionError("--checkpoint-every, and --resume without a file, need --checkpoint FILE.")
    if isinstance(path := arguments.resume, Path) and not any(map(os.path.lexists, (path, previous(path)))):
        raise OptionError(f"--resume {path} does not exist. Check the path.")


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in ("checkpoint", "checkpoint_every", "resume")}
    return {name: value for name, value in given.items() if value is not None}


@contextmanager
def rescuing(trainer: ot.Trainer, arguments: argparse.Namespace) -> Iterator[None]:
    """If the block fails after some steps, they are kept, also where the user asked for no checkpoint."""
    try:
        with Signals().watching():
            yield
    except BaseException as reason:
        if trainer.engine.state.updates and (path := _rescue(trainer, arguments)):
            aim, flags = _way_forward(reason, trainer)
            say()
            # A note says that `fit` could not write its last checkpoint.
            field(
                "Saved earlier " if hasattr(reason, "__notes__") else "Saved",
                f"to {aim}, add: {shlex.join(['--resume', str(path), *flags])}",
            )
        raise


def _way_forward(reason: BaseException, trainer: ot.Trainer) -> tuple[str, list[str]]:
    """What resuming would achieve, and which further flags it takes."""
    if isinstance(reason, ot.WorseModelError):
        progress = trainer.engine.state.progress
        return "write it anyway", ["--epochs", str(len(progress.history) if progress else 1), "--force"]
    if isinstance(reason, ot.NonFiniteError):
        return "go on past bad data", ["--non-finite", "skip"]
    return "go on", []


def _rescue(trainer: ot.Trainer, arguments: argparse.Namespace) -> Path | None:
    if arguments.checkpoint:
        return Path(arguments.checkpoint) if arguments.checkpoint.is_file() else None
    beside = arguments.export or Path(arguments.model.absolute().name)
    names = (beside.with_name(f"{beside.stem}{f'-{number}' if number else ''}.ckpt") for number in count())
    path: Path = next(name for name in names if not name.exists())
    try:
        with Signals().watching() as signals, signals:
            trainer.save_checkpoint(path)
    except ot.Error as error:
        warn(f"the run so far could not be saved: {error}")
        return None
    return path
