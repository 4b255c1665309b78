import numpy as np
import pytest

from onert_train.metrics.streaming import TOTALS, Metrics
from onert_train.training.evaluation.guard import Comparison
from onert_train.training.evaluation.scores import Scores


def scores(truth, answers):
    metrics, result = Metrics([TOTALS], "categorical", 4), Scores(accuracy=np.mean(truth == answers))
    metrics.add(np.eye(4)[answers], truth)
    result.samples, result.totals = len(truth), {0: metrics}
    return result


def compared(truth, before, after):
    return Comparison(scores(truth, before), scores(truth, after), ["accuracy"], "abcd")


def test_guessing_seldom_passes():
    random, truth = np.random.default_rng(0), np.repeat([0, 1, 2], [60, 25, 15])
    guesses = (random.choice(3, 100, p=random.dirichlet([3, 3, 3])) for _ in range(1000))
    assert 0.02 < np.mean([not compared(truth, 3 + 0 * truth, each).is_worse for each in guesses]) < 0.09


def test_the_commonest_class_is_no_success():
    truth = np.repeat([0, 1], [95, 5])
    assert "one class for everything" in str(compared(truth, 1 - truth, 0 * truth))


def test_a_forgotten_class_outweighs_a_gain():
    truth = np.repeat([0, 1, 2], [60, 60, 8])
    before, after = np.where(np.arange(128) % 3, truth, 3), np.minimum(truth, 1)
    comparison = compared(truth, before, after)
    assert comparison.after["accuracy"] > comparison.before["accuracy"]
    assert comparison.is_worse and "forgotten the class 'c'" in str(comparison)
    assert not compared(truth, before, truth).is_worse


@pytest.mark.parametrize(("right", "samples", "wanted"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_the_interval_is_wilsons(right, samples, wanted):
    """Newcombe, "Two-sided confidence intervals for the single proportion" (1998), has these examples."""
    truth = np.zeros(samples, int)
    answers = 1 * (np.arange(samples) >= right)
    assert compared(truth, answers, answers).interval == pytest.approx(wanted, abs=1e-4)
