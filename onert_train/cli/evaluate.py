"""Score a model on labelled data."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np

from onert_train.cli import changes, data, options, runtime, shapes, summary
from onert_train.cli.display import say, table
from onert_train.cli.samples import open_source
from onert_train.cli.weighting import crossentropies
from onert_train.compiler.options import Options
from onert_train.data.matching import sized_for
from onert_train.ir import Array
from onert_train.ir.text import count, shortened
from onert_train.metrics.streaming import applies
from onert_train.runtime.executor_factory import ExecutorFactory
from onert_train.training.default_losses import infer_losses
from onert_train.training.evaluation.evaluator import Evaluator, shown_score

_CLASSES_SHOWN = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    data.add_arguments(parser)
    group = parser.add_argument_group("scoring")
    changes.add_adapter(group)
    changes.add_class_names(group)
    options.add_loss(group, default_loss="chosen from the model and the labels")
    options.add_metrics(group)
    options.add_batch_size(group)
    runtime.add_resources(parser)


def run(arguments: argparse.Namespace) -> int:
    model = changes.named(shapes.load_model(arguments), arguments)
    summary.show_model(model)
    samples = open_source(arguments, model).for_evaluation(model)
    model = sized_for(model, [x.shape for x in samples.x])
    choices = options.given_losses(arguments) or infer_losses(model, samples.y)
    summary.show_losses(choices)
    losses = crossentropies([choice.name for choice in choices], arguments)
    metrics = [*arguments.metrics, *(["confusion"] if applies("confusion", losses[0].kind) else [])]
    factory = ExecutorFactory(
        Options.parse(arguments.backends, threads=arguments.threads, memory_budget=arguments.memory_budget)
    )
    evaluator = Evaluator.of(model, options.one_or_each(losses), factory, arguments.batch_size)
    scores = evaluator.evaluate(samples, metrics=metrics)
    if scores.confusion is not None:
        say()
        _show_classes(scores.confusion, samples.classes)
    say()
    rows = [(name, shown_score(name, value)) for name, value in scores.items()]
    table((f"On {count(samples.size, 'sample')}", "score"), rows, right=(1,))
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
