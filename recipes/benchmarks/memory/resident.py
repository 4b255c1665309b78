"""Resident memory beside what was planned, with and without a budget."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..report import figure, table
from ..workloads import WORKLOADS, Workload
from .photographs import write_folder
from .probes import job_for, probe, probes, step_ms

_SHARE, _SLACK_MIB = 0.05, 8
_STEPS, _EARLY, _LATE = 3, 100, 10_000
_BUDGET_MIB, _BATCHES, _SECONDS = 64, (8, 80), 2.0
_LIMIT_MIB = 128


def is_as_planned(growth_mib: float, planned_mib: float) -> bool:
    return abs(growth_mib - planned_mib) <= _SHARE * planned_mib + _SLACK_MIB


def growth(workloads: Sequence[Workload], files: Mapping[str, Path], threads: int) -> str:
    rows = []
    for workload in workloads:
        with job_for(workload, files[workload.model], threads) as job, probe(job) as trainer:
            reading = trainer.step(_STEPS)
        grown = reading.peak_mib - reading.before_mib
        rows.append(
            {
                "Workload": f"`{workload.name}`",
                "Before": f"{reading.before_mib:.1f}",
                "Peak": f"{reading.peak_mib:.1f}",
                "Growth": f"{grown:.1f}",
                "Planned": f"{reading.planned_mib:.1f}",
                "Difference": f"{grown - reading.planned_mib:+.1f}",
                f"Within {_SHARE:.0%} + {_SLACK_MIB} MiB": "yes"
                if is_as_planned(grown, reading.planned_mib)
                else "no",
            }
        )
    return f"### Resident memory from before the trainer is made to the peak, MiB\n\n{table(rows)}"


def flatness(files: Mapping[str, Path], threads: int) -> str:
    with job_for(WORKLOADS["mlp"], files["mlp"], threads) as job, probe(job) as trainer:
        early, late = trainer.step(_EARLY), trainer.step(_LATE - _EARLY)
    return (
        f"`mlp` has {early.resident_mib:.2f} MiB resident after {_EARLY} steps, "
        f"and {late.resident_mib:.2f} MiB after {_LATE:,}."
    )


def budget(files: Mapping[str, Path], threads: int) -> str:
    rows = []
    for batch in _BATCHES:
        with (
            job_for(WORKLOADS["mobilenet_v2"]._replace(batch=batch), files["mobilenet_v2"], threads) as job,
            probes([job, job._replace(budget=_BUDGET_MIB * 2**20)]) as pair,
        ):
            times, arrays = step_ms(pair, _SECONDS), sum(array.nbytes for array in job.load_arrays())
        for name, trainer, time in zip(("none", f"{_BUDGET_MIB} MiB"), pair, times, strict=True):
            last = trainer.readings[-1]
            rows.append(
                {
                    "Budget": name,
                    "Batch": str(batch),
                    "Planned, MiB": f"{last.planned_mib:.1f}",
                    "Process peak, MiB": f"{last.peak_mib:.1f}",
                    "Less the caller's batch": f"{last.peak_mib - arrays / 2**20:.1f}",
                    "Step, ms": f"{figure(time)} ({time / times[0]:.2f}x)",
                    "First losses": ", ".join(f"{each.loss:.5f}" for each in trainer.readings[:_STEPS]),
                }
            )
    return f"### MobileNetV2 with and without a budget\n\n{table(rows)}"


def limit(files: Mapping[str, Path], threads: int) -> str:
    workload = WORKLOADS["mobilenet_v2"]
    with job_for(workload, files["mobilenet_v2"], threads) as job:
        write_folder(job.folder / "photographs", 2)
        limited = job._replace(batch=workload.batch, budget=_LIMIT_MIB * 2**20)
        with probe(job) as free, probe(limited, "photographs_limited") as tight:
            times = step_ms([free, tight], _SECONDS)
    rows = [
        {
            "Run": name,
            "Process peak, MiB": f"{trainer.readings[-1].peak_mib:.1f}",
            "Step, ms": f"{figure(time)} ({time / times[0]:.2f}x)",
        }
        for name, trainer, time in zip(
            ("Steps alone, no limit", f"Decoding, training and export in {_LIMIT_MIB} MiB"),
            (free, tight),
            times,
            strict=True,
        )
    ]
    return f"### MobileNetV2 on 12-megapixel JPEGs and PNGs, batch {workload.batch}\n\n{table(rows)}"
