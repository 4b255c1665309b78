"""Measures and prints every table of docs/benchmarks.md: python -m recipes.benchmarks.page"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ..pages import DOCS, filled
from .workloads import ARCHITECTURES

PAGE = DOCS / "benchmarks.md"
_PATHS = ("models", "jobs", "gguf")  # The options that a section's command may need.


class Section(NamedTuple):
    """A block of the page, and the script under recipes/ that measures it."""

    command: str
    tables: int = 1  # The page shows the first so many of the script's tables.
    chart: str = ""
    names_versions: bool = False  # The script's first line has the machine and the peers' versions.


SECTIONS = {
    "workloads": Section("benchmarks --peak --models={models}", 2, "speed.svg", names_versions=True),
    "architectures": Section(
        f"benchmarks --peak --workloads {' '.join(ARCHITECTURES)}", 2, "architectures.svg"
    ),
    "published": Section("benchmarks --peak --workloads minilm resnet18", 2),
    "photos": Section("benchmarks.photos {jobs}/models/mobilenet_v1_float.tflite {jobs}/photos"),
    "quantized": Section("benchmarks.quantized {jobs}/models/mobilenet_v1_uint8.tflite"),
    "budget": Section(
        "benchmarks.memory curves --curves-of mobilenet_v2 --models={models}", chart="budget.svg"
    ),
    "limit": Section("benchmarks.memory budget limit --models={models}", 2),
    "tradeoffs": Section("memory_tradeoffs"),
    "lora": Section("benchmarks.lora"),
    "language": Section("benchmarks.language {gguf}"),
}


def block(section: Section, output: str) -> str:
    """Returns what the page shows of a script's output."""
    tables = re.findall(r"(?:^### .*\n\n)?(?:^\|.*\n)+", output, re.MULTILINE)[: section.tables]
    unpadded = [re.sub(r"-{4,}", "---", re.sub(" +", " ", table)) for table in tables]
    return "\n".join([output.partition("\n")[0] + "\n", *unpadded] if section.names_versions else unpadded)


def command(name: str, options: argparse.Namespace) -> list[str]:
    section = SECTIONS[name]
    paths = {key: path.absolute() for key in _PATHS if (path := getattr(options, key))}
    module, *words = (word.format(**paths) for word in section.command.split())
    if options.write and section.chart:
        words += ["--chart", str(DOCS / section.chart)]
    if options.ort_python and name == "workloads":
        words += ["--ort-python", str(options.ort_python.absolute())]
    return [sys.executable, "-m", f"recipes.{module}", *words]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m recipes.benchmarks.page", description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, metavar="FOLDER", help="holds mlp.tflite and the rest")
    add("--jobs", type=Path, metavar="FOLDER", help="holds photos/, and MobileNetV1 in models/")
    add("--gguf", type=Path, metavar="FILE", help="SmolLM2-135M-Instruct at Q4_K_M")
    add("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="default: all")
    add("--ort-python", type=Path, metavar="PATH", help="a Python with onnxruntime-training-cpu")
    add("--write", action="store_true", help="also put the tables and charts into the page")
    options = parser.parse_args(arguments)
    for name, key in product(options.only, _PATHS):
        if f"{{{key}}}" in SECTIONS[name].command and getattr(options, key) is None:
            parser.error(f"the section {name} needs --{key}; --only chooses sections")
    failed = []
    for name in options.only:
        run = subprocess.run(command(name, options), cwd=DOCS.parent, stdout=subprocess.PIPE, text=True)
        print(f"## {name}\n\n{run.stdout}", flush=True)
        if run.returncode:
            failed.append(name)
        elif options.write:
            PAGE.write_text(filled(PAGE, {name: block(SECTIONS[name], run.stdout)}), "utf-8")
    if failed:
        print(f"error: these failed, and stay as they were in the page: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
