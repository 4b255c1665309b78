"""What the run took: memory and time."""

from __future__ import annotations

import numpy as np

from onert_train.ir.text import size
from onert_train.report.axes import epoch_axis, is_drawable, linear_axis
from onert_train.report.charts import bar_chart
from onert_train.report.markup import columns, figure, figures, section, tag
from onert_train.report.run import Run


def costs(run: Run) -> str:
    parts = [part for part in (_memory(run), _time(run)) if part]
    return section("Memory and time", "", columns(*parts)) if parts else ""


def _memory(run: Run) -> str:
    kinds = sorted((item for item in run.bytes_by_kind.items() if item[1]), key=lambda item: -item[1])
    planned = sum(nbytes for _, nbytes in kinds)
    totals = {"Planned": planned, "Budget": run.budget, "Peak resident": run.peak_resident}
    if not any(totals.values()):
        return ""
    rows = [
        tag(
            "tr",
            tag("td", kind, class_="name"),
            tag("td", tag("div", style=f"width:{nbytes / kinds[0][1]:.1%}"), class_="bar"),
            tag("td", size(nbytes)),
            tag("td", f"{nbytes / planned:.0%}", class_="faint"),
        )
        for kind, nbytes in kinds
    ]
    return figure(
        "Memory by kind",
        figures((label, size(nbytes)) for label, nbytes in totals.items() if nbytes),
        tag("table", tag("tbody", *rows), class_="list"),
    )


def _time(run: Run) -> str:
    timed = zip(run.epochs, run.history.get("seconds", ()), strict=False)
    points = [(epoch, seconds) for epoch, seconds in timed if is_drawable(seconds)]
    total = sum(seconds for _, seconds in points)
    if total <= 0:
        return ""
    rate = run.samples * len(points) / total
    totals = [("Total", _duration(total))]
    if len(points) > 1:
        # The median, because the first epoch may also fill the cache of the frozen layers.
        totals.append(("Median epoch", _duration(float(np.median([seconds for _, seconds in points])))))
    if run.samples:
        totals.append(("Samples a second", f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"))
    if len(points) == 1:
        return figure("Time", figures(totals))
    x = epoch_axis(run.first_epoch - 0.5, run.epochs[-1] + 0.5)
    y = linear_axis(0, max(seconds for _, seconds in points))
    return figure("Seconds per epoch", figures(totals), bar_chart("Seconds per epoch", points, x, y))


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
