"""Streaming metrics against their definitions, applied to all the samples at once."""

import pickle
from math import isnan

import numpy as np
import pytest

from onert_train.ir.errors import DataError, OptionError
from onert_train.metrics.streaming import Metrics, applies, higher_is_better, is_share

DECISIONS = ["accuracy", "balanced_accuracy", "precision", "recall", "f1"]


def streamed(names, kind, predictions, targets, batch):
    metrics = Metrics(names, kind, predictions.shape[-1])
    for start in range(0, len(predictions), batch):
        metrics.add(predictions[start : start + batch], targets[start : start + batch])
    return metrics


def exact_auc(scores, truth):
    negatives = np.sort(scores[~truth])
    below, up_to = (np.searchsorted(negatives, scores[truth], side) for side in ("left", "right"))
    return np.mean(below + up_to) / 2 / len(negatives)


def macro(truth, chosen):
    """Of boolean [samples, classes]."""
    rows = []
    for true, said in zip(truth.T, chosen.T, strict=True):
        if true.any() or said.any():
            precision = true[said].mean() if said.any() else 0
            recall = said[true].mean() if true.any() else 0
            rows.append((precision, recall, 2 * precision * recall / (precision + recall or 1)))
    means = np.mean(rows, axis=0) if rows else (0, 0, 0)
    return dict(zip(("precision", "recall", "f1"), means, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_categorical_metrics_follow_their_definitions(seed):
    random = np.random.default_rng(seed)
    rows, width = random.integers(8, 200), random.integers(3, 20)
    labels = random.integers(0, width - 1, rows)
    truth = labels[:, None] == np.arange(width)
    scores = np.round(random.dirichlet(np.ones(width), rows) * 0.8 + 0.2 * truth, 1)  # Many ties.
    chosen = scores.argmax(1)
    expected = macro(truth, chosen[:, None] == np.arange(width)) | {
        "accuracy": np.mean(chosen == labels),
        "balanced_accuracy": np.mean([np.mean(chosen[labels == c] == c) for c in set(labels)]),
        "top_1_accuracy": np.mean(chosen == labels),
        "top_3_accuracy": (np.argsort(-scores, kind="stable")[:, :3] == labels[:, None]).any(1).mean(),
        "auc": np.mean([exact_auc(scores[:, c], truth[:, c]) for c in set(labels)]),
    }
    confusion = [[np.sum((labels == t) & (chosen == p)) for p in range(width)] for t in range(width)]
    for targets in (labels.astype(np.uint8), truth.astype(np.float32), truth.astype(np.int32)):
        metrics = streamed([*expected, "confusion"], "categorical", scores, targets, random.integers(1, 50))
        assert metrics.result() == pytest.approx(expected)
        assert metrics.confusion.tolist() == confusion


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("seed", range(4))
def test_binary_metrics_follow_their_definitions(seed, width):
    random = np.random.default_rng(seed)
    truth = random.random((90, width)) < 0.3
    scores = 0.7 * random.random(truth.shape) + 0.3 * truth
    chosen = scores > 0.5
    columns = list(zip(scores.T, chosen.T, truth.T, strict=True))
    expected = macro(truth, chosen) | {
        "accuracy": np.mean(chosen == truth),
        "balanced_accuracy": np.mean([(c[t].mean(), (~c[~t]).mean()) for _, c, t in columns]),
        "auc": np.mean([exact_auc(s, t) for s, _, t in columns]),
    }
    metrics = streamed([*expected, "confusion"], "binary", scores, truth.astype(np.float32), 7)
    assert metrics.result() == pytest.approx(expected)
    if width == 1:
        assert metrics.confusion.tolist() == [
            [np.sum((truth == t) & (chosen == p)) for p in (0, 1)] for t in (0, 1)
        ]
    else:
        assert metrics.confusion is None


@pytest.mark.parametrize("offset", [0, 1e8])
def test_regression_metrics_follow_their_definitions(offset):
    random = np.random.default_rng(0)
    targets = random.normal(offset, [1, 5, 20], (40, 6, 3))
    errors = random.normal(size=targets.shape)
    expected = {
        "mae": np.abs(errors).mean(),
        "mse": np.mean(errors**2),
        "rmse": np.sqrt(np.mean(errors**2)),
        "r2": np.mean(1 - np.mean(errors**2, axis=(0, 1)) / targets.var(axis=(0, 1))),
    }
    assert streamed(list(expected), "regression", targets + errors, targets, 7).result() == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("error", "r2"), [(0, 1), (0.5, 0)])
def test_r2_of_a_constant_target(error, r2):
    targets = np.full((30, 1), 0.1)
    assert streamed(["r2"], "regression", targets + error, targets, 7).result() == {"r2": r2}


@pytest.mark.parametrize("order", ["shuffled", "by class", "by score"])
@pytest.mark.parametrize(("scale", "centre"), [(1, 0), (30, 0), (2, 14), (3, -60), (1e-5, 0)])
@pytest.mark.parametrize("positives", [0.5, 0.002])
def test_auc_is_close_wherever_the_scores_crowd(order, scale, centre, positives):
    random = np.random.default_rng(1)
    truth = random.random(20_000) < positives
    scores = (1 / (1 + np.exp(-centre - scale * random.normal(truth)))).astype(np.float32)
    at = np.argsort({"shuffled": random.random(len(truth)), "by class": truth, "by score": scores}[order])
    metrics = streamed(["auc"], "binary", scores[at, None], truth[at, None], 600)
    assert metrics.result()["auc"] == pytest.approx(exact_auc(scores, truth), abs=1e-3)


def test_memory_does_not_grow_with_the_samples():
    def held(rows):
        random = np.random.default_rng(0)
        scores, labels = random.dirichlet(np.ones(3), rows), random.integers(0, 3, rows)
        return len(
            pickle.dumps(streamed([*DECISIONS, "auc", "confusion"], "categorical", scores, labels, 512))
        )

    assert held(40_960) < 1.1 * held(4_096)


def test_a_reused_buffer_does_not_change_earlier_batches():
    metrics, buffer = Metrics(["auc"], "binary", 1), np.zeros((1, 1))
    for score, target in ((0.9, 1), (0.1, 0)):
        buffer[:] = score
        metrics.add(buffer, np.array([target]))
    assert metrics.result() == {"auc": 1}


@pytest.mark.parametrize(
    ("kind", "width", "names"),
    [
        ("categorical", 2, [*DECISIONS, "top_2_accuracy", "auc", "confusion"]),
        ("binary", 1, [*DECISIONS, "auc", "confusion"]),
        ("regression", 1, ["mae", "mse", "rmse", "r2"]),
    ],
)
def test_nan_is_never_a_right_answer(kind, width, names):
    metrics = Metrics(names, kind, width)
    assert all(map(isnan, metrics.result().values()))
    metrics.add(np.array([[np.nan] * width, [0.2] * width]), np.zeros(2, np.int32))
    assert all(map(isnan, metrics.result().values()))
    assert metrics.confusion is None or metrics.confusion.sum() == 1


def test_auc_of_one_class_is_undefined():
    assert isnan(streamed(["auc"], "binary", np.array([[0.2], [0.7]]), np.ones(2), 2).result()["auc"])


def test_confusion_is_kept_for_up_to_1024_classes():
    assert Metrics(["confusion"], "categorical", 1024).confusion.shape == (1024, 1024)
    assert Metrics(["confusion"], "categorical", 1025).confusion is None
    assert Metrics(["f1"], "categorical", 3).confusion is None


@pytest.mark.parametrize(
    ("name", "kind", "width", "message"),
    [
        ("f2", "categorical", 3, "there is no metric 'f2'; choose from .*f1.*top_5_accuracy"),
        ("top_0_accuracy", "categorical", 3, "there is no metric"),
        ("top_K_accuracy", "categorical", 3, "as in top_5_accuracy"),
        (len, "binary", 1, "there is no metric"),
        ("f1", "regression", 1, "f1 has no meaning for a regression output; choose from mae, mse, rmse, r2"),
        ("top_2_accuracy", "binary", 3, "no meaning for a binary output"),
        ("auc", "categorical", 30_522, "the output has 30,522"),
    ],
)
def test_a_bad_name_lists_the_choices(name, kind, width, message):
    with pytest.raises(OptionError, match=message):
        Metrics([name], kind, width)


@pytest.mark.parametrize(
    ("targets", "message"), [([0, 3], "one is 3"), ([-1, 0], "one is -1"), ([0], "shape")]
)
def test_targets_that_do_not_fit_are_refused(targets, message):
    with pytest.raises(DataError, match=message):
        Metrics(["f1"], "categorical", 3).add(np.ones((2, 3)), np.array(targets))


def test_names_say_how_a_score_is_read():
    shares = [
        "accuracy",
        "val_accuracy_1",
        "f1",
        "val_f1_0",
        "top_5_accuracy_2",
        "balanced_accuracy",
        "recall",
    ]
    rising, falling = ["auc", "val_r2", "r2_0"], ["loss", "val_loss", "mae_1", "val_rmse", "seconds"]
    everything = shares + rising + falling
    assert list(filter(is_share, everything)) == shares
    assert list(filter(higher_is_better, everything)) == shares + rising
    assert applies("top_5_accuracy", "categorical") and not applies("mae", "binary")
