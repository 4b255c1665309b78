"""The flags that say where and how a model runs."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onert_train as ot
from onert_train.cli import options
from onert_train.cli.display import field
from onert_train.compiler.memory.planners import PLANNERS
from onert_train.compiler.options import EXECUTORS, parse_size
from onert_train.ir.errors import OptionError
from onert_train.ir.text import count
from onert_train.training.scheduling import schedule


def placement(text: str) -> dict[int | str, str]:
    pairs = [[word.strip() for word in pair.split("=")] for pair in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as CONV_2D=xla,3=native")
    return {int(key) if key.isdecimal() else key: backend for key, backend in pairs}


def memory_size(text: str) -> int:
    # A unit is required, since whoever types 64 seldom means bytes.
    try:
        return parse_size(text)
    except OptionError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 64MiB, 1.5GB or 4096B") from None


def add_backends(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--backends",
        type=options.names,
        metavar="NAMES",
        help="native, reference, xla or xla:nchw, in order of preference, with commas "
        "(default: native,reference)",
    )


def add_resources(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("runtime")
    group.add_argument(
        "--memory-budget",
        type=memory_size,
        metavar="SIZE",
        help="the most memory for weights, optimizer state and a step, such as 64MiB (default: no limit)",
    )
    group.add_argument(
        "--threads", type=options.at_least(1), metavar="N", help="(default: one for each core)"
    )
    add_backends(group)
    return group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_resources(parser)
    placing = group.add_mutually_exclusive_group()
    placing.add_argument(
        "--place",
        type=placement,
        action="append",
        metavar="WHICH=BACKEND",
        help="put operators on a backend by kind or number, such as CONV_2D=xla,3=native",
    )
    placing.add_argument(
        "--schedule",
        type=Path,
        metavar="FILE",
        help="or place them among --backends by the times that `profile --exec-time FILE` measured",
    )
    group.add_argument(
        "--executor", type=str.lower, choices=EXECUTORS, default="linear", help="(default: linear)"
    )
    group.add_argument(
        "--planner", type=str.lower, choices=list(PLANNERS), default="wic", help="of memory (default: wic)"
    )
    group.add_argument(
        "--sequence-limit",
        type=options.at_least(1),
        metavar="N",
        help="the most operations in one kernel call (default: no limit)",
    )


def keywords(model: ot.Model, arguments: argparse.Namespace, losses: Sequence[str]) -> dict[str, Any]:
    """For a trainer with these losses, or for a session if there are none."""
    chosen: dict[int | str, str] = {key: name for each in arguments.place or () for key, name in each.items()}
    if arguments.schedule:
        scheduled = schedule(model, arguments.schedule, **workload(arguments, losses))
        shares = (
            f"{count(number, 'operator')} on {name}" for name, number in Counter(scheduled.values()).items()
        )
        field("Schedule", ", ".join(shares), f"by the times in {arguments.schedule}")
        chosen.update(scheduled.items())
    return {
        "backends": arguments.backends,
        "placement": chosen,
        "executor": arguments.executor,
        "planner": arguments.planner,
        "sequence_limit": arguments.sequence_limit,
        "threads": arguments.threads,
        "memory_budget": arguments.memory_budget,
    }


def workload(arguments: argparse.Namespace, losses: Sequence[str]) -> dict[str, Any]:
    """The keywords that `measure` and `schedule` must agree on."""
    names = ("backends", "batch_size", "executor", "threads")
    return {
        "loss": options.one_or_each(losses) or None,
        "trainable": options.trainable(arguments),
        **{name: getattr(arguments, name) for name in names},
    }
