"""The task: trains on normal samples, and records the score above which a sample is abnormal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from onert_train.compiler import output_activation
from onert_train.data import Dataset, SampleView
from onert_train.data.kinds import Inputs
from onert_train.data.preprocessing import Preprocessing
from onert_train.data.rows import stretches
from onert_train.ir import FLOAT32, Array
from onert_train.ir.errors import DataError, Error, OptionError
from onert_train.ir.text import count
from onert_train.losses import Loss
from onert_train.losses.base import OutputLoss
from onert_train.metrics.base import Metric, MetricList
from onert_train.model.model import Model
from onert_train.tasks.anomaly.reading import abnormal, is_normal_name, marked, opened, real_inputs
from onert_train.tasks.anomaly.scores import Alarms, Reconstruction, Separation, errors
from onert_train.tasks.job import reading
from onert_train.tasks.job.facts import state_inputs
from onert_train.tasks.job.job import Job, Listener
from onert_train.tasks.task import DecidingScore, Task, named_losses
from onert_train.training.trainer import Trainer

THRESHOLD = "anomaly_threshold"
_COPIED = 0.95  # A model that passes on so much of any noise has no bottleneck.
_NOISE = 0.5  # Of the samples' standard deviation.
_AUC_SLACK, _ENOUGH_TO_TEST = 0.05, 10


class Anomaly(Task):
    name = "anomaly"
    data = "normal samples only, as a table, arrays or images; labels, if any, tell them from abnormal ones"

    def allows(self, model: Model) -> bool:
        graph = model.graph
        if len(graph.inputs) != 1 or len(graph.outputs) != 1:
            return False
        x, y = graph.types([*graph.inputs, *graph.outputs])
        shapes = [[size for size in each.shape if size != 1] for each in (x, y)]
        is_alike = shapes[0] == shapes[1] or (x.size == y.size and min(map(len, shapes)) == 1)
        is_softmax = "softmax" in (output_activation(graph, graph.outputs[0]) or "")
        return is_alike and x.is_float and y.is_float and abs(prod(shapes[0])) > 1 and not is_softmax

    def fits(self, job: Job, model: Model) -> str:
        if THRESHOLD in model.preprocessing:
            return "the model has a threshold"
        if job.purpose == "predict" or job.options.new_head or job.options.add_classes:
            return ""
        probe = replace(job, memo={})  # Another task may read the data with other options.
        try:
            source = opened(probe, model)
        except Error:
            return ""  # The task that is chosen instead explains it.
        if reading.Files not in probe.memo:
            return "the output has the input's shape, and the data has no labels"
        is_wide = len(source.classes) < model.graph.types(model.graph.outputs)[0].size
        if job.options.normal_label or (is_wide and any(map(is_normal_name, source.classes))):
            return "the output has the input's shape, and the labels say what is normal"
        return ""

    def attach(self, job: Job, model: Model) -> Model:
        if not self.allows(model):
            graph = model.graph
            x, y = (", ".join(map(str, graph.types(side))) for side in (graph.inputs, graph.outputs))
            raise OptionError(
                f"`task='anomaly'` needs an autoencoder, whose one output rebuilds its one input of real values, but "
                f"the model turns {x} into {y}. If it has several outputs, choose that one with `outputs`."
            )
        return model

    def read(self, job: Job, model: Model) -> Dataset:
        data = job.once(_everything, model)
        return data.subset(np.flatnonzero(~abnormal(data))) if job.purpose == "train" else data

    def read_held_out(self, job: Job, model: Model, train: Dataset) -> Dataset | None:
        part, like = job.once(opened, model).held_out, replace(model, preprocessing=train.preprocessing)
        other = Job(replace(job.options, data=job.options.validation, labels=None), Listener(), "evaluate")
        if job.options.validation is not None:
            part = opened(other, like).main
        if part is None:
            return None
        job.memo[Separation] = data = marked(other, part, like, Preprocessing.parse(train.preprocessing))
        if (marks := abnormal(data)).all():
            raise DataError(f"{data.x[0].origin} has no normal samples, from which the threshold is taken.")
        job.fact("Validation", f"{data.x[0].origin}: {(~marks).sum():,} normal, {marks.sum():,} abnormal")
        return data

    def losses(self, job: Job, model: Model, data: Dataset) -> Sequence[Loss]:
        distance, *others = named_losses(job, job.options.loss or ["mse"])
        if others or not isinstance(distance, OutputLoss) or distance.kind == "categorical":
            raise OptionError("the `loss` of an autoencoder is mse, mae, huber or binary_crossentropy.")
        job.fact("Loss", f"{distance.name} between the output and the input, on normal samples")
        return [Reconstruction(distance)]

    def metrics(self, job: Job, model: Model) -> MetricList:
        scored = job.memo.get(Separation if job.purpose == "train" else _everything)
        # A fleet's nodes must all report the same scores, whichever of them have abnormal samples.
        kinds = [] if scored is None or job.is_node else np.unique(abnormal(scored)).tolist()
        metrics: list[Metric] = [Separation()] if len(kinds) == 2 else []
        if job.purpose == "evaluate" and (threshold := _threshold(model)) is not None:
            job.fact("Threshold", f"{threshold:.4g}", "saved with the model")
            metrics += [Alarms(threshold, kind) for kind in kinds]
        return metrics

    def deciding_score(self, job: Job, model: Model, held_out: Dataset, loss: Loss) -> DecidingScore:
        return DecidingScore("loss", [int((~abnormal(held_out)).sum())])

    def record(self, job: Job, trainer: Trainer, data: Dataset) -> Mapping[str, Any]:
        scores, share = scores_of(trainer, data)[~abnormal(data)], job.options.false_alarms
        # The conformal quantile: a new normal sample exceeds the kth of n scores with a chance of 1 - k / (n + 1).
        rank = int(np.ceil((len(scores) + 1) * (1 - share)))
        threshold = float(np.sort(scores)[min(rank, len(scores)) - 1])
        rate = max(share, 1 / (len(scores) + 1))
        basis = f"by {count(len(scores), 'normal sample')}, about {rate:.1%} of new ones like them exceed it"
        job.fact(
            "Threshold", f"a mean squared error of {threshold:.4g}", f"{basis}; `false_alarms` changes it"
        )
        return {THRESHOLD: threshold} if np.isfinite(threshold) else {}

    def faults(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> list[str]:
        normal, found = data.subset(np.flatnonzero(~abnormal(data))), []
        if (copied := _copied_share(trainer, normal)) > _COPIED:
            found.append(
                f"it merely copies its input ({copied:.0%} of random noise passes through), so it would rebuild "
                "abnormal samples too: it needs a bottleneck, and no connection around that"
            )
        if (known := known_abnormal(job, data)).size >= _ENOUGH_TO_TEST <= normal.size:
            before, after = (_auc(trainer, normal, known, each) for each in (original, None))
            job.fact(
                "ROC AUC", f"{after:.3f}, against {before:.3f} before", f"{known.size:,} abnormal samples"
            )
            if not after > max(before - _AUC_SLACK, 0.5):
                found.append(
                    f"its ROC AUC is {after:.2f}, where the original has {before:.2f} and guessing 0.5"
                )
        return found

    def illustrate(self, job: Job, original: Model, trainer: Trainer, data: Dataset) -> str:
        from onert_train.tasks.anomaly.report import reconstructions

        parts = {
            "Normal": data.subset(np.flatnonzero(~abnormal(data))),
            "Abnormal": known_abnormal(job, data),
        }
        scored = {name: (part, scores_of(trainer, part)) for name, part in parts.items() if part.size}
        return reconstructions(original, trainer, scored, _threshold(trainer.engine.model) or np.inf)

    def read_inputs(self, job: Job, model: Model) -> tuple[str, Inputs]:
        source = job.once(reading.Files, self.attach(job, model)).source
        job.memo[Inputs] = inputs = real_inputs(source.main, model, source.preprocessing)
        state_inputs(job, inputs, model)
        if (threshold := _threshold(model)) is None:
            job.fact("Threshold", "none, so there is no verdict", "training on normal data records one")
        else:
            job.fact("Threshold", f"{threshold:.4g}", "saved with the model")
        return source.main.kind, inputs

    def rows(self, job: Job, model: Model, batches: Iterable[list[Array]]) -> Iterator[list[object]]:
        [x], threshold = job.memo[Inputs].x, _threshold(model)
        yield ["sample", "score", *([] if threshold is None else ["verdict"])]
        for sample, score in enumerate(chain.from_iterable(_scores(batches, x))):
            verdict = [] if threshold is None else ["normal" if score <= threshold else "abnormal"]
            yield [sample, score, *verdict]


def _everything(job: Job, model: Model) -> Dataset:
    source = job.once(opened, model)
    return marked(job, source.main, model, source.preprocessing)


def _threshold(model: Model) -> float | None:
    saved = model.preprocessing.get(THRESHOLD)
    return float(saved) if isinstance(saved, int | float) else None


def known_abnormal(job: Job, held_out: Dataset) -> Dataset:
    """Returns the abnormal samples of the held-out data, or else those that were left out of training."""
    data = held_out if abnormal(held_out).any() else job.memo[_everything]
    return data.subset(np.flatnonzero(abnormal(data)))


def scores_of(trainer: Trainer, data: Dataset, original: Model | None = None) -> Array:
    from onert_train.tasks.mistakes import outputs

    return np.concatenate(list(_scores(outputs(trainer, data, original), data.x[0])))


def _scores(batches: Iterable[list[Array]], x: SampleView) -> Iterator[Array]:
    start = 0
    for [rebuilt] in batches:
        yield errors(rebuilt, x[start : start + len(rebuilt)])
        start += len(rebuilt)


def _auc(trainer: Trainer, normal: Dataset, others: Dataset, original: Model | None) -> float:
    metric = Separation()
    for part in (normal, others):
        metric.add(scores_of(trainer, part, original), part.y[0][:])
    return metric.result()["auc"]


def _copied_share(trainer: Trainer, normal: Dataset) -> float:
    """Measures how much of some noise in the input reaches the output. A bottleneck lets few directions through."""
    x = normal.x[0][next(stretches(normal.x[0].shape))]
    noise = np.random.default_rng(0).standard_normal(x.shape, FLOAT32) * (_NOISE * (x - x.mean(0)).std())
    noisy = (x + noise).clip(x.min(), x.max())  # No output need reach beyond the data's range.
    [clean], [disturbed] = (trainer.engine.evaluator.predict([each]) for each in (x, noisy))
    added = np.square(noisy - x).mean()
    return float(1 - errors(disturbed - clean, noisy - x).mean() / added) if added else 0
