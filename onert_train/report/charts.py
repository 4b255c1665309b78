"""Charts over the epochs, as SVG. Places are percentages, so a chart stretches while its text keeps its size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from onert_train.report.axes import Axis, is_drawable
from onert_train.report.markup import Html, joined, tag

Point = tuple[float, float]

_MOST_DOTS = 24


class Series(NamedTuple):
    label: str
    style: str  # A class of the style sheet.
    points: Sequence[Point]
    has_dots: bool = True


def line_chart(title: str, series: Sequence[Series], x: Axis, y: Axis, best: int | None) -> Html:
    marks = [tag("g", *_line(one, x, y), class_=one.style) for one in series]
    keys = [(one.label, one.style) for one in series]
    if best is not None and x.low <= best <= x.high:
        at = _across(x, best)
        marks.insert(0, tag("line", x1=at, x2=at, y1=0, y2="100%", class_="best"))
        keys.append((f"best epoch, {best:,}", "best"))
    legend = tag("p", *(tag("span", label, class_=style) for label, style in keys), class_="legend")
    return joined([legend, _frame(title, x, y, marks)])


def bar_chart(title: str, points: Sequence[Point], x: Axis, y: Axis) -> Html:
    # Gaps between very thin bars would shimmer.
    half = 0.35 if len(points) <= 60 else 0.5
    outline = "".join(
        f"M{_stretched(x, y, at - half, y.low)}V{1000 * (1 - y.position(value)):.1f}"
        f"H{1000 * x.position(at + half):.1f}V1000Z"
        for at, value in points
    )
    return _frame(title, x, y, [_stretching(tag("path", d=outline, class_="bars"))])


def _line(series: Series, x: Axis, y: Axis) -> Iterator[Html]:
    runs = [list(run) for drawn, run in groupby(series.points, lambda point: is_drawable(point[1])) if drawn]
    outline = "".join("M" + " ".join(_stretched(x, y, *point) for point in run) for run in runs)
    yield _stretching(tag("path", d=outline))
    for run in runs:
        if len(run) == 1 or (series.has_dots and len(series.points) <= _MOST_DOTS):
            for at, value in run:
                yield tag("circle", cx=_across(x, at), cy=_down(y, value), r=3)


def _frame(title: str, x: Axis, y: Axis, marks: Sequence[Html]) -> Html:
    parts = []
    for value, label in y.ticks:
        at = _down(y, value)
        parts.append(tag("line", x1=0, x2="100%", y1=at, y2=at, class_="base" if value == y.low else "grid"))
        parts.append(tag("text", label, x=-8, y=at, dy=4, text_anchor="end"))
    for value, label in x.ticks:
        parts.append(tag("text", label, x=_across(x, value), y="100%", dy=18, text_anchor="middle"))
    parts.append(tag("text", "epoch", x="50%", y="100%", dy=35, text_anchor="middle"))
    margin = max(5, *(len(label) for _, label in y.ticks))
    drawing = tag("svg", *parts, *marks, role="img", aria_label=title)
    return tag("div", drawing, class_="chart", style=f"padding-left:calc({margin}ch + 14px)")


def _stretching(path: Html) -> Html:
    return tag("svg", path, viewBox="0 0 1000 1000", preserveAspectRatio="none")


def _stretched(x: Axis, y: Axis, at: float, value: float) -> str:
    return f"{1000 * x.position(at):.1f},{1000 * (1 - y.position(value)):.1f}"


def _across(x: Axis, value: float) -> str:
    return f"{x.position(value):.2%}"


def _down(y: Axis, value: float) -> str:
    return f"{1 - y.position(value):.2%}"
