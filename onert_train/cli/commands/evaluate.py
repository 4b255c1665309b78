"""Score a model on labelled data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onert_train.cli.flags.parser import Flags
from onert_train.cli.output.display import say, table
from onert_train.ir import Array
from onert_train.ir.text import count, shortened
from onert_train.tasks.evaluate import evaluate
from onert_train.tasks.job.job import Job
from onert_train.tasks.job.options import EVALUATE
from onert_train.training.evaluation.evaluator import shown_score

_CLASSES_SHOWN = 50


FLAGS = Flags("onert-train evaluate MODEL --data PATH [options]", EVALUATE, required=["data"])


def run(job: Job) -> int:
    scores, classes = evaluate(**job.options.given, listener=job.listener)
    if scores.confusion is not None:
        say()
        _show_classes(scores.confusion, classes)
    say()
    rows = [(name, shown_score(name, value)) for name, value in scores.items()]
    table((f"On {count(scores.samples, scores.unit)}", "score"), rows, right=(1,))
    return 0


def _show_classes(confusion: Array, classes: Sequence[str]) -> None:
    names = classes if len(classes) == len(confusion) else list(map(str, range(len(confusion))))
    right, actual, said = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    wrong, present = confusion - np.diag(right), np.flatnonzero(actual)
    worst = np.sort(present[np.argsort(right[present] / actual[present], kind="stable")[:_CLASSES_SHOWN]])
    rows = [
        (
            shortened(names[at]),
            f"{actual[at]:,}",
            f"{right[at] / actual[at]:.1%}",
            f"{right[at] / said[at]:.1%}" if said[at] else "-",
            f"{shortened(names[wrong[at].argmax()])} ({wrong[at].max():,})" if wrong[at].any() else "",
        )
        for at in worst
    ]
    title = "Class" if len(worst) == len(present) else f"The {len(worst)} worst classes"
    table((title, "samples", "recall", "precision", "most often taken for"), rows, right=(1, 2, 3))
