"""The flags that attach observers."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from onert_train.cli.destinations import check_destination, other_files
from onert_train.cli.display import field
from onert_train.observers import Dump, Log, MinMax, Observer, Trace


class Watchers(NamedTuple):
    compiling: list[Observer]  # These leave the step as it is.
    ranges: list[Observer]
    timing: list[Observer]

    @property
    def all(self) -> list[Observer]:
        return [*self.compiling, *self.ranges, *self.timing]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("observers")
    group.add_argument("--trace", type=Path, metavar="FILE", help="write a Chrome trace, for Perfetto")
    group.add_argument(
        "--minmax",
        type=Path,
        metavar="FILE",
        help="write each layer's range in each run: onert's minmax.bin, or HDF5 if FILE ends in .h5",
    )
    group.add_argument(
        "--dump", type=Path, metavar="FOLDER", help="write each compiler stage as text and for Graphviz"
    )
    group.add_argument("--verbose", action="store_true", help="describe the lowering on stderr")


@contextmanager
def watchers(arguments: argparse.Namespace) -> Iterator[Watchers]:
    """The observers that the flags ask for. What they recorded is kept if the block fails."""
    ranges = MinMax()
    if arguments.minmax:
        check_destination("--minmax", arguments.minmax, ranges.save, other_files(arguments, "minmax"))
    if arguments.trace:
        check_destination("--trace", arguments.trace, Path.touch, other_files(arguments, "trace"))
    compiling: list[Observer] = [Log()] if arguments.verbose else []
    compiling += [Dump(arguments.dump)] if arguments.dump else []
    try:
        yield Watchers(
            compiling,
            [ranges] if arguments.minmax else [],
            [Trace(arguments.trace)] if arguments.trace else [],
        )
    finally:
        if ranges.overall != ({}, {}):
            ranges.save(arguments.minmax)
            field("Ranges", str(arguments.minmax))
    if arguments.trace:
        field("Trace", str(arguments.trace), "ui.perfetto.dev opens it")
    if arguments.dump:
        field("Dumps", str(arguments.dump), "dot -Tsvg -O draws a .dot file")
