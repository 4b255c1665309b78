"""Metrics that are measured on the host, a batch at a time, in memory that does not grow with the samples."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import nan, sqrt
from typing import Literal

import numpy as np

from onert_train.ir import Array
from onert_train.ir.errors import DataError, OptionError
from onert_train.metrics.base import Metric, MetricList

Kind = Literal["categorical", "binary", "regression"]

_OF_DECISIONS = ("accuracy", "balanced_accuracy", "precision", "recall", "f1", "mean_iou")
_NAMES: dict[Kind, tuple[str, ...]] = {
    "categorical": (*_OF_DECISIONS, "top_K_accuracy", "auc", "confusion"),
    "binary": (*_OF_DECISIONS, "auc", "confusion"),
    "regression": ("mae", "mse", "rmse", "r2"),
}
TOTALS = "totals"  # Asks for no score, but for what the guard compares with guessing.
NO_SCORES = ("confusion", TOTALS)
_TOP_K = re.compile(r"top_([1-9][0-9]{0,8})_accuracy")
_MOST_CLASSES = 1024
_MOST_AUC_CLASSES = 4096
_BINS = 1024


def applies(name: str, kind: Kind | None) -> bool:
    if kind is None:
        return False
    if _TOP_K.fullmatch(name):
        return kind == "categorical"
    return name == TOTALS or (name != "top_K_accuracy" and name in _NAMES[kind])


def is_share(name: str) -> bool:
    """Tells whether the score is shown as a percentage."""
    return _bare(name) in (*_OF_DECISIONS, "false_alarms") or _bare(name).endswith("_accuracy")


def higher_is_better(name: str, metrics: MetricList = ()) -> bool:
    """Asks the metric object that gives this score or, if there is none, goes by the name."""
    for metric in metrics:
        if isinstance(metric, Metric) and {name, name.removeprefix("val_")} & set(metric.names):
            return metric.higher_is_better
    return is_share(name) or _bare(name) in ("auc", "r2")


def _bare(name: str) -> str:
    return re.sub(r"^val_|_[0-9]+$", "", name)


class Metrics:
    """All the metrics that were asked for by name, of one output whose last axis has size `width`.

    One NaN among the predictions makes every score NaN, and its row is left out of `confusion`.
    """

    def __init__(self, names: Sequence[str], kind: Kind, width: int, ignore_label: int | None = None) -> None:
        for name in names:
            check_name(name, kind, width)
        self._names = [name for name in names if name not in NO_SCORES]
        self._kind, self._width, self._ignore_label = kind, width, ignore_label
        self._rows = 0
        self._has_nan = False
        self._decisions = _Decisions(kind, width)
        self._errors = _Errors(width)
        self._top_hits = {int(match[1]): 0 for match in map(_TOP_K.fullmatch, names) if match}
        self._ranking = _Ranking(width) if "auc" in names else None
        self.confusion: Array | None = None  # [true, predicted]
        if "confusion" in names and width <= (_MOST_CLASSES if kind == "categorical" else 1):
            self.confusion = np.zeros((max(width, 2),) * 2, np.int64)

    def add(self, predictions: Array, targets: Array) -> None:
        """Takes a classifier's probabilities, and its categorical targets as class numbers or rows."""
        self._check_shapes(predictions, targets)
        scores = predictions.reshape(-1, self._width)
        if self._kind == "categorical" and targets.size == len(scores):
            if self._ignore_label is not None:
                counted = targets.reshape(-1) != self._ignore_label
                scores, targets = scores[counted], targets.reshape(-1)[counted]
            truth = self._class_numbers(targets)
        else:
            truth = targets.reshape(scores.shape)
            truth = truth.argmax(1) if self._kind == "categorical" else truth

        sound = ~np.isnan(scores).any(1)
        if not sound.all():
            self._has_nan = True
            scores, truth = scores[sound], truth[sound]
        if not len(scores):
            return
        self._rows += len(scores)
        if self._kind == "regression":
            self._errors.add(scores, truth)
        elif self._kind == "binary":
            self._add_binary(scores, truth > 0.5)
        else:
            self._add_categorical(scores, truth)

    def result(self) -> dict[str, float]:
        if self._has_nan or not self._rows:
            return dict.fromkeys(self._names, nan)
        scores = self._errors.scores() if self._kind == "regression" else self._decisions.scores(self._rows)
        scores |= {f"top_{k}_accuracy": hits / self._rows for k, hits in self._top_hits.items()}
        if self._ranking is not None:
            scores["auc"] = self._ranking.area()
        return {name: scores[name] for name in self._names}

    @property
    def by_class(self) -> Array | None:
        """For each class, how often it was rightly chosen, true, and chosen. None unless each row has one class."""
        counts = self._decisions.counts
        if self._kind == "categorical":
            return counts
        if self._kind == "regression" or self._width > 1:
            return None
        (hits, true, chosen), rows = counts[:, 0], self._rows
        return np.array([[rows - true - chosen + hits, hits], [rows - true, true], [rows - chosen, chosen]])

    @property
    def unexplained(self) -> float:
        """A regression's squared error, as a share of that of answering the mean. NaN for any other output."""
        return self._errors.unexplained()

    def _check_shapes(self, predictions: Array, targets: Array) -> None:
        sizes = [
            predictions.size,
            *([predictions.size // self._width] if self._kind == "categorical" else []),
        ]
        if predictions.shape[-1:] != (self._width,) or targets.size not in sizes:
            raise DataError(
                f"metrics of {self._width} values a row cannot compare predictions of shape "
                f"{list(predictions.shape)} with targets of shape {list(targets.shape)}"
            )

    def _class_numbers(self, targets: Array) -> Array:
        strays = targets[~((targets >= 0) & (targets < self._width))]
        if strays.size:
            raise DataError(f"class numbers must be 0 to {self._width - 1}, but one is {strays[0]}")
        return targets.reshape(-1).astype(np.intp)

    def _add_categorical(self, scores: Array, truth: Array) -> None:
        chosen = scores.argmax(1)
        counted = (truth[truth == chosen], truth, chosen)
        self._decisions.counts += [np.bincount(classes, minlength=self._width) for classes in counted]
        if self.confusion is not None:
            np.add.at(self.confusion, (truth, chosen), 1)
        classes, truth = np.arange(self._width), truth[:, None]
        if self._top_hits:
            # Ties go to the lower class, as in arg-max. A quantized output is full of them.
            own = np.take_along_axis(scores, truth, 1)
            ahead = ((scores > own) | ((scores == own) & (classes < truth))).sum(1)
            for k in self._top_hits:
                self._top_hits[k] += int((ahead < k).sum())
        if self._ranking is not None:
            self._ranking.add(scores, classes == truth)

    def _add_binary(self, scores: Array, truth: Array) -> None:
        chosen = scores > 0.5
        self._decisions.counts += [marks.sum(0) for marks in (truth & chosen, truth, chosen)]
        if self.confusion is not None:
            self.confusion += np.bincount((2 * truth + chosen).ravel(), minlength=4).reshape(2, 2)
        if self._ranking is not None:
            self._ranking.add(scores, truth)


def check_name(name: object, kind: Kind | None, width: int = 2) -> None:
    if kind is None:
        raise OptionError(f"a loss with targets of its own has no metric {name!r}. Give an ot.metrics.Metric")
    if not isinstance(name, str) or not applies(name, kind):
        is_known = isinstance(name, str) and any(applies(name, other) for other in _NAMES)
        problem = f"{name} has no meaning for a {kind} output" if is_known else f"there is no metric {name!r}"
        choices = ", ".join(_NAMES[kind]).replace("top_K_accuracy", "top_K_accuracy (as in top_5_accuracy)")
        raise OptionError(f"{problem}; choose from {choices}")
    if name == "auc" and width > _MOST_AUC_CLASSES:
        raise OptionError(
            f"auc keeps a histogram for each class, up to {_MOST_AUC_CLASSES:,}, but the output has {width:,}; "
            "choose another metric"
        )


class _Decisions:
    """For each class, how often it was rightly chosen, how often it was true, and how often it was chosen."""

    def __init__(self, kind: Kind, width: int) -> None:
        self._kind = kind
        self.counts = np.zeros((3, width), np.int64)

    def scores(self, rows: int) -> dict[str, float]:
        hits, true, chosen = self.counts
        both, either = hits, true + chosen - hits
        if self._kind == "binary":  # The absence is a class too.
            both, either = np.append(both, rows - either), np.append(either, rows - both)
        if self._kind == "categorical":
            accuracy = hits.sum() / rows
            balanced = np.mean(hits[true > 0] / true[true > 0])
        else:
            rejections = rows - true - chosen + hits
            accuracy = np.mean(hits + rejections) / rows
            recalls = _ratio(hits, true) + _ratio(rejections, rows - true)
            balanced = np.mean(recalls / np.where((true > 0) & (true < rows), 2, 1))
        occurring = max(int(np.count_nonzero(true + chosen)), 1)
        return {
            "accuracy": float(accuracy),
            "balanced_accuracy": float(balanced),
            "precision": float(_ratio(hits, chosen).sum()) / occurring,
            "recall": float(_ratio(hits, true).sum()) / occurring,
            "mean_iou": float(np.mean(both[either > 0] / either[either > 0])),
            "f1": float(_ratio(2 * hits, true + chosen).sum()) / occurring,
        }


def _ratio(part: Array, whole: Array) -> Array:
    """Divides, with nothing out of nothing as 0."""
    ratio: Array = part / np.maximum(whole, 1)
    return ratio


class _Errors:
    """For each column, the sums of the errors, and the spread of the targets."""

    def __init__(self, width: int) -> None:
        self._rows = 0
        self._absolute, self._squared, self._mean, self._spread = np.zeros((4, width))
        self._origin: Array | None = None

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, predictions: Array, targets: Array) -> None:
        targets = targets.astype(np.float64)
        errors = predictions - targets
        self._absolute += np.abs(errors).sum(0)
        self._squared += np.square(errors).sum(0)

        # Measured from the first row, a constant column has no spread at all, rather than a rounding error.
        if self._origin is None:
            self._origin = targets[0].copy()
        targets -= self._origin
        rows, mean = len(targets), targets.mean(0)
        share, shift = rows / (self._rows + rows), mean - self._mean
        self._spread += np.square(targets - mean).sum(0) + np.square(shift) * self._rows * share
        self._mean += shift * share
        self._rows += rows

    def unexplained(self) -> float:
        return float(self._squared.sum() / spread) if (spread := self._spread.sum()) else nan

    @np.errstate(all="ignore")
    def scores(self) -> dict[str, float]:
        mse = float(self._squared.mean()) / self._rows
        r2 = np.where(self._spread == 0, self._squared == 0, 1 - self._squared / self._spread)
        mae = float(self._absolute.mean()) / self._rows
        return {"mae": mae, "mse": mse, "rmse": sqrt(mse), "r2": float(r2.mean())}


class _Ranking:
    """For each class, a histogram of the scores of its negatives and its positives.

    The bins follow the quantiles. Fixed ones would fail where scores crowd together: at 0 and 1 for a
    confident model, and at 1 / classes for a new head.
    """

    def __init__(self, width: int) -> None:
        self._histograms: list[tuple[Array, Array]] = [(np.zeros(0), np.zeros((2, 0)))] * width
        self._waiting: list[tuple[Array, Array]] = []
        self._waiting_rows = 0

    def add(self, scores: Array, truth: Array) -> None:
        self._waiting.append((scores.copy(), truth))  # The caller may reuse its buffer.
        self._waiting_rows += len(scores)
        if self._waiting_rows >= _BINS:
            self._absorb()

    def area(self) -> float:
        """Returns the chance that a positive outranks a negative, averaged over the classes that have both."""
        self._absorb()
        areas = [
            positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum())
            for _, (negatives, positives) in self._histograms
            if negatives.any() and positives.any()
        ]
        return float(np.mean(areas)) if areas else nan

    def _absorb(self) -> None:
        if not self._waiting:
            return
        scores, truth = (np.concatenate(parts) for parts in zip(*self._waiting, strict=True))
        self._waiting, self._waiting_rows = [], 0
        for column, (values, counts) in enumerate(self._histograms):
            values, bins = np.unique(np.concatenate([values, scores[:, column]]), return_inverse=True)
            sides = np.concatenate([counts, [~truth[:, column], truth[:, column]]], axis=1)
            counts = np.stack([np.bincount(bins, side) for side in sides])
            self._histograms[column] = _coarsened(values, counts) if len(values) > _BINS else (values, counts)


def _coarsened(values: Array, counts: Array) -> tuple[Array, Array]:
    """Joins neighbours into bins of about equal weight, each at its median."""
    # Negatives and positives weigh the same in all, so that a rare class keeps its detail.
    weights = _ratio(counts, counts.sum(1, keepdims=True)).sum(0)
    ends = weights.cumsum()
    bins = ((ends - weights / 2) * (_BINS / ends[-1])).astype(np.intp)
    firsts = np.flatnonzero(np.diff(bins, prepend=-1))
    middles = ends[firsts] - weights[firsts] + np.add.reduceat(weights, firsts) / 2
    return values[np.searchsorted(ends, middles)], np.add.reduceat(counts, firsts, axis=1)
