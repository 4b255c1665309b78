"""Check a model's gradients against finite differences, on random data."""

from __future__ import annotations

import argparse

import onert_train as ot
from onert_train.cli import options, runtime, shapes
from onert_train.cli.display import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_objective(parser, default_loss="mse")
    shapes.add_argument(parser)
    runtime.add_backends(parser)
    options.add_seed(parser)


def run(arguments: argparse.Namespace) -> int:
    report = ot.gradcheck(
        shapes.load_model(arguments),
        loss=options.one_or_each(arguments.loss or ["mse"]),
        trainable=options.trainable(arguments),
        backends=arguments.backends,
        seed=arguments.seed,
    )
    say(str(report))
    return 0 if report.ok else 1
