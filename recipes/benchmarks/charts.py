"""The benchmarks' charts, as small SVG files. Only this module needs matplotlib."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from .frameworks import OURS
from .report import Result

_INK, _MUTED, _GRID, _BLUE, _PALE_BLUE, _ORANGE = (
    "#1f2328",
    "#656d76",
    "#e6e8eb",
    "#0b62b3",
    "#cfe3f7",
    "#e0612f",
)
_PEERS = {
    "pytorch": ("PyTorch", _ORANGE, "o"),
    "eager": ("PyTorch, eager", _ORANGE, "o"),
    "compiled": ("torch.compile", "#7c5cc4", "s"),
    "ort": ("ONNX Runtime", "#7c5cc4", "s"),
    "jax": ("JAX", "#1b9e77", "^"),
    "onert": ("onert", "#57606a", "D"),
}
_STYLE = {
    # Text stays text, which keeps the file small, and equal figures give equal files.
    "svg.fonttype": "none",
    "svg.hashsalt": OURS,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "text.color": _INK,
    "axes.labelcolor": _MUTED,
    "axes.edgecolor": _MUTED,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "grid.color": _GRID,
    "legend.frameon": False,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
}


class Point(NamedTuple):
    label: str
    peak_mib: float
    step_ms: float


class Curve(NamedTuple):
    title: str
    ours: Sequence[Point]  # From the smallest budget to none.
    peers: Sequence[Point]  # PyTorch, and PyTorch with checkpoints.


def chart_path(text: str) -> Path:
    """Checks a chart's path for argparse, so that a chart that cannot be drawn costs no run."""
    path = Path(text)
    if path.suffix != ".svg" or path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not an .svg file in a folder that exists")
    if not find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("charts need matplotlib: pip install matplotlib")
    return path


@contextmanager
def _figure(path: Path, height: float) -> Iterator[Any]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):
        figure = Figure((7.6, height), layout="constrained")
        yield figure
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def draw_speedups(results: Sequence[Result], setting: str, path: Path) -> None:
    """Draws a row for each workload: a mark for each peer, and a bar that ends at the fastest."""
    ratios = [result.ratios("step_ms") for result in results]
    lowest, highest = ([pick(row.values()) for row in ratios] for pick in (min, max))
    rows = range(len(results))
    with _figure(path, 1.25 + 0.29 * len(results)) as figure:
        axes = figure.subplots()
        axes.barh(rows, [ratio - 1 for ratio in lowest], 0.62, left=1, color=_PALE_BLUE)
        axes.axvline(1, color=_MUTED, linewidth=0.8)
        for peer, (label, colour, marker) in _PEERS.items():
            if points := [(row[peer], at) for at, row in enumerate(ratios) if peer in row]:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=label, ms=6.5, mec="white")
        axes.set_xscale("log")
        ticks = [0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100, 200]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.set_xticks([], minor=True)
        axes.set_xlim(min(1, 0.9 * min(lowest)), 1.25 * max(1.6, *highest))
        axes.set_yticks(rows, [result.workload.name for result in results])
        axes.invert_yaxis()
        axes.grid(axis="x")
        margin = axes.secondary_yaxis("right")
        margin.set_yticks(rows, [f"{ratio:.2f}x" for ratio in lowest], color=_BLUE, weight="bold")
        margin.set_ylabel("over the fastest peer", color=_BLUE)
        axes.set_xlabel(f"The peer's step time over ours. {setting}")
        axes.set_title(f"Speed-up of a training step in {OURS} over each peer", pad=24)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderpad=0, handlelength=0.8)


def draw_curves(curves: Sequence[Curve], setting: str, path: Path) -> None:
    with _figure(path, 3.5) as figure:
        for axes, curve in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves, strict=True):
            _draw_curve(axes, curve)
        figure.axes[0].set_ylabel("Step, ms")
        figure.supxlabel(f"Peak resident memory of the process, MiB. {setting}", size=9, color=_MUTED)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper left", ncols=3)


def _draw_curve(axes: Any, curve: Curve) -> None:
    _, peaks, times = zip(*curve.ours, strict=True)
    axes.plot(peaks, times, "o-", color=_BLUE, ms=5.5, mec="white", label=f"{OURS}, by budget")
    for point, fill in zip(curve.peers, (_ORANGE, "white"), strict=True):
        axes.plot(point.peak_mib, point.step_ms, "s", color=_ORANGE, mfc=fill, mew=1.5, label=point.label)
    for label, *place in curve.ours:
        # Slanted, because close budgets give close points.
        slant = {"rotation": 55, "rotation_mode": "anchor", "textcoords": "offset points"}
        axes.annotate(label, place, (3, 5), size=7.5, color=_BLUE, **slant)
    _, peaks, times = zip(*curve.ours, *curve.peers, strict=True)
    axes.set_xscale("log")
    digits = (1, 1.5, 2, 3, 5, 7) if max(peaks) > 4 * min(peaks) else range(1, 10)
    ticks = [digit * 10**power for power in (1, 2, 3) for digit in digits]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set(xlim=(min(peaks) / 1.15, max(peaks) * 1.15), ylim=(0, 1.3 * max(times)), title=curve.title)
    axes.grid()
