"""The workloads as onert_train alone runs them, for the benchmarks that compare it with itself."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import onert_train as ot

from .architectures import write_model
from .job import Job
from .network import Array
from .runners import with_onert_train
from .workloads import WORKLOADS, Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", type=Path, metavar="FOLDER", help="holds mlp.tflite and the rest (default: build them)")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")


@contextmanager
def model_files(given: Path | None, names: Iterable[str]) -> Iterator[dict[str, Path]]:
    """Yields the file of each model: in the given folder, or else built for the occasion."""
    with TemporaryDirectory() as scratch:
        files = {name: (given or Path(scratch)).absolute() / f"{name}.tflite" for name in names}
        for name, path in files.items():
            if not given:
                write_model(name, path)
            elif not path.is_file():
                raise SystemExit(f"error: {given} lacks {path.name}")
        yield files


def random_samples(model: ot.Model, count: int) -> tuple[Array, Array]:
    """Returns a classifier's inputs and one-hot labels."""
    source, result = model.graph.types([*model.graph.inputs, *model.graph.outputs])
    random, classes = np.random.default_rng(0), result.shape[-1]
    x = random.random((count, *source.shape[1:]), np.float32)
    return x, np.eye(classes, dtype=np.float32)[random.integers(classes, size=count)]


def trainer_for(model: ot.Model, workload: Workload, threads: int) -> ot.Trainer:
    job = Job(model.name, "", workload.last, threads, 0, loss=workload.loss)
    return with_onert_train.trainer_for(model, job, workload.batch)
