"""Compares the measurements: whether the losses agree, and by what ratios the costs differ."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from statistics import geometric_mean
from typing import Any, NamedTuple

from .frameworks import OURS
from .job import Measurement
from .workloads import Workload

# The first loss differs by rounding alone. Adam then moves a weight whose gradient is mere rounding by a
# whole step, in either direction, so later losses may also differ by a share of how far they have moved.
ROUNDING = 5e-5
DRIFT = 0.01

METRICS = {
    "step_ms": "Median step, ms",
    "peak_mib": "Peak resident memory, MiB",
    "first_step_s": "From process start to the end of the first step, s",
}


def losses_agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    return all(
        abs(a - b) <= ROUNDING * max(ours[0], 1) + DRIFT * abs(a - ours[0])
        for a, b in zip(ours, theirs, strict=True)
    )


class Result(NamedTuple):
    workload: Workload
    gflop: float
    measurements: Mapping[str, Measurement]  # By framework.

    def disagreements(self) -> list[str]:
        ours = self.measurements[OURS].losses
        if not all(map(isfinite, ours)):
            return [f"{self.workload.name}: the losses of {OURS} are {ours}"]
        return [
            f"{self.workload.name}: the losses of {name} are {theirs.losses}, but those of {OURS} are {ours}"
            for name, theirs in self.measurements.items()
            if not losses_agree(ours, theirs.losses)
        ]

    def ratios(self, metric: str) -> dict[str, float]:
        """Returns each peer's cost over ours, and the lowest of these where there are several."""
        costs = {name: getattr(measurement, metric) for name, measurement in self.measurements.items()}
        ratios = {name: cost / costs[OURS] for name, cost in costs.items() if name != OURS}
        return ratios | {"best peer": min(ratios.values())} if len(ratios) > 1 else ratios


def mean_ratios(results: Sequence[Result], metric: str) -> dict[str, float]:
    ratios = [result.ratios(metric) for result in results]
    return {name: geometric_mean(row[name] for row in ratios) for name in ratios[0]}


def markdown(results: Sequence[Result], peak: float | None = None) -> str:
    """Formats the results. `peak` is the machine's, in GFLOP/s."""
    legend = f"In brackets: the peer's figure over that of {OURS}, so above 1 favours {OURS}."
    tables = (f"### {title}\n\n{table(_rows(results, metric, peak))}" for metric, title in METRICS.items())
    return "\n\n".join([legend, *tables] if len(results[0].measurements) > 1 else tables)


def as_json(results: Sequence[Result]) -> dict[str, Any]:
    workloads = [
        {
            **result.workload._asdict(),
            "gflop": result.gflop,
            "losses_agree": not result.disagreements(),
            "measurements": {name: figures._asdict() for name, figures in result.measurements.items()},
            "ratios": {metric: result.ratios(metric) for metric in METRICS},
        }
        for result in results
    ]
    return {"workloads": workloads, "geometric_means": {m: mean_ratios(results, m) for m in METRICS}}


def from_json(saved: Mapping[str, Any]) -> list[Result]:
    return [
        Result(
            Workload(*(row[name] for name in Workload._fields if name in row)),
            row["gflop"],
            {name: Measurement(**figures) for name, figures in row["measurements"].items()},
        )
        for row in saved.get("workloads", ())
    ]


def _rows(results: Sequence[Result], metric: str, peak: float | None) -> list[dict[str, str]]:
    means = mean_ratios(results, metric)
    rows = [_cells(result, metric, peak) for result in results]
    if means:
        rows.append({"Workload": "Geometric mean"} | {name: f"({mean:.2f}x)" for name, mean in means.items()})
    return rows


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """Returns Markdown, with the first row's keys as the header, and all columns but the first flush right."""
    columns = list(rows[0])
    widths = {column: max(len(column), *(len(row.get(column, "")) for row in rows)) for column in columns}

    def line(cells: Iterable[str]) -> str:
        first, *rest = zip(cells, widths.values(), strict=True)
        return f"| {' | '.join([first[0].ljust(first[1]), *(cell.rjust(width) for cell, width in rest)])} |"

    rule = ["-" * (width - 1) + ("-" if column == columns[0] else ":") for column, width in widths.items()]
    return "\n".join(
        map(line, [columns, rule, *([row.get(column, "") for column in columns] for row in rows)])
    )


def _cells(result: Result, metric: str, peak: float | None) -> dict[str, str]:
    cells = {"Workload": f"`{result.workload.name}`", "Batch": str(result.workload.batch)}
    if metric == "step_ms":
        cells["GFLOP"] = figure(result.gflop)
        rate = 1e3 * result.gflop / result.measurements[OURS].step_ms
        cells["Our GFLOP/s"] = figure(rate)
        if peak:
            cells["Of the peak"] = f"{rate / peak:.0%}"
    cells |= {name: figure(getattr(figures, metric)) for name, figures in result.measurements.items()}
    for name, ratio in result.ratios(metric).items():
        cells[name] = f"{cells.get(name, '')} ({ratio:.2f}x)".lstrip()
    return cells


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
