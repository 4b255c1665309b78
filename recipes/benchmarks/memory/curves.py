"""Step time against peak memory: onert_train under several budgets, and PyTorch with and without checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import onert_train as ot
from onert_train.compiler.memory.budget import shown_size

from ..charts import Curve, Point
from ..frameworks import EAGER, OURS
from ..job import Job
from ..network import BenchmarkError
from ..report import figure, losses_agree, table
from ..runners.with_onert_train import build
from ..workloads import PUBLISHED, WORKLOADS
from .probes import Probe, job_for, probe, probes, step_ms

TITLES = {"mobilenet_v2": "MobileNetV2", "minilm": "MiniLM"}
_BUDGETS, _CHECKED_STEPS = 4, 3


def measure(name: str, model: Path | None, threads: int, seconds: float) -> Curve:
    """Measures one curve. `model` is None for one that is published."""
    with (
        _job(name, model, threads) as job,
        probes([job, job._replace(checkpoints=True)], "with_pytorch" if model else "exported") as peers,
        probe(job) as free,
    ):
        budgets = _budgets(job, free)
        with probes([job._replace(budget=budget) for budget in budgets]) as limited:
            everyone = [*limited, free, *peers]
            times = step_ms(everyone, seconds)
    labels = [*map(shown_size, budgets), "no budget", "PyTorch", "PyTorch, checkpoints"]
    losses = [[reading.loss for reading in each.readings[:_CHECKED_STEPS]] for each in everyone]
    for label, theirs in zip(labels, losses, strict=True):
        if not losses_agree(losses[len(budgets)], theirs):
            raise BenchmarkError(f"{name}, {label}: the losses are {theirs}, not {losses[len(budgets)]}")
    points = [
        Point(label, each.readings[-1].peak_mib, time)
        for label, each, time in zip(labels, everyone, times, strict=True)
    ]
    return Curve(
        f"{TITLES[name]}, batch {(WORKLOADS | PUBLISHED)[name].batch}",
        points[: -len(peers)],
        points[-len(peers) :],
    )


def markdown(curve: Curve) -> str:
    free = curve.ours[-1]
    named = [point._replace(label=f"{OURS}, {point.label}") for point in curve.ours]
    rows = [
        {
            "Trainer": point.label,
            "Process peak, MiB": figure(point.peak_mib),
            "Step, ms": f"{figure(point.step_ms)} ({point.step_ms / free.step_ms:.2f}x)",
        }
        for point in (*named, *curve.peers)
    ]
    return f"### Step time against memory: {curve.title}\n\n{table(rows)}"


@contextmanager
def _job(name: str, model: Path | None, threads: int) -> Iterator[Job]:
    if model:
        with job_for(WORKLOADS[name], model, threads) as job:
            yield job
        return
    with TemporaryDirectory() as scratch:
        workload = PUBLISHED[name]
        job = Job(f"{scratch}/{name}.onnx", scratch, None, threads, 0, workload.batch, workload.loss)
        EAGER.convert(job)
        yield job


def _budgets(job: Job, free: Probe) -> list[int]:
    """Returns budgets from the smallest possible towards what the fastest plan takes, in equal ratios."""
    try:
        build(job._replace(budget=1))()
    except ot.BudgetError as error:
        sizes = np.geomspace(error.smallest_bytes / 2**20, free.step().planned_mib, _BUDGETS, endpoint=False)
        return sorted({int(np.ceil(size)) * 2**20 for size in sizes})
    raise BenchmarkError("the planner accepted a budget of one byte")
