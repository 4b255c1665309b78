"""Adapt a small bundled model to a new camera. Needs no files and no network."""

from __future__ import annotations

import argparse
import shlex

from onert_train import demo
from onert_train.cli import train
from onert_train.cli.display import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_run_arguments(parser, epochs=3)


def run(arguments: argparse.Namespace) -> int:
    words = [str(demo.MODEL), "--data", str(demo.DATA), "--scale", "1/255", "--epochs", str(arguments.epochs)]
    if arguments.export:
        words.append(f"--export={arguments.export}")
    say(f"{demo.STORY}\n\n$ onert-train {shlex.join(words)}\n")
    parser = argparse.ArgumentParser()
    train.add_arguments(parser)
    return train.run(parser.parse_args(words))
