"""Sums the time of each layer."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from onert_train.ir import Origin, Phase
from onert_train.ir.text import aligned, count, shortened
from onert_train.observers.timing import Span, Timer

_PHASES = tuple(phase.value for phase in Phase)
_NAME_WIDTH = 32


class Row(NamedTuple):
    """One layer on one backend. Calls and seconds are means over the runs."""

    kind: str  # Of the runs: "training", "inference", "evaluation" or "gradients".
    layer: Origin
    backend: str
    calls: float
    forward: float
    backward: float
    update: float
    share: float  # Of all the layers' time.
    gflops: float | None  # Per second, of its convolutions and matmuls.


class Profile(Timer):
    """Times each layer. Print it for a table of each kind of run."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        """Forgets the runs so far. The first ones include set-up and, on xla, compilation."""
        self._runs: Counter[str] = Counter()
        self._sums: dict[str, dict[tuple[Origin, str], Counter[str]]] = {}

    def _record(self, kind: str, start: int, end: int, spans: Sequence[Span]) -> None:
        self._runs[kind] += 1
        layers = self._sums.setdefault(kind, defaultdict(Counter))
        for event, begun, ended in spans:
            sums = layers[event.layer, event.backend]
            sums["calls"] += 1
            sums[event.phase] += ended - begun
            if event.multiply_adds:
                sums["flop"] += 2 * event.multiply_adds
                sums["flop time"] += ended - begun

    @property
    def rows(self) -> list[Row]:
        """Returns a row for each layer in the file's order, followed by the loss."""
        return [row for kind in self._runs for row in self._rows(kind)]

    def _rows(self, kind: str) -> list[Row]:
        layers, runs = self._sums[kind], self._runs[kind]
        total = sum(sums[phase] for sums in layers.values() for phase in _PHASES)
        rows = []
        for (layer, backend), sums in layers.items():
            forward, backward, update = (sums[phase] / runs / 1e9 for phase in _PHASES)
            share = sum(sums[phase] for phase in _PHASES) / max(total, 1)
            gflops = sums["flop"] / sums["flop time"] if sums["flop time"] else None
            rows.append(
                Row(kind, layer, backend, sums["calls"] / runs, forward, backward, update, share, gflops)
            )
        return sorted(rows, key=lambda row: (row.layer.position < 0, row.layer, row.backend))

    def __str__(self) -> str:
        return "\n\n".join(map(self._table, self._runs)) or "No runs have been profiled."

    def _table(self, kind: str) -> str:
        rows = self._rows(kind)
        phases = [phase for phase in _PHASES if any(getattr(row, phase) for row in rows)]
        lines = [["#", "Operator", "Backend", "Calls", *map(str.title, phases), "Share", "GFLOP/s", "Name"]]
        lines += [
            [
                str(row.layer.position) if row.layer.position >= 0 else "",
                row.layer.kind,
                row.backend,
                f"{round(row.calls, 1):g}",
                *(_milliseconds(getattr(row, phase)) for phase in phases),
                f"{row.share:.1%}",
                "-" if row.gflops is None else f"{row.gflops:.1f}",
                shortened(row.layer.name, _NAME_WIDTH),
            ]
            for row in rows
        ]
        totals = [_milliseconds(sum(getattr(row, phase) for row in rows)) for phase in phases]
        lines.append(["", "total", "", f"{round(sum(row.calls for row in rows), 1):g}", *totals, "", "", ""])
        title = f"Milliseconds per run, the mean of {count(self._runs[kind], f'{kind} run')}"
        return "\n".join([title, *aligned(lines, right={0, *range(3, len(lines[0]) - 1)})])


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}" if seconds else "-"
