"""The benchmark's command line."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from .architectures import write_model
from .charts import chart_path, draw_speedups
from .contest import measure_in_turns
from .describe import describe
from .frameworks import COMPILED, EAGER, FRAMEWORKS, OURS, PEERS, Framework
from .job import Job, Measurement
from .machine import peak_gflops, processor
from .network import BenchmarkError, Network, save_network
from .report import Result, as_json, from_json, markdown
from .workloads import ARCHITECTURES, PUBLISHED, WORKLOADS, Workload

# Each has its flag, its tables and its key in the JSON file.
EXPORTED = {"architectures": ARCHITECTURES, "published": PUBLISHED}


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
        choices=[*WORKLOADS, *ARCHITECTURES, *PUBLISHED],
        default=list(WORKLOADS),
        help="default: the eight from .tflite files",
    )
    add("--architectures", action="store_true", help="add the models that are exported from PyTorch")
    add("--published", action="store_true", help="add minilm and resnet18, which are downloaded")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all that are installed")
    add("--ort-python", metavar="PATH", help="a Python with onnxruntime-training-cpu, numpy<2 and onnx<1.17")
    add("--threads", type=int, default=2, help="default: %(default)s")
    add("--seconds", type=float, default=1.5, help="of timed steps in each process (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--from-json", type=Path, metavar="FILE", help="run nothing, and report what --json wrote")
    add("--chart", type=chart_path, metavar="FILE.svg", help="draw our speed-up over each peer")
    add("--peak", action="store_true", help="measure the machine's peak, and show our share of it")
    options = parser.parse_args(arguments)
    if options.threads < 1 or not options.seconds >= 0:
        parser.error("--threads must be at least 1, and --seconds at least 0")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    added = [name for flag, group in EXPORTED.items() if getattr(options, flag) for name in group]
    options.workloads = list(dict.fromkeys([*options.workloads, *added]))
    files = sorted({f"{WORKLOADS[name].model}.tflite" for name in options.workloads if name in WORKLOADS})
    if options.models and (missing := [file for file in files if not (options.models / file).is_file()]):
        parser.error(f"{options.models} lacks {', '.join(missing)}")
    return options


def installed(options: argparse.Namespace) -> dict[Framework, str]:
    """Returns the version of each framework that will run."""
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


def write_job(job: Job, batch: int) -> Network:
    """Fills the job's folder with the description of its model, and a random batch."""
    network, weights = describe(Path(job.model))
    save_network(job.folder, network, weights)
    rng = np.random.default_rng(0)
    x = rng.random((batch, *network.input_shape), np.float32)
    job.save_arrays(x, np.eye(network.classes, dtype=np.float32)[rng.integers(network.classes, size=batch)])
    return network


def run_workload(workload: Workload, frameworks: Sequence[Framework], options: argparse.Namespace) -> Result:
    with TemporaryDirectory() as scratch:
        model = (options.models or Path(scratch)).absolute() / f"{workload.model}.tflite"
        if not options.models:
            write_model(workload.model, model)
        job = Job(str(model), scratch, workload.last, options.threads, options.seconds)
        flops = write_job(job, workload.batch).step_flops(workload.batch, workload.last)
        return Result(workload, flops / 1e9, measure_each(workload, frameworks, job))


def run_exported(workload: Workload, options: argparse.Namespace) -> Result:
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
            batch_norm=workload.batch_norm,
        )
        flops = EAGER.convert(job)
        return Result(workload, flops / 1e9, measure_each(workload, [FRAMEWORKS[OURS], EAGER, COMPILED], job))


def measure_each(workload: Workload, frameworks: Sequence[Framework], job: Job) -> dict[str, Measurement]:
    measurements = measure_in_turns(frameworks, job)
    for name, measured in measurements.items():
        losses = " ".join(f"{loss:.5f}" for loss in measured.losses)
        print(
            f"{workload.name:<19}{name:<12}{measured.step_ms:9.2f} ms   losses {losses}",
            file=sys.stderr,
        )
    return measurements


def measure_all(options: argparse.Namespace) -> dict[str, Any]:
    """Returns what --json writes."""
    frameworks, chosen = installed(options), options.workloads
    peak = peak_gflops(options.threads) if options.peak else None
    results = [
        run_workload(WORKLOADS[name], list(frameworks), options) for name in chosen if name in WORKLOADS
    ]
    exported = {
        key: [run_exported(group[name], options) for name in chosen if name in group]
        for key, group in EXPORTED.items()
    }
    return {
        "processor": processor(),
        "threads": options.threads,
        "peak_gflops": peak,
        "versions": {framework.name: version for framework, version in frameworks.items()},
        **(as_json(results) if results else {}),
        **{key: as_json(group) for key, group in exported.items() if group},
    }


def load(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_text())
        if not {"processor", "threads", "versions"} <= record.keys() or not any(groups(record)):
            raise ValueError("it holds no run")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BenchmarkError(f"cannot read {path} as a file that --json wrote: {error}") from None
    return record


def groups(record: Mapping[str, Any]) -> list[list[Result]]:
    return list(filter(None, map(from_json, [record, *(record.get(key, {}) for key in EXPORTED)])))


def report(record: Mapping[str, Any], options: argparse.Namespace) -> list[str]:
    """Prints and writes what the options ask for, and returns the faults."""
    machine = f"{record['processor']}, {record['threads']} thread(s)"
    peak = record.get("peak_gflops")
    speed = f", peak {peak:.0f} GFLOP/s" if peak else ""
    print(
        f"{machine}{speed}; {', '.join(f'{name} {version}' for name, version in record['versions'].items())}."
    )
    for group in groups(record):
        print(f"\n{markdown(group, peak)}")
    if options.json:
        options.json.write_text(json.dumps(record, indent=2) + "\n")
    results = [result for group in groups(record) for result in group]
    if options.chart:
        if not (compared := [result for result in results if len(result.measurements) > 1]):
            raise BenchmarkError("--chart needs a run with at least one peer")
        draw_speedups(compared, f"{machine}.", options.chart)
    return [message for result in results for message in result.disagreements()]


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    try:
        faults = report(load(options.from_json) if options.from_json else measure_all(options), options)
    except BenchmarkError as error:
        faults = [str(error)]
    for message in faults:
        print(f"error: {message}", file=sys.stderr)
    return 1 if faults else 0
