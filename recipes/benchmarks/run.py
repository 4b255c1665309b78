"""The benchmark's command line."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from .architectures import write_model
from .describe import describe
from .frameworks import FRAMEWORKS, OURS, PEERS, Framework
from .job import Job, Measurement
from .network import BenchmarkError, save_network
from .report import Result, as_json, markdown
from .workloads import PUBLISHED, WORKLOADS, Workload


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m recipes.benchmarks",
        description="Times a training step of onert_train and of its peers, each in a process of its own.",
    )
    add = parser.add_argument
    add("--models", type=Path, metavar="FOLDER", help="holds mlp.tflite and the rest (default: build them)")
    add(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, *PUBLISHED],
        default=list(WORKLOADS),
        help="default: all but --published",
    )
    add("--published", action="store_true", help="add minilm and resnet18, which are downloaded")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all that are installed")
    add("--ort-python", metavar="PATH", help="a Python with onnxruntime-training-cpu, numpy<2 and onnx<1.17")
    add("--threads", type=int, default=2, help="default: %(default)s")
    add("--seconds", type=float, default=1.5, help="of timed steps in each process (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(arguments)
    if options.threads < 1 or not options.seconds >= 0:
        parser.error("--threads must be at least 1, and --seconds at least 0")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    options.workloads = list(dict.fromkeys([*options.workloads, *(PUBLISHED if options.published else ())]))
    files = sorted({f"{WORKLOADS[name].model}.tflite" for name in options.workloads if name in WORKLOADS})
    if options.models and (missing := [file for file in files if not (options.models / file).is_file()]):
        parser.error(f"{options.models} lacks {', '.join(missing)}")
    return options


def installed(options: argparse.Namespace) -> dict[Framework, str]:
    """The version of each framework that will run."""
    versions = {}
    for name in dict.fromkeys([OURS, *options.peers]):
        framework = FRAMEWORKS[name]
        if name == "ort" and options.ort_python:
            # Not resolved: following a virtual environment's link would leave the environment.
            framework = framework._replace(python=str(Path(options.ort_python).absolute()))
        if version := framework.version():
            versions[framework] = version
        else:
            remedy = "see --ort-python" if name == "ort" else f"pip install {framework.distribution}"
            print(f"Skipping {name}, which is not installed ({remedy}).", file=sys.stderr)
    return versions


def run_workload(workload: Workload, frameworks: Sequence[Framework], options: argparse.Namespace) -> Result:
    """Runs the frameworks one straight after another, since a machine's speed drifts."""
    with TemporaryDirectory() as scratch:
        model = (options.models or Path(scratch)).absolute() / f"{workload.model}.tflite"
        if not options.models:
            write_model(workload.model, model)
        job = Job(str(model), scratch, workload.last, options.threads, options.seconds)
        network, weights = describe(model)
        save_network(job.folder, network, weights)
        rng = np.random.default_rng(0)
        x = rng.random((workload.batch, *network.input_shape), np.float32)
        job.save_arrays(
            x, np.eye(network.classes, dtype=np.float32)[rng.integers(network.classes, size=len(x))]
        )
        flops = network.step_flops(workload.batch, workload.last)
        return Result(workload, flops / 1e9, measure_each(workload, frameworks, job))


def run_published(workload: Workload, options: argparse.Namespace) -> Result:
    with TemporaryDirectory() as scratch:
        model = str(Path(scratch) / f"{workload.model}.onnx")
        job = Job(
            model,
            scratch,
            None,
            options.threads,
            options.seconds,
            workload.batch,
            workload.loss,
            checked_steps=5,
        )
        peer = FRAMEWORKS["pytorch"]._replace(runner="published")
        flops = peer.convert(job)
        return Result(workload, flops / 1e9, measure_each(workload, [FRAMEWORKS[OURS], peer], job))


def measure_each(workload: Workload, frameworks: Sequence[Framework], job: Job) -> dict[str, Measurement]:
    measurements = {}
    for framework in frameworks:
        measured = measurements[framework.name] = framework.measure(job)
        losses = " ".join(f"{loss:.5f}" for loss in measured.losses)
        print(
            f"{workload.name:<19}{framework.name:<12}{measured.step_ms:9.2f} ms   losses {losses}",
            file=sys.stderr,
        )
    return measurements


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        frameworks = installed(options)
        chosen = options.workloads
        results = [
            run_workload(WORKLOADS[name], list(frameworks), options) for name in chosen if name in WORKLOADS
        ]
        published = [run_published(PUBLISHED[name], options) for name in chosen if name in PUBLISHED]
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    versions = {framework.name: version for framework, version in frameworks.items()}
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    print(f"{processor()}, {options.threads} thread(s); {software}.")
    for group in filter(None, (results, published)):
        print(f"\n{markdown(group)}")
    if options.json:
        setting = {"processor": processor(), "threads": options.threads, "versions": versions}
        figures = (as_json(results) if results else {}) | (
            {"published": as_json(published)} if published else {}
        )
        options.json.write_text(json.dumps(setting | figures, indent=2) + "\n")
    disagreements = [message for result in results + published for message in result.disagreements()]
    for message in disagreements:
        print(f"error: {message}", file=sys.stderr)
    return 1 if disagreements else 0
