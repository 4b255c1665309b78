"""How the scores moved during training."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from onert_train.ir.text import count
from onert_train.metrics.streaming import higher_is_better, is_share
from onert_train.report.axes import Axis, epoch_axis, is_drawable, linear_axis, log_axis
from onert_train.report.charts import Series, line_chart
from onert_train.report.markup import Html, columns, figure, section, table, tag
from onert_train.report.run import Run
from onert_train.report.scores import score_label, score_text

# An error that spans more than this factor would lie flat on a linear axis for most of the run.
_LOG_SPAN = 100


def curves(run: Run) -> str:
    if not run.epochs:
        return ""
    names = dict.fromkeys(name.removeprefix("val_") for name in run.history if name != "seconds")
    remark = count(len(run.epochs), "epoch")
    if run.first_epoch > 1:
        remark += f", from epoch {run.first_epoch:,}"
    if run.best_epoch == 0:
        remark += "; none improved on the start, whose weights were restored"
    elif run.best_epoch is not None:
        remark += f"; the weights of epoch {run.best_epoch:,} were restored"
    # After one epoch, only the loss has more than a point to show.
    charts = [
        _chart(run, name) for name in names if len(run.epochs) > 1 or (name == "loss" and run.step_losses)
    ]
    numbers = _numbers(run)
    if len(run.epochs) > 1:
        numbers = tag("details", tag("summary", "The numbers of every epoch"), numbers)
    return section("Training", remark, columns(*charts), numbers)


def _chart(run: Run, name: str) -> Html:
    series = [
        Series(label, label, list(zip(run.epochs, run.history[key], strict=False)))
        for label, key in (("training", name), ("validation", f"val_{name}"))
        if key in run.history
    ]
    if name in run.start and series[-1].label == "validation":
        series[-1] = series[-1]._replace(points=[(run.first_epoch - 1, run.start[name]), *series[-1].points])
    if name == "loss" and run.step_losses:
        steps = Series("steps", "steps", run.step_losses, has_dots=False)
        if len(run.epochs) > 1:
            series.insert(0, steps)
        else:  # The steps are the training curve, rather than its background.
            series = [
                steps._replace(label="training", style="training"),
                *(s for s in series if s.label != "training"),
            ]
    points = [point for one in series for point in one.points]
    values = [value for _, value in points if is_drawable(value)]
    title = score_label(name)
    if not values:
        return figure(title, tag("p", "No value is finite.", class_="worse"))

    # An interrupted run has steps beyond its last whole epoch.
    start, end = run.first_epoch - 1, max(run.epochs[-1], *(at for at, _ in points))
    x = epoch_axis(start, end) if len(run.epochs) > 1 else linear_axis(start, end)
    y = _value_axis(run, name, values)
    title += ", log scale" if y.is_log else ""
    gaps = [max(ceil(at), run.first_epoch) for at, value in points if not is_drawable(value)]
    note = (
        tag("p", f"Values that are not finite are left out, first in epoch {min(gaps):,}.", class_="note")
        if gaps
        else ""
    )
    return figure(title, line_chart(title, series, x, y, run.best_epoch), note)


def _value_axis(run: Run, name: str, values: Sequence[float]) -> Axis:
    low, high = float(min(values)), float(max(values))
    if not higher_is_better(name, run.metrics) and low > 1e-30 and high > _LOG_SPAN * low:
        return log_axis(low, high)
    return linear_axis(low, high, percent=is_share(name))


def _numbers(run: Run) -> Html:
    rows = [
        [
            f"{epoch:,}",
            *(
                score_text(name, values[at]) if at < len(values) else ""
                for name, values in run.history.items()
            ),
        ]
        for at, epoch in enumerate(run.epochs)
    ]
    return table(["Epoch", *map(score_label, run.history)], rows, names=0)
