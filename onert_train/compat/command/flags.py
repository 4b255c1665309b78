"""onert's flags and value codes."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from math import inf
from pathlib import Path
from typing import NoReturn, TypeVar

from onert_train.compat.records import loss, loss_reduction, optimizer

Number = TypeVar("Number", int, float)

BAD_USAGE = 1
# The release whose behaviour the command has, in the form that scripts look for.
_VERSION = "onert_train (nnfw runtime: v1.30.0)"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print(f"{self.prog}: {message}. See {self.prog} --help", file=sys.stderr)
        raise SystemExit(BAD_USAGE)


def make_parser() -> Parser:
    parser = Parser(
        prog="onert_train",
        usage="onert_train MODEL --load_input:raw FILE --load_expected:raw FILE [options]",
        description="Trains a model with onert's flags and raw data files. `onert-train` does much more.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", type=_existing, help="a model file or an nnpackage")
    add("--version", action="version", version=_VERSION)
    for flag, name, what in (
        ("input", "inputs", "input"),
        ("expected", "expected", "output, one-hot for classes"),
    ):
        add(
            f"--load_{flag}:raw",
            dest=name,
            type=_existing,
            required=True,
            metavar="FILE",
            help=f"all samples of each {what}",
        )
    add("--epoch", type=_number(int, 0, inf), default=5, metavar="N", help="default: 5")
    add("--metric", type=int, choices=(-1, 0), default=-1, help="0 categorical accuracy, -1 none")
    add(
        "--validation_split",
        type=_number(float, 0, 1),
        default=0.0,
        metavar="SHARE",
        help="the share of the last samples that is held out",
    )
    add("--checkpoint", type=_existing, metavar="FILE", help="the checkpoint to start from")
    add(
        "--export_checkpoint",
        type=Path,
        metavar="FILE",
        help="written each second, after each epoch, and on an interruption",
    )
    add("--export_circle", type=Path, metavar="FILE", help="the trained model")
    add("--export_circleplus", type=Path, metavar="FILE", help="the trained model, with these settings")
    add("--mem_poll", "-m", action="store_true", help="report the peak memory of each phase")
    add("--verbose_level", "-v", type=int, choices=range(3), help="no effect")
    add("--output_sizes", type=_pairs, metavar="JSON", help="no effect")
    add = parser.add_argument_group("settings, each of which beats the model's Circle+ metadata").add_argument
    add("--batch_size", type=_number(int, 1, inf), metavar="N")
    add("--learning_rate", type=_number(float, 1e-37, 1e37), metavar="RATE")
    for flag, codes in (
        ("--loss", loss),
        ("--loss_reduction_type", loss_reduction),
        ("--optimizer", optimizer),
    ):
        add(
            flag,
            type=int,
            choices=(1, 2),
            help=", ".join(f"{code:d} {code.name.lower()}" for code in codes if code),
        )
    add(
        "--num_of_trainable_ops",
        type=_number(int, -1, inf),
        metavar="N",
        help="the last N operators, or -1 for all, which is the default without metadata",
    )
    return parser


def _existing(text: str) -> Path:
    try:
        Path(text).stat()
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"cannot find {text} ({getattr(error, 'strerror', error)})"
        ) from None
    return Path(text)


def _number(kind: type[Number], low: float, high: float) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not low <= (value := kind(text)) <= high:
            bounds = f"at least {low}" if high == inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, but is {text}")
        return value

    return number


def _pairs(text: str) -> str:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list) or len(items) % 2 or not all(type(item) is int for item in items):
        raise argparse.ArgumentTypeError("must be a JSON array of indices and sizes, such as [0, 40]")
    return text
