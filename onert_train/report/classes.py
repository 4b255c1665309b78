"""Which classes the model gets right, and which it confuses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onert_train.ir import Array
from onert_train.ir.text import count, shortened
from onert_train.report.markup import Html, columns, figure, joined, section, table, tag
from onert_train.report.run import Run

_MOST_IN_A_MATRIX = 20
_MOST_SIDE_BY_SIDE = 10
_MOST_LISTED = 12
_LONGEST_LEVEL_NAME = 3
_NONE = "\N{EN DASH}"


def classes(run: Run) -> str:
    after = run.confusion_after
    if after is None:
        return ""
    stages = {"after": after}
    # With another number of classes, the same row need not mean the same class.
    if run.confusion_before is not None and run.confusion_before.shape == after.shape:
        stages = {"before": run.confusion_before, **stages}
    names = [run.classes[at] if at < len(run.classes) else str(at) for at in range(len(after))]
    # A matrix leaves out samples whose prediction is NaN. They are still misses.
    totals = np.max([matrix.sum(1) for matrix in stages.values()], axis=0)
    lost = int(totals.sum() - after.sum())
    note = (
        tag("p", f"After training, there is no prediction for {count(lost, 'sample')}.", class_="note")
        if lost
        else ""
    )

    if len(names) > _MOST_IN_A_MATRIX:
        present = np.flatnonzero(totals)
        weakest = present[np.argsort(after.diagonal()[present] / totals[present], kind="stable")]
        return section(
            "Classes",
            f"{len(names):,} classes" + (f", {len(present):,} of them with samples" if 0 in totals else ""),
            note,
            figure("Most confused pairs", _pairs(stages, names)),
            figure("Classes with the lowest recall", _rates(stages, names, totals, weakest[:_MOST_LISTED])),
        )
    matrices = [figure(stage.capitalize(), _matrix(matrix, names)) for stage, matrix in stages.items()]
    return section(
        "Classes",
        "Rows are true classes and columns are predictions. A cell's colour deepens with its share of the row.",
        note,
        columns(*matrices) if len(names) <= _MOST_SIDE_BY_SIDE else joined(matrices),
        figure("Recall and precision", _rates(stages, names, totals, range(len(names)))),
    )


def _matrix(matrix: Array, names: Sequence[str]) -> Html:
    is_level = len(names) <= 2 or max(map(len, names)) <= _LONGEST_LEVEL_NAME
    heads = (tag("th", _name(name), scope="col") for name in names)
    rows = [
        tag(
            "tr",
            tag("th", _name(name), scope="row"),
            *(_cell(int(n), int(row.sum()), at == true) for at, n in enumerate(row)),
        )
        for true, (name, row) in enumerate(zip(names, matrix, strict=True))
    ]
    head = tag("thead", tag("tr", tag("td"), *heads), class_=None if is_level else "upright")
    style = "matrix" if len(names) > 5 else "matrix roomy"
    return tag("div", tag("table", head, tag("tbody", *rows), class_=style), class_="scrolls")


def _cell(samples: int, total: int, is_right: bool) -> Html:
    if not samples:
        return tag("td", "0", class_="empty")
    # The root keeps a few mistakes visible, and the ceiling keeps the number legible.
    strength = 0.06 + 0.56 * (samples / total) ** 0.5
    shade = f"background:rgb(var(--{'right' if is_right else 'wrong'})/{strength:.2f})"
    return tag("td", f"{samples:,}", style=shade, title=f"{samples / total:.1%} of the row")


def _rates(stages: Mapping[str, Array], names: Sequence[str], totals: Array, shown: Iterable[int]) -> Html:
    def rate(at: int, total: int, matrix: Array) -> str:
        return f"{matrix[at, at] / total:.1%}" if total else _NONE

    rows = [
        [
            _name(names[at]),
            f"{totals[at]:,}",
            *(_staged(stage, rate(at, totals[at], matrix)) for stage, matrix in stages.items()),
            *(_staged(stage, rate(at, matrix[:, at].sum(), matrix)) for stage, matrix in stages.items()),
        ]
        for at in shown
    ]
    return table(
        ["Class", "Samples", *(f"{kind} {stage}" for kind in ("Recall", "Precision") for stage in stages)],
        rows,
    )


def _pairs(stages: Mapping[str, Array], names: Sequence[str]) -> Html:
    after = stages["after"]
    pairs = np.argwhere((after > 0) & ~np.eye(len(after), dtype=bool))
    if not len(pairs):
        return tag("p", "No class is taken for another.")
    worst = pairs[np.argsort(-after[tuple(pairs.T)], kind="stable")[:_MOST_LISTED]]
    rows = [
        [
            _name(names[true]),
            _name(names[chosen]),
            *(_staged(stage, f"{matrix[true, chosen]:,}") for stage, matrix in stages.items()),
            f"{after[true, chosen] / after[true].sum():.1%}",
        ]
        for true, chosen in worst
    ]
    return table(["True class", "Taken for", *map(str.capitalize, stages), "Share of class"], rows, names=2)


def _name(name: str) -> Html:
    return tag("bdi", shortened(name, 80), title=shortened(name, 400) if len(name) > 8 else None)


def _staged(stage: str, text: str) -> str:
    return tag("span", text, class_="faint") if stage == "before" else text
