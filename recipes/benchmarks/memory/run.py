"""The memory benchmark's command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from .. import ours
from ..charts import chart_path, draw_curves
from ..machine import processor
from ..network import BenchmarkError
from ..workloads import WORKLOADS
from . import compiling, curves, resident

_PARTS = {
    "growth": "resident memory beside the plan, and over a long run",
    "budget": "MobileNetV2 in 64 MiB",
    "limit": "MobileNetV2 on 12-megapixel images, in 128 MiB for the whole process",
    "compile": "the time to compile a short graph and a long one",
    "curves": "step time against budget, beside PyTorch",
}


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m recipes.benchmarks.memory",
        description="Measures memory, and what a budget costs. Each trainer has a process of its own.",
    )
    add = parser.add_argument
    listed = "; ".join(f"{name}: {meaning}" for name, meaning in _PARTS.items())
    add("parts", nargs="*", metavar="PART", help=f"{listed} (default: all but curves)")
    ours.add_arguments(parser)
    add("--threads", type=int, default=2, help="default: %(default)s")
    add(
        "--curves-of",
        nargs="+",
        choices=curves.TITLES,
        default=list(curves.TITLES),
        help="minilm is downloaded",
    )
    add("--seconds", type=float, default=12, help="of timed steps for each curve (default: %(default)s)")
    add("--chart", type=chart_path, metavar="FILE.svg", help="draw the curves")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in _PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(_PARTS)}")
    options.parts = options.parts or [part for part in _PARTS if part != "curves"]
    if options.chart and "curves" not in options.parts:
        parser.error("--chart draws the part `curves`, so name it")
    if "curves" in options.parts and not find_spec("torch"):
        parser.error("the curves need PyTorch: pip install '.[bench]'")
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    if sys.platform != "linux":
        parser.error("resident memory is read from /proc, which needs Linux")
    return options


def sections(options: argparse.Namespace) -> Iterator[str]:
    threads, setting = options.threads, f"{processor()}, {options.threads} thread(s)."
    yield setting
    if "growth" in options.parts:
        workloads = [WORKLOADS[name] for name in options.workloads]
        with ours.model_files(options.models, {"mlp", *(each.model for each in workloads)}) as files:
            yield resident.growth(workloads, files, threads)
            yield resident.flatness(files, threads)
    if "budget" in options.parts:
        with ours.model_files(options.models, ["mobilenet_v2"]) as files:
            yield resident.budget(files, threads)
    if "limit" in options.parts:
        with ours.model_files(options.models, ["mobilenet_v2"]) as files:
            yield resident.limit(files, threads)
    if "compile" in options.parts:
        yield compiling.growth(threads)
    if "curves" in options.parts:
        measured = []
        with ours.model_files(options.models, WORKLOADS.keys() & options.curves_of) as files:
            for name in options.curves_of:
                measured.append(curves.measure(name, files.get(name), threads, options.seconds))
                yield curves.markdown(measured[-1])
        if options.chart:
            draw_curves(measured, setting, options.chart)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        for section in sections(parse(arguments)):
            print(section, end="\n\n", flush=True)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
